"""How far to trust a profile: what one recording alone does, what is muted, and what was still arriving."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

from tracecrf.rules.base import Lesson
from tracecrf.rules.exceptions import Action, RuleException, RuleName
from tracecrf.rules.patterns import is_relative
from tracecrf.rules.profile import Profile
from tracecrf.rules.workloads import Workload

_LEAST_RECORDINGS, _LEAST_ALARMS = 10, 3
_GRAVEST = ("run", "connect", "bind", None, "write", "remove", "change", "link", "open", "read")
_SHOWN = 8


@dataclass(frozen=True)
class Trust:
    lesson: Lesson
    recordings: dict[Workload, set[int]]
    paths: list[str]
    """Of the recordings."""
    tolerated: float

    @cached_property
    def _muted(self) -> dict[tuple[Workload, RuleName, Action | None], int]:
        """What one recording alone has would have raised an alert there, had that recording been held out."""
        flagged = defaultdict(set)
        for one in self.lesson.singular:
            flagged[one.workload, one.rule, one.action].add(one.recording)
        counts = {key: len(found) for key, found in flagged.items()}
        return {
            key: n for key, n in counts.items() if self._too_many(n, len(self.recordings.get(key[0], ())))
        }

    @property
    def mutes(self) -> list[RuleException]:
        return [
            RuleException.of(
                workload, rule, action, note=f"muted, since {count} recordings each had new ones"
            )
            for (workload, rule, action), count in self._muted.items()
        ]

    @cached_property
    def has_ever_new_programs(self) -> bool:
        programs: dict[str, set[int]] = defaultdict(set)
        for workload, recordings in self.recordings.items():
            programs[workload.program] |= recordings
        with_own = {min(own) for own in programs.values() if len(own) == 1}
        return self._too_many(len(with_own), len(self.paths))

    def _too_many(self, flagged: int, recordings: int) -> bool:
        return recordings >= _LEAST_RECORDINGS and flagged >= max(_LEAST_ALARMS, self.tolerated * recordings)

    def notes(self, settings: Profile) -> list[str]:
        notes = [] if self.has_ever_new_programs else [*self._singular_notes(), *self._arrival_notes()]
        if self.has_ever_new_programs:
            notes.append("Many recordings have a program of their own, so unknown programs are not judged.")
        muted = [f"{action or 'new calls'} by {workload}" for workload, _, action in self._muted]
        if muted:
            notes.append(f"Muted, since too many normal recordings each had new ones: {'; '.join(muted)}.")
        if not settings.actions:
            notes.append("The recordings name no files, programs or peers, so only calls are judged.")
        elif any(not workload.program for workload in self.recordings):
            notes.append(
                "Some processes had no known program, and share one profile. `tracecrf record` names them."
            )
        patterns = (
            one for own in self.lesson.fields.values() for kind in own["objects"].values() for one in kind
        )
        if relative := sum(map(is_relative, patterns)):
            notes.append(
                f"The recordings do not show the folder of {relative:,} names. These match in any folder."
            )
        return notes

    def _singular_notes(self) -> list[str]:
        """A lone recording is all singular, so there it names the programs and peers for review."""
        by_recording = defaultdict(list)
        for workload, _, action, pattern, recording, _ in self.lesson.singular:
            is_compared = len(self.recordings.get(workload, ())) > 1
            if is_compared or action in _GRAVEST[:3]:
                rank = (_GRAVEST.index(action), not is_compared)
                by_recording[recording].append((rank, f"{action or 'call'} {pattern} ({workload})"))
        notes = []
        for recording, found in sorted(by_recording.items(), key=lambda pair: min(pair[1]))[:_SHOWN]:
            shown = [text for rank, text in sorted(found)][
                : max(_SHOWN, sum(rank[0] < 3 for rank, _ in found))
            ][: 4 * _SHOWN]
            more = f"; and {len(found) - len(shown):,} more" * (len(found) > len(shown))
            start = f"Only {self.paths[recording]} has these" if len(self.paths) > 1 else "Programs and peers"
            notes.append(f"{start}, now normal, so check them: {'; '.join(shown)}{more}.")
        return notes

    def _arrival_notes(self) -> list[str]:
        late = Counter(
            workload
            for workload, *_, recording, is_late in self.lesson.singular
            if is_late and recording == max(self.recordings.get(workload, [-1]))
        )
        end = "the last quarter of " + ("its last recording" if len(self.paths) > 1 else "the recording")
        if not late:
            return [f"No workload used a new object in {end}, wildcards apart."] * any(
                fields["objects"] for fields in self.lesson.fields.values()
            )
        counts = "; ".join(f"{count:,} for {workload}" for workload, count in late.most_common(_SHOWN))
        return [f"New objects were still arriving in {end}: {counts}. Expect alerts, or learn for longer."]
