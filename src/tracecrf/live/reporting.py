"""All that `watch` says: alerts, verdicts, and what it could not judge."""

import json
from collections.abc import Iterable
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np

from tracecrf.detection.compatibility import blind_reason
from tracecrf.detection.detector import finding
from tracecrf.detection.monitor import Alert, Ended
from tracecrf.detection.outcome import Outcome
from tracecrf.live.alerts import gap_alert, intrusion_alert, trace_name
from tracecrf.live.chunks import Gap
from tracecrf.live.feeds import Feed
from tracecrf.live.sinks import Sink
from tracecrf.readers.summary import describe_skipped
from tracecrf.terminal import tell
from tracecrf.traces import Skipped


class Reporter:
    def __init__(
        self, feed: Feed, stop: Event, output: Path | None, verdicts: Path | None, as_json: bool
    ) -> None:
        self.outcome = Outcome()
        self._feed, self._stop, self._as_json = feed, stop, as_json
        self._alerts, self._verdicts = self._sink(output), verdicts and self._sink(verdicts)
        self.sinks = [sink for sink in (self._alerts, self._verdicts) if sink]
        self.losses_told: dict[str, int] = {}

    def intrusions(self, alerts: list[Alert]) -> None:
        self._raise(intrusion_alert(alert, self._feed.name) for alert in alerts)

    def verdicts(self, ended: Ended) -> None:
        for at in np.flatnonzero(ended.blind):
            self.gap(Gap(blind_reason(trace_name(self._feed.name, ended.processes[at]))), ended.processes[at])
        if (unscored := np.isnan(ended.scores)).any():
            self.gap(Gap("the model scored some traces as NaN"))
        judged = np.flatnonzero(~ended.blind & ~unscored)
        self.outcome.count(ended.scores[judged])
        if self._verdicts:
            self._verdicts.write(self._verdict(ended, at) for at in judged.tolist())

    def gap(self, gap: Gap, process: str = "") -> None:
        (self.outcome.fail if gap.certain else self.outcome.doubt)(gap.reason)
        self._raise([gap_alert(gap.reason, self._feed.name, process)])

    def unfamiliar(self, processes: list[str]) -> None:
        """Only a warning, since what these processes do later may yet be judged."""
        source = self._feed.name
        self._raise(
            gap_alert(f"{blind_reason(trace_name(source, process))} so far", source, process)
            for process in processes
        )

    def losses(self, skipped: Iterable[Skipped]) -> None:
        """Takes a reader's running totals, and tells of the calls that were lost since the last time."""
        for skip in skipped:
            if skip.lost_calls and (told := self.losses_told.get(skip.reason)) != skip.count:
                self.losses_told[skip.reason] = skip.count
                if told is None:
                    self.gap(Gap(describe_skipped([skip])[0]))
                else:
                    self.gap(Gap(f"{skip.path}: skipped {skip.count - told:,} more: {skip.reason}"))

    def _raise(self, alerts: Iterable[dict[str, Any]]) -> None:
        self._alerts.write(json.dumps(alert) if self._as_json else alert["output"] for alert in alerts)

    def _verdict(self, ended: Ended, at: int) -> str:
        name = trace_name(self._feed.name, ended.processes[at])
        fields = finding(name, int(ended.calls[at]), float(ended.scores[at])).items()
        return json.dumps({key: value for key, value in fields if key != "spans"})

    def _sink(self, path: Path | None) -> Sink:
        return Sink(path, lambda: self._feed.is_command or self._stop.is_set(), self._cannot_write)

    def _cannot_write(self, sink: Sink, error: OSError) -> None:
        if sink.path is None and isinstance(error, BrokenPipeError):
            tell("Standard output is closed, so alerts go to standard error.")
            if self._feed.is_log:  # As in `watch LOG | head`. Leaving any other feed would hurt its writer.
                self._stop.set()
        else:
            self.outcome.lost_output = True
            name = sink.path or "standard output"
            tell(
                f"error: cannot write {name}: {error.strerror}. Until we can, its lines go to standard error"
            )
