"""All that `watch` says: alerts, verdicts, and what it could not judge."""

import json
from collections.abc import Iterable

import numpy as np

from tracecrf.capture.chunks import Gap, Gone
from tracecrf.detection.compatibility import blind_reason
from tracecrf.detection.findings import finding
from tracecrf.detection.incidents import Alert
from tracecrf.detection.monitor import Ended
from tracecrf.detection.outcome import Outcome
from tracecrf.live.alerts import Event, gap_alert, gone_alert, intrusion_alert, reload_alert, trace_name
from tracecrf.live.delivery import Delivery
from tracecrf.live.feeds import Feed
from tracecrf.readers.summary import describe_skipped
from tracecrf.terminal import tell
from tracecrf.traces import Skipped


class Reporter:
    def __init__(self, feed: Feed, delivery: Delivery) -> None:
        self.checksum = ""
        """Of the detector that is judging."""
        self.outcome = Outcome()
        self.drops = 0
        self.losses_told: dict[str, int] = {}
        self.is_quiet = False
        """While we read again what an earlier run has reported. It counts towards the status only."""
        self.raised_early: set[str] = set()
        """What was raised only because a run stopped, and so would come again in the next."""
        self._raised_before: set[str] | None = None
        self._source, self._is_traced, self._delivery = feed.name, feed.is_traced, delivery

    def stopping(self) -> None:
        self._raised_before, self.raised_early = self.raised_early, set()

    def intrusions(self, alerts: list[Alert]) -> None:
        news = (a for a in alerts if self._is_news(a.process, "end" if a.at_end else a.call))
        self._raise(intrusion_alert(alert, self._source, self._is_traced) for alert in news)

    def verdicts(self, ended: Ended) -> None:
        for process in (ended.processes[at] for at in np.flatnonzero(ended.blind)):
            self.outcome.fail(reason := blind_reason(trace_name(self._source, process)))
            if self._is_news(process, "end"):
                self._raise([gap_alert(reason, self._source, process)])
        if (unscored := np.isnan(ended.scores)).any():
            self.gap(Gap("the model scored some traces as NaN"))
        judged = np.flatnonzero(~ended.blind & ~ended.unjudged & ~unscored)
        self.outcome.count(ended.scores[judged])
        if not self.is_quiet:
            self._delivery.verdicts(self._verdict(ended, at) for at in judged.tolist())
            if self.raised_early and self._raised_before is None:
                self.raised_early -= {f"{process} end" for process in ended.processes}

    def gap(self, gap: Gap, drops: int = 1) -> None:
        self.drops += drops
        (self.outcome.fail if gap.certain else self.outcome.doubt)(gap.reason)
        self._raise([gap_alert(gap.reason, self._source)])

    def gone(self, target: Gone) -> None:
        """A process that has ended may have a successor, which nobody watches."""
        if not target.cgroup:
            self.outcome.doubt(target.message)
        self._raise([gone_alert(target, self._source)])

    def unfamiliar(self, processes: list[str]) -> None:
        """Only a warning, since what these processes do later may yet be judged."""
        source = self._source
        self._raise(
            gap_alert(f"{blind_reason(trace_name(source, process))} so far", source, process)
            for process in processes
        )

    def unjudged(self, processes: list[tuple[str, str]]) -> None:
        for process, why in processes:
            self.outcome.doubt(reason := f"cannot judge all of {trace_name(self._source, process)}: {why}")
            self._raise([gap_alert(reason, self._source, process)])

    def losses(self, skipped: Iterable[Skipped]) -> None:
        """Takes a reader's running totals, and tells of the calls that were lost since the last time."""
        for skip in skipped:
            total = skip.events or skip.count
            if skip.lost_calls and (told := self.losses_told.get(skip.reason)) != total:
                self.losses_told[skip.reason] = total
                if told is None:
                    self.gap(Gap(describe_skipped([skip])[0]), total)
                else:
                    more = total - told
                    what = f"lost {more:,} more events" if skip.events else f"skipped {more:,} more"
                    self.gap(Gap(f"{skip.path}: {what}: {skip.reason}"), max(more, 0))

    def not_reloaded(self, reason: str) -> None:
        tell(f"warning: the old detector stays: {reason}")
        self._raise([reload_alert(reason, self._source)])

    def _is_news(self, process: str, where: int | str) -> bool:
        key = f"{process} {where}"
        if self._raised_before is not None:
            self.raised_early.add(key)
            return key not in self._raised_before
        if self.is_quiet or key not in self.raised_early:
            return True
        self.raised_early.remove(key)
        return False

    def _raise(self, alerts: Iterable[Event]) -> None:
        if not self.is_quiet and (events := list(alerts)):
            for event in events:
                event["output_fields"]["tracecrf.detector"] = self.checksum
            self._delivery.alerts(events)

    def _verdict(self, ended: Ended, at: int) -> str:
        name = trace_name(self._source, ended.processes[at])
        fields = finding(name, int(ended.calls[at]), float(ended.scores[at])).items()
        return json.dumps({key: value for key, value in fields if key != "spans"})
