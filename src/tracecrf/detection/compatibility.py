"""Input that a detector cannot judge. Calling it normal would be a false all-clear."""

from collections.abc import Collection, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tracecrf.errors import TracecrfError
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.rules.calls import INWARD
from tracecrf.traces import GAP, Source, Traces

_ARCHITECTURES = ("x86_64", "i386", "arm64", "arm", "riscv64", "powerpc64", "s390x", "loongarch64")
_STRAY_SHARE = 0.1


def recorded_alike(sources: Collection[Source]) -> tuple[tuple[str, ...], bool]:
    """For a detector that learns from these: their architectures, if all name one, and `only_objects`."""
    if len(modes := {source.only_objects for source in sources}) > 1:
        raise TracecrfError("only some of the recordings were made with --only-objects: make all one way")
    names = {name for source in sources for name in source.architectures}
    return tuple(sorted(names)) if all(source.architectures for source in sources) else (), modes.pop()


def incompatibilities(
    traces: Traces,
    vocabulary: Vocabulary,
    architectures: Sequence[str],
    error_names: bool,
    only_objects: bool,
) -> dict[int, str]:
    """The reason for each source that does not suit a detector, by the source's number."""
    reasons = {}
    if unseen := set(traces.vocabulary) - vocabulary.calls - {GAP}:
        reasons = _other_spelling(traces, set(vocabulary.calls), unseen)
    for number in np.unique(traces.source_ids).tolist() if error_names else ():
        if traces.errors is None or not traces.sources[number].has_errors:
            reasons[number] = "it has no error names, and the detector was trained with them"
    for number in np.unique(traces.source_ids).tolist():
        if traces.sources[number].only_objects != only_objects:
            with_option, without = ("the detector's recordings", "it")[:: 1 if only_objects else -1]
            reasons[number] = f"record --only-objects made {with_option}, but not {without}"
    reasons |= other_architectures(traces, vocabulary, architectures)
    return {number: f"cannot judge {traces.sources[number].path}: {why}" for number, why in reasons.items()}


def other_architectures(
    traces: Traces, vocabulary: Vocabulary, architectures: Sequence[str]
) -> dict[int, str]:
    """The sources that are wholly from another architecture, by their calls or their own account."""
    reasons = _alien_calls(traces, set(vocabulary.calls), set(traces.vocabulary) - vocabulary.calls - {GAP})
    for number in np.unique(traces.source_ids).tolist() if architectures else ():
        if (named := traces.sources[number].architectures) and not set(architectures) & set(named):
            theirs, ours = ", ".join(named), ", ".join(architectures)
            reasons[number] = f"its architecture is {theirs}, and the detector was trained on {ours}"
    return reasons


def unknown_calls(traces: Traces, vocabulary: Vocabulary) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """How many calls of each trace the detector has never seen, and how many of those act on the system."""
    unknown = set(traces.vocabulary) - vocabulary.calls - {GAP, *vocabulary.incidental}
    outward = {call for call in unknown if not INWARD.fullmatch(call)}
    return _occurrences(traces, unknown), _occurrences(traces, outward)


def is_blind(unknown: NDArray, outward: NDArray, calls: NDArray) -> NDArray[np.bool_]:
    """Whether a normal verdict would rest on less than half of a trace that is more than an idle thread."""
    return (2 * unknown > calls) & (outward > 0)


def blind_reason(trace: str) -> str:
    return f"cannot judge {trace}: the detector has never seen most of its calls"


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


def _alien_calls(traces: Traces, known: set[str], unseen: set[str]) -> dict[int, str]:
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
