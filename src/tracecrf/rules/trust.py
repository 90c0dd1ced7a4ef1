"""How far to trust a profile: what one recording alone does, what is muted, and what was still arriving."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

from tracecrf.rules.base import Draft
from tracecrf.rules.exceptions import RuleException, Scope
from tracecrf.rules.patterns import is_relative
from tracecrf.rules.workloads import Workload

_LEAST_RECORDINGS, _LEAST_ALARMS = 10, 3
_PROGRAMS_AND_PEERS = ("run", "connect", "bind")
_GRAVEST_FIRST = (*_PROGRAMS_AND_PEERS, None, "write", "remove", "change", "link", "open", "read")
_SHOWN, _MOST_SHOWN = 8, 32


@dataclass(frozen=True)
class Trust:
    draft: Draft
    recordings: dict[Workload, set[int]]
    paths: list[str]
    """Of the recordings."""
    tolerated: float

    @cached_property
    def _muted(self) -> dict[Scope, int]:
        """What one recording alone has would have raised an alert there, had that recording been held out."""
        flagged = dict.fromkeys((one.scope, one.recording) for one in self.draft.singletons)
        counts = Counter(scope for scope, _ in flagged)
        return {
            scope: count
            for scope, count in counts.items()
            if self._too_many(count, len(self.recordings.get(scope.workload, ())))
        }

    @property
    def mutes(self) -> list[RuleException]:
        note = "muted, since {} recordings each had new ones"
        return [RuleException.of(scope, note=note.format(count)) for scope, count in self._muted.items()]

    @cached_property
    def has_ever_new_programs(self) -> bool:
        programs: dict[str, set[int]] = defaultdict(set)
        for workload, recordings in self.recordings.items():
            programs[workload.program] |= recordings
        with_own = {min(own) for own in programs.values() if len(own) == 1}
        return self._too_many(len(with_own), len(self.paths))

    def _too_many(self, flagged: int, recordings: int) -> bool:
        return recordings >= _LEAST_RECORDINGS and flagged >= max(_LEAST_ALARMS, self.tolerated * recordings)

    def notes(self) -> list[str]:
        patterns = [p for one in self.draft.behaviours.values() for own in one.objects.values() for p in own]
        if self.has_ever_new_programs:
            notes = ["Many recordings have a program of their own, so unknown programs are not judged."]
        else:
            notes = [*self._singleton_notes(), self._arrival_note()] if patterns else self._singleton_notes()
        if muted := [f"{action or 'new calls'} by {workload}" for workload, _, action in self._muted]:
            notes.append(f"Muted, since too many normal recordings each had new ones: {'; '.join(muted)}.")
        if not self.draft.actions:
            notes.append("The recordings name no files, programs or peers, so only calls are judged.")
        elif any(not workload.program for workload in self.recordings):
            notes.append(
                "Some processes had no known program, and share one profile. `tracecrf record` names them."
            )
        if relative := sum(map(is_relative, patterns)):
            notes.append(
                f"The recordings do not show the folder of {relative:,} names. These match in any folder."
            )
        return notes

    def _singleton_notes(self) -> list[str]:
        """Of a workload with just one recording, everything is a singleton: name its programs and peers."""
        by_recording = defaultdict(list)
        for (workload, _, action), pattern, recording, _ in self.draft.singletons:
            has_one_recording = len(self.recordings.get(workload, ())) <= 1
            if not has_one_recording or action in _PROGRAMS_AND_PEERS:
                text = f"{action or 'call'} {pattern} ({workload})"
                by_recording[recording].append((_GRAVEST_FIRST.index(action), has_one_recording, text))
        notes = []
        for recording, found in sorted(by_recording.items(), key=lambda pair: min(pair[1]))[:_SHOWN]:
            grave = sum(rank < len(_PROGRAMS_AND_PEERS) for rank, *_ in found)
            shown = [text for *_, text in sorted(found)[: min(max(_SHOWN, grave), _MOST_SHOWN)]]
            more = f"; and {len(found) - len(shown):,} more" if len(found) > len(shown) else ""
            start = f"Only {self.paths[recording]} has these" if len(self.paths) > 1 else "Programs and peers"
            notes.append(f"{start}, now normal, so check them: {'; '.join(shown)}{more}.")
        return notes

    def _arrival_note(self) -> str:
        late = Counter(
            scope.workload
            for scope, _, recording, is_late in self.draft.singletons
            if is_late and recording == max(self.recordings.get(scope.workload, [-1]))
        )
        end = "the last quarter of " + ("its last recording" if len(self.paths) > 1 else "the recording")
        if not late:
            return f"No workload used a new object in {end}, wildcards apart."
        counts = "; ".join(f"{count:,} for {workload}" for workload, count in late.most_common(_SHOWN))
        return f"New objects were still arriving in {end}: {counts}. Expect alerts, or learn for longer."
