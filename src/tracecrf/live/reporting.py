"""All that `watch` says: alerts, verdicts, what it could not judge, and its status."""

import json
import time
from collections.abc import Iterable

import numpy as np

from tracecrf.capture.chunks import Gap, Gone
from tracecrf.detection.compatibility import blind_reason
from tracecrf.detection.findings import finding
from tracecrf.detection.incidents import Alert
from tracecrf.detection.monitor import Ended
from tracecrf.detection.outcome import Outcome
from tracecrf.live.alerts import Event, intrusion_alert, notice, trace_name
from tracecrf.live.feeds import Feed
from tracecrf.live.forwarding import Http, RateLimit, Receiver, Syslog, close_all
from tracecrf.live.options import WatchOptions
from tracecrf.live.sinks import Sink
from tracecrf.readers.summary import describe_skipped
from tracecrf.terminal import tell
from tracecrf.traces import Skipped


class Reporter:
    """Alerts and verdicts wait for `flush`, so that a state file can be saved first."""

    def __init__(self, feed: Feed, options: WatchOptions) -> None:
        self.checksum = ""
        """Of the detector that is judging."""
        self.outcome = Outcome()
        self.progress: dict[str, float] = dict.fromkeys(["lag", "calls", "processes", "drops", "alerts"], 0)
        self.losses_told: dict[str, int] = {}
        self.is_quiet = False
        """While we read again what an earlier run has reported. It counts towards the exit status only."""
        self.raised_early: set[str] = set()
        """What was raised only because a run stopped, and so would come again in the next."""
        self._raised_before: set[str] | None = None
        self._feed, self._source, self._options = feed, feed.name, options
        self._receivers: list[Receiver] = [Syslog(options.syslog, options.as_json)] if options.syslog else []
        self._receivers += [Http(options.http)] if options.http is not None else []
        self._limit, self._status_at = RateLimit(options.rate_limit), time.monotonic()
        self._to_forward: list[Event] = []
        self.sinks = {"alerts": Sink(options.output, feed)}
        self.sinks |= {"verdicts": Sink(options.verdicts, feed)} if options.verdicts else {}

    def figures(self) -> dict[str, float]:
        return self.progress | {
            "held_back": self._limit.held_back,
            "queued": sum(receiver.queued for receiver in self._receivers),
            "undelivered": sum(receiver.undelivered for receiver in self._receivers),
        }

    def flush(self) -> None:
        for event in filter(self._limit.admits, self._to_forward):
            self._forward(event)
        self._to_forward = []
        for sink in self.sinks.values():
            sink.flush()

    def tick(self) -> None:
        """The loop that judges calls this, so the status lines stop if it hangs."""
        self._tell_held_back(final=False)
        if 0 < self._options.status_seconds <= time.monotonic() - self._status_at:
            self._status_at, counts = time.monotonic(), self.figures()
            lag = round(float(counts.pop("lag")), 3)
            text = ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items())
            message = f"status of {self._source}: lag {lag:.1f} s, {text}"
            tell(self._line(notice("Status", "Informational", message, self._source, "", lag=lag, **counts)))

    def close(self) -> None:
        self.flush()
        self._tell_held_back(final=True)
        close_all(self._receivers, self._feed.stop.is_set)
        for sink in self.sinks.values():
            sink.close()
        if self.figures()["undelivered"] or any(sink.has_failed for sink in self.sinks.values()):
            self.outcome.lost_output = True

    def stopping(self) -> None:
        self._raised_before, self.raised_early = self.raised_early, set()

    def intrusions(self, alerts: list[Alert]) -> None:
        for alert in alerts:
            if self._is_news(alert.process, "end" if alert.at_end else alert.call):
                self._raise(intrusion_alert(alert, self._source, bool(self._feed.targets)))

    def verdicts(self, ended: Ended) -> None:
        for process in (ended.processes[at] for at in np.flatnonzero(ended.blind)):
            self.outcome.fail(reason := blind_reason(trace_name(self._source, process)))
            if self._is_news(process, "end"):
                self._not_judged(reason, process)
        if (unscored := np.isnan(ended.scores)).any():
            self.gap(Gap("the model scored some traces as NaN"))
        judged = np.flatnonzero(~ended.blind & ~ended.unjudged & ~unscored)
        self.outcome.count(ended.scores[judged])
        if self.is_quiet:
            return
        if sink := self.sinks.get("verdicts"):
            sink.waiting += [self._verdict(ended, at) for at in judged.tolist()]
        if self.raised_early and self._raised_before is None:
            self.raised_early -= {f"{process} end" for process in ended.processes}

    def gap(self, gap: Gap, drops: int = 1) -> None:
        self.progress["drops"] += drops
        (self.outcome.fail if gap.certain else self.outcome.doubt)(gap.reason)
        self._not_judged(gap.reason)

    def gone(self, target: Gone) -> None:
        """A process that has ended may have a successor, which nobody watches."""
        if not target.cgroup:
            self.outcome.doubt(target.message)
        message, workload = f"target gone: {target.message}", target.name if target.cgroup else None
        self._raise(notice("Target gone", "Warning", message, self._source, workload=workload))

    def unfamiliar(self, processes: list[str]) -> None:
        """Only a warning, since what these processes do later may yet be judged."""
        for process in processes:
            self._not_judged(f"{blind_reason(trace_name(self._source, process))} so far", process)

    def unjudged(self, processes: list[tuple[str, str]]) -> None:
        for process, why in processes:
            self.outcome.doubt(reason := f"cannot judge all of {trace_name(self._source, process)}: {why}")
            self._not_judged(reason, process)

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
        self._raise(
            notice("Detector not reloaded", "Error", f"detector not reloaded: {reason}", self._source)
        )

    def _is_news(self, process: str, where: int | str) -> bool:
        """Whether no run has raised this alert yet."""
        key = f"{process} {where}"
        if self._raised_before is not None:
            self.raised_early.add(key)
            return key not in self._raised_before
        if self.is_quiet or key not in self.raised_early:
            return not self.is_quiet
        self.raised_early.remove(key)
        return False

    def _not_judged(self, reason: str, process: str = "") -> None:
        message = f"calls not judged: {reason}"
        self._raise(notice("System calls not judged", "Warning", message, self._source, process))

    def _raise(self, event: Event) -> None:
        if not self.is_quiet:
            event["output_fields"]["tracecrf.detector"] = self.checksum
            self.progress["alerts"] += 1
            self.sinks["alerts"].waiting.append(self._line(event))
            self._to_forward += [event] if self._receivers else []

    def _forward(self, event: Event) -> None:
        for receiver in self._receivers:
            receiver.put(event)

    def _tell_held_back(self, final: bool) -> None:
        for priority, count in self._limit.summary(final).items():
            message = f"alerts held back: {count:,} of priority {priority}, over the rate limit"
            self._forward(
                event := notice("Alerts held back", priority, message, self._source, held_back=count)
            )
            tell(self._line(event))

    def _line(self, event: Event) -> str:
        return json.dumps(event) if self._options.as_json else event["output"]

    def _verdict(self, ended: Ended, at: int) -> str:
        name = trace_name(self._source, ended.processes[at])
        fields = finding(name, int(ended.calls[at]), float(ended.scores[at])).items()
        return json.dumps({key: value for key, value in fields if key != "spans"})
