"""Ends processes of which a detector has seen only a part, because another came before or after it."""

from dataclasses import replace

import numpy as np

from tracecrf.detection.monitor import Ended, Monitor
from tracecrf.terminal import tell

_ENOUGH_CALLS = 2048


def end_fragments(monitor: Monitor, serials: list[int]) -> Ended:
    """A short part may look odd as a whole only for lack of the rest. It then gets no verdict."""
    ended = monitor.end(serials)
    alerts = ended.alerts + monitor.release(everything=True)
    odd = {alert.process for alert in alerts if alert.at_end}
    is_odd = ended.blind | np.array([process in odd for process in ended.processes], bool)
    is_kept = ~is_odd | (ended.calls >= _ENOUGH_CALLS)
    if dropped := {ended.processes[at] for at in np.flatnonzero(~is_kept)}:
        tell(f"Processes that the change of detector left too short for a verdict: {len(dropped):,}")
    return replace(
        ended,
        processes=[ended.processes[at] for at in np.flatnonzero(is_kept)],
        calls=ended.calls[is_kept],
        scores=ended.scores[is_kept],
        blind=ended.blind[is_kept],
        unjudged=ended.unjudged[is_kept],
        alerts=[alert for alert in alerts if not (alert.at_end and alert.process in dropped)],
    )
