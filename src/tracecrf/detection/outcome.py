"""What `scan` and `watch` have found, and the exit status that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tracecrf.errors import FAILED
from tracecrf.readers.summary import describe_skipped
from tracecrf.terminal import tell
from tracecrf.traces import Skipped

_ALL_NORMAL, _INTRUSION = 0, 1
_ERRORS_SHOWN = 20


@dataclass
class Outcome:
    judged: int = 0
    flagged: int = 0
    failures: int = 0
    errors: list[str] = field(default_factory=list)
    """The first few."""
    doubts: int = 0
    """How often calls may have been missed. That rules out an all-clear, but is no error."""
    lost_output: bool = False

    def count(self, scores: NDArray[np.float64]) -> None:
        self.judged += len(scores)
        self.flagged += int(np.count_nonzero(scores > 0))
        if np.isnan(scores).any():
            self.fail("the model scored some traces as NaN")

    def fail(self, message: str) -> None:
        self.failures += 1
        if self.failures <= _ERRORS_SHOWN:
            self.errors.append(message)
            tell(f"error: {message}")

    def doubt(self, message: str) -> None:
        self.doubts += 1
        tell(f"warning: {message}")

    def note_skipped(self, skipped: Sequence[Skipped]) -> None:
        for line in describe_skipped(record for record in skipped if record.lost_calls):
            self.fail(line)
        for line in describe_skipped(record for record in skipped if not record.lost_calls):
            tell(line)

    @property
    def summary(self) -> str:
        text = (
            f"{self.flagged:,} of {self.judged:,} traces flagged." if self.judged else "No trace was judged."
        )
        if self.failures:
            text += f" Some input could not be judged (errors: {self.failures:,}), so this is no all-clear."
        elif self.doubts:
            text += " Some calls may have been missed or were not judged, so this is no all-clear."
        return text

    def finish(self) -> int:
        if not self.judged and not self.failures and not self.doubts:
            self.fail("the input holds no system calls")
        tell(self.summary)
        if self.failures or self.lost_output:
            return FAILED
        return _INTRUSION if self.flagged else FAILED if self.doubts else _ALL_NORMAL
