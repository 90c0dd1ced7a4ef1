"""Input that a detector cannot judge. Calling it normal would be a false all-clear."""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tracecrf.capture.selection import SELECTED_CALLS
from tracecrf.errors import TracecrfError
from tracecrf.rules.calls import HOUSEKEEPING
from tracecrf.traces import GAP, Source, Traces, offsets_of

if TYPE_CHECKING:
    from tracecrf.detection.detector import Detector

MOSTLY_UNKNOWN = "the detector has never seen most of its calls"
_ARCHITECTURES = ("x86_64", "i386", "arm64", "arm", "riscv64", "powerpc64", "s390x", "loongarch64")
_STRAY_SHARE = 0.1
_SELECTED_BY_ARGUMENTS = re.compile(r"fcntl(64)?|send(to|m?msg)|mmap|(pkey_)?mprotect")
"""`--only-objects` keeps these only with certain arguments, of which a full recording shows just a peer."""


def recorded_alike(sources: Collection[Source]) -> tuple[tuple[str, ...], bool]:
    """For a detector that learns from these: their architectures, if all name one, and `only_objects`."""
    if len(modes := {source.only_objects for source in sources}) > 1:
        raise TracecrfError("only some of the recordings were made with --only-objects: make all one way")
    names = {name for source in sources for name in source.architectures}
    return tuple(sorted(names)) if all(source.architectures for source in sources) else (), modes.pop()


def with_selected_calls(traces: Traces) -> Traces:
    """Of full recordings, leaves the calls that `record --only-objects` would have kept."""
    is_full = np.array([not source.only_objects for source in traces.sources])[traces.source_ids]
    if not is_full.any():
        return traces
    always = {call for call in (*SELECTED_CALLS, GAP) if not _SELECTED_BY_ARGUMENTS.fullmatch(call)}
    kept = np.array([call in always for call in traces.vocabulary], bool)[traces.calls]
    kept |= np.repeat(~is_full, traces.lengths) | (False if traces.objects is None else traces.objects != 0)
    before = offsets_of(kept)
    processes = traces.process_table and [
        replace(one, later_users=tuple((before[at + n] - before[at], user) for n, user in one.later_users))
        for one, at in zip(traces.process_table, traces.offsets, strict=False)
    ]
    columns = {name: vars(traces)[name] for name in ("calls", "lines", "times", "errors", "objects", "tags")}
    columns = {name: values[kept] for name, values in columns.items() if values is not None}
    return replace(traces, offsets=before[traces.offsets], process_table=processes, **columns)


def incompatibilities(detector: "Detector", traces: Traces) -> dict[int, str]:
    """The reason for each source that does not suit a detector, by the source's number."""
    reasons = _other_spelling(traces, detector.vocabulary.calls)
    for number in np.unique(traces.source_ids).tolist():
        source = traces.sources[number]
        if source.only_objects and not detector.only_objects:
            reasons[number] = "record --only-objects made it, but not the detector's recordings"
        elif detector.only_objects and not source.only_objects and not detector.selects_calls:
            reasons[number] = "record --only-objects made the detector's recordings, but not it"
        elif detector.error_names and (traces.errors is None or not source.has_errors):
            reasons[number] = "it has no error names, and the detector was trained with them"
    reasons |= other_architectures(detector, traces)
    return {number: f"cannot judge {traces.sources[number].path}: {why}" for number, why in reasons.items()}


def other_architectures(detector: "Detector", traces: Traces) -> dict[int, str]:
    """The sources that are wholly from another architecture, by their calls or their own account."""
    reasons, ours = _alien_calls(traces, detector.vocabulary.calls), detector.architectures
    for number in np.unique(traces.source_ids).tolist() if ours else ():
        if (theirs := traces.sources[number].architectures) and not set(ours) & set(theirs):
            reasons[number] = (
                f"its architecture is {', '.join(theirs)}, and the detector was trained on {', '.join(ours)}"
            )
    return reasons


def unknown_calls(detector: "Detector", traces: Traces) -> NDArray[np.int64]:
    """Two counts per trace: the calls that nothing can judge, and those of them that are no housekeeping."""
    profile, vocabulary = detector.profile, detector.vocabulary
    if profile and profile.workloads and profile.unknown_programs == "judged":  # By the rule new_call.
        return np.zeros((len(traces), 2), np.int64)
    unknown = set(traces.vocabulary) - vocabulary.calls - {GAP, *vocabulary.incidental}
    active = {call for call in unknown if not HOUSEKEEPING.fullmatch(call)}
    return np.stack([_occurrences(traces, unknown), _occurrences(traces, active)], axis=1)


def is_mostly_unknown(unknown: NDArray, calls: NDArray) -> NDArray[np.bool_]:
    """Whether a normal verdict would rest on less than half of a trace that is more than an idle thread."""
    return (2 * unknown[:, 0] > calls) & (unknown[:, 1] > 0)


def blind_reason(trace: str) -> str:
    return f"cannot judge {trace}: {MOSTLY_UNKNOWN}"


def _occurrences(traces: Traces, calls: set[str]) -> NDArray[np.int64]:
    if not calls:
        return np.zeros(len(traces), np.int64)
    wanted = np.array([call in calls for call in traces.vocabulary])
    return np.diff(np.searchsorted(np.flatnonzero(wanted[traces.calls]), traces.offsets))


def _other_spelling(traces: Traces, known: frozenset[str]) -> dict[int, str]:
    unseen = set(traces.vocabulary) - known - {GAP}
    numbers = sum(call.isdecimal() for call in known) / max(len(known), 1)
    if not unseen or _STRAY_SHARE <= numbers <= 1 - _STRAY_SHARE:
        return {}
    foreign = _occurrences(traces, {call for call in unseen if call.isdecimal() == (numbers < _STRAY_SHARE)})
    mostly = 2 * np.bincount(traces.source_ids, foreign) > np.bincount(traces.source_ids, traces.lengths)
    reason = (
        "its calls are bare numbers, and the detector knows names: name their --architecture"
        if numbers < _STRAY_SHARE
        else "its calls are names, and the detector knows bare numbers: train it with data.architecture set"
    )
    return dict.fromkeys(np.flatnonzero(mostly).tolist(), reason)


def _alien_calls(traces: Traces, known: frozenset[str]) -> dict[int, str]:
    """Most logs do not name their architecture, but some calls exist on a few only."""
    unseen = set(traces.vocabulary) - known - {GAP}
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


def _fitting(calls: Collection[str]) -> set[str]:
    """The architectures that have all of these calls, leaving aside those that none has."""
    tables = _call_tables()
    listed = {call for call in calls if any(call in table for table in tables.values())}
    return {name for name, table in tables.items() if listed <= table}


@cache
def _call_tables() -> dict[str, set[str]]:
    from tracecrf.readers.calls import TABLES

    return {name: set(TABLES.load_reverse_arch_table(name).values()) for name in _ARCHITECTURES}
