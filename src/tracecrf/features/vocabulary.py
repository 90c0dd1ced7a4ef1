"""The calls that a model knows, and how they are grouped into windows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tracecrf.errors import TracecrfError
from tracecrf.features.ngram_kernels import GAP_TOKEN
from tracecrf.traces import GAP, Traces

LONGEST_SKIP = 8


@dataclass(frozen=True)
class Vocabulary:
    """A call's token is its place in `names`. All other calls share the token `unknown`."""

    names: tuple[str, ...]
    ngram: int
    """Calls per window."""
    incidental: tuple[str, ...] = ()
    """Calls that windows pass over."""
    longest_skip: int = LONGEST_SKIP
    """After this many incidental calls in a row, the rest of the run counts like any other calls."""

    @property
    def unknown(self) -> int:
        return len(self.names)

    @property
    def padding(self) -> int:
        """The token that fills a short window, and that stands for a gap."""
        return len(self.names) + 1

    @cached_property
    def calls(self) -> frozenset[str]:
        """The names, without error names."""
        return frozenset(map(without_error_name, self.names))

    @cached_property
    def _token_of_name(self) -> dict[str, int]:
        return {name: token for token, name in enumerate(self.names)}

    def tokens(self, traces: Traces) -> NDArray[np.int64]:
        """The token of every call."""
        return self._tokens_of(traces.vocabulary)[traces.calls]

    def kernel_tokens(self, calls: Sequence[str]) -> NDArray[np.int64]:
        """The tokens of these names, with gaps and incidental calls marked as the window kernels expect."""
        tokens = self._tokens_of(calls)
        passed_over = np.array([without_error_name(call) in self.incidental for call in calls], bool)
        gaps = np.array([call == GAP for call in calls], bool)
        return np.select([gaps, passed_over], [GAP_TOKEN, GAP_TOKEN - 1 - tokens], tokens)

    def _tokens_of(self, calls: Sequence[str]) -> NDArray[np.int64]:
        return np.array([self._token_of_name.get(call, self.unknown) for call in calls], np.int64)


def without_error_name(call: str) -> str:
    return call.partition(":")[0]


def with_error_names(traces: Traces) -> Traces:
    """The traces with each failed call as a call of its own, such as `openat:ENOENT`."""
    if traces.errors is None:
        return traces
    width = len(traces.error_names)
    pairs = traces.calls.astype(np.int64) * width + traces.errors
    used = np.bincount(pairs) > 0
    if used.sum() > 2**16:
        raise TracecrfError(f"there are more than {2**16:,} different pairs of a call and an error name")
    names = (
        f"{traces.vocabulary[call]}:{traces.error_names[error]}" if error else traces.vocabulary[call]
        for call, error in zip(*divmod(np.flatnonzero(used), width), strict=True)
    )
    calls = (np.cumsum(used) - 1).astype(np.uint16)[pairs]
    return replace(traces, calls=calls, vocabulary=tuple(names), errors=None, error_names=("",))
