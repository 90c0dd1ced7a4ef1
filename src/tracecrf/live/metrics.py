"""Serves the status figures to Prometheus."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tracecrf.errors import TracecrfError

_METRICS = {
    "lag": (GaugeMetricFamily, "lag_seconds", "Time from the newest call to its judging"),
    "calls": (CounterMetricFamily, "calls", "Calls that were read"),
    "processes": (GaugeMetricFamily, "processes", "Processes that are open"),
    "drops": (CounterMetricFamily, "drops", "Events that were lost, and other gaps in the input"),
    "alerts": (CounterMetricFamily, "alerts", "Alerts that were raised"),
    "held_back": (CounterMetricFamily, "held_back", "Alerts that were over the rate limit"),
    "queued": (GaugeMetricFamily, "queued", "Alerts that wait for syslog or HTTP"),
    "undelivered": (CounterMetricFamily, "undelivered", "Alerts that syslog or HTTP never got"),
}


class _Figures(Collector):
    def __init__(self, figures: Callable[[], dict[str, float]]) -> None:
        self._figures = figures

    def collect(self) -> Iterator[Metric]:
        for figure, value in self._figures().items():
            kind, name, meaning = _METRICS[figure]
            yield kind(f"tracecrf_{name}", meaning, value)


@contextmanager
def serving(address: str, figures: Callable[[], dict[str, float]]) -> Iterator[None]:
    """The host is required, so that no default opens the port to the network."""
    (registry := CollectorRegistry()).register(_Figures(figures))
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port or parts.netloc != address:
            raise ValueError
        server, _ = start_http_server(parts.port, parts.hostname, registry)
    except ValueError:
        raise TracecrfError("--metrics takes HOST:PORT, such as 127.0.0.1:9400 or [::1]:9400") from None
    except OSError as error:
        raise TracecrfError(f"cannot serve metrics at {address}: {error.strerror}") from None
    with server:
        try:
            yield
        finally:
            server.shutdown()
