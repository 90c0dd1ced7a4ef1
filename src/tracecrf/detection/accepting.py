"""The `accept` command: teaches a detector that some captures were fine, and nothing else."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tracecrf.atomic import require_no_input, require_ours
from tracecrf.detection.detector import Detector
from tracecrf.detection.findings import Judgement
from tracecrf.detection.storage import SIGNATURE
from tracecrf.errors import TracecrfError
from tracecrf.programs.events import CURSOR, Events
from tracecrf.programs.keys import Keys
from tracecrf.programs.learning import extended
from tracecrf.programs.profile import Profile
from tracecrf.readers.reading import read_traces
from tracecrf.readers.summary import describe_skipped
from tracecrf.terminal import tell
from tracecrf.traces import Traces

_ROUNDS = 8


def accept(detector_path: Path, paths: Sequence[str], output: Path, **reading: str | None) -> None:
    require_no_input(output, [detector_path, *paths])
    require_ours(output, SIGNATURE)
    detector = Detector.load(detector_path)
    traces = read_traces(*paths, arguments=detector.arguments, **reading)  # type: ignore[arg-type]
    for line in describe_skipped(traces.skipped):
        tell(line)
    flagged = np.count_nonzero(detector.score(traces) > 0)
    taught, memorised = accepted(detector, traces)
    taught.save(output)
    tell(f"Accepted {len(traces):,} traces, of which {flagged:,} were flagged. Wrote {output}.")
    if memorised:
        tell(
            f"The model judged {memorised:,} of them as a whole, so only the very same calls will pass. "
            "For more than that, add them to the training data."
        )


def accepted(detector: Detector, traces: Traces) -> tuple[Detector, int]:
    """Also says how many traces had to be learned by heart.

    The profile learns from them as it does in training. The model's weights stay: the windows that it blames
    are no longer shown to it.
    """
    if not len(traces.calls):
        raise TracecrfError("the input holds no system calls")
    if traces.labels is not None and (traces.labels == 1).any():
        raise TracecrfError("the input labels some traces as intrusions: accept takes normal ones only")
    profile = detector.profile or Profile()
    if detector.arguments and traces.process_table is not None:
        profile = extended(profile, traces)
    calls = {traces.vocabulary[call] for call in np.unique(traces.calls)} - detector.vocabulary.calls
    detector = replace(detector, profile=profile, accepted_calls=(*detector.accepted_calls, *sorted(calls)))

    # Near misses too, since the next run will differ a little.
    strictest = min(detector.threshold, 0.0)
    flagged = traces.take(replace(detector, threshold=strictest).score(traces, check=False) > 0)
    for _ in range(_ROUNDS):
        blamed = [
            _blamed_keys(profile, judged, judged.seen.events)
            for judged in replace(detector, threshold=strictest).judgements(flagged)
            if judged.seen
        ]
        if not sum(map(len, blamed)):
            break
        detector = _excusing(detector, np.concatenate(blamed))

    flagged = traces.take(detector.score(traces, check=False) > 0)
    Events.of(flagged, cursors := np.zeros(len(flagged), CURSOR))
    detector = _excusing(detector, cursors["whole"])
    detector.alert_margin = max(detector.alert_margin, detector.highest_on_the_way(traces))
    return detector, len(flagged)


def _blamed_keys(profile: Profile, judged: Judgement, events: Events) -> Keys:
    """Of the windows that the model blames. A call that it does not know is excused wherever it comes."""
    known = judged.model.vocabulary.calls
    is_known = np.array([name in known for name in events.traces.vocabulary])[events.traces.calls]
    keys = np.where(is_known, events.window_keys, events.call_keys)
    return profile.scoped(events, keys)[judged.model_tags & (judged.model_evidence > 0)]


def _excusing(detector: Detector, keys: Keys) -> Detector:
    assert detector.profile
    return replace(
        detector, profile=replace(detector.profile, accepted=np.union1d(detector.profile.accepted, keys))
    )
