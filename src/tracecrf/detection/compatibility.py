"""Input that a detector cannot judge. Calling it normal would be a false all-clear."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tracecrf.features.vocabulary import Vocabulary
from tracecrf.traces import GAP, Traces

_ARCHITECTURES = ("x86_64", "i386", "arm64", "arm", "riscv64", "powerpc64", "s390x", "loongarch64")
_STRAY_SHARE = 0.1
_WITHOUT_ERRORS = ("unm", "sequence")


def incompatibilities(
    traces: Traces, vocabulary: Vocabulary, architectures: Sequence[str], error_names: bool
) -> dict[int, str]:
    """The reason for each source that does not suit a detector, by the source's number."""
    known = set(vocabulary.calls)
    reasons: dict[int, str] = {}
    if unseen := set(traces.vocabulary) - known - {GAP}:
        reasons |= _other_spelling(traces, known, unseen) | _other_architecture(traces, known, unseen)
    for number in np.unique(traces.source_ids).tolist() if architectures or error_names else ():
        source = traces.sources[number]
        if architectures and source.architectures and not set(architectures) & set(source.architectures):
            theirs, ours = ", ".join(source.architectures), ", ".join(architectures)
            reasons[number] = f"its architecture is {theirs}, and the detector was trained on {ours}"
        elif error_names and (traces.errors is None or source.kind in _WITHOUT_ERRORS):
            reasons[number] = "it has no error names, and the detector was trained with them"
    return {number: f"cannot judge {traces.sources[number].path}: {why}" for number, why in reasons.items()}


def unknown_calls(traces: Traces, vocabulary: Vocabulary) -> NDArray[np.int64]:
    """How many calls of each trace the detector has never seen."""
    return _occurrences(traces, set(traces.vocabulary) - vocabulary.calls - {GAP, *vocabulary.incidental})


def is_blind(unknown: NDArray, calls: NDArray, scores: NDArray) -> NDArray[np.bool_]:
    """Whether a normal verdict rests on less than half of a trace."""
    return (scores <= 0) & (2 * unknown > calls)


def blind_reason(trace: str) -> str:
    return f"cannot judge {trace}: the detector has never seen most of its calls. Is it from another system?"


def _occurrences(traces: Traces, calls: set[str]) -> NDArray[np.int64]:
    if not calls:
        return np.zeros(len(traces), np.int64)
    wanted = np.array([call in calls for call in traces.vocabulary])
    return np.diff(np.searchsorted(np.flatnonzero(wanted[traces.calls]), traces.offsets))


def _other_spelling(traces: Traces, known: set[str], unseen: set[str]) -> dict[int, str]:
    numbers = sum(call.isdecimal() for call in known) / max(len(known), 1)
    if _STRAY_SHARE <= numbers <= 1 - _STRAY_SHARE:
        return {}
    foreign = _occurrences(traces, {call for call in unseen if call.isdecimal() == (numbers < _STRAY_SHARE)})
    mostly = 2 * np.bincount(traces.source_ids, foreign) > np.bincount(traces.source_ids, traces.lengths)
    reason = (
        "its calls are bare numbers, and the detector knows names: name their --architecture"
        if numbers < _STRAY_SHARE
        else "its calls are names, and the detector knows bare numbers: train it with data.architecture set"
    )
    return dict.fromkeys(np.flatnonzero(mostly).tolist(), reason)


def _other_architecture(traces: Traces, known: set[str], unseen: set[str]) -> dict[int, str]:
    """Most logs do not name their architecture, but some calls exist on a few only."""
    if all(call.isdecimal() for call in unseen):
        return {}
    ours = _fitting(known)
    alien = {call for call in unseen if not _fitting({call}) & ours}
    reasons = {}
    for number in np.unique(traces.source_ids[_occurrences(traces, alien) > 0]).tolist() if ours else ():
        used = np.unique(traces.take(traces.source_ids == number).calls)
        # A capture that fits no one architecture has switched modes, which is for the model to judge.
        if _fitting(calls := {traces.vocabulary[call] for call in used}):
            reasons[number] = (
                f"it is from another architecture: the detector's has no call {min(calls & alien)}"
            )
    return reasons


def _fitting(calls: set[str]) -> set[str]:
    """The architectures that have all of these calls, leaving aside those that none has."""
    tables = _call_tables()
    listed = {call for call in calls if any(call in table for table in tables.values())}
    return {name for name, table in tables.items() if listed <= table}


@cache
def _call_tables() -> dict[str, set[str]]:
    from tracecrf.readers.calls import TABLES

    return {name: set(TABLES.load_reverse_arch_table(name).values()) for name in _ARCHITECTURES}
