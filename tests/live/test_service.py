"""The status line, and the systemd unit of the manual."""

import json
import re
import shutil
import signal
import socket
import subprocess
import time
from http.client import HTTPConnection
from pathlib import Path

import pytest
import torch
from examples import ATTACK, TRACECRF, strace_log
from prometheus_client.parser import text_string_to_metric_families
from watching import json_lines, wait_for, watch_chunks

from tracecrf.capture.chunks import IDLE, Gap
from tracecrf.errors import TracecrfError
from tracecrf.training.devices import threads

MANUAL = Path(__file__).parents[2] / "docs/operating.md"
INSTALLED = "/opt/tracecrf/bin/tracecrf"


def test_watch_leaves_the_other_cores_to_the_service(stide, tmp_path):
    def chunks(stop):
        yield strace_log([ATTACK]).encode()
        assert torch.get_num_threads() == 1

    with threads(2):
        assert watch_chunks(stide, chunks, tmp_path)[0] == 1


def test_the_status_line_has_calls_lag_drops_and_alerts(stide, tmp_path, capfd):
    def chunks(stop):
        yield from [IDLE, strace_log([ATTACK]).encode(), Gap("a part")]
        time.sleep(1.1)
        yield IDLE

    before = time.time()
    alerts = watch_chunks(stide, chunks, tmp_path, status_seconds=1e-9)[1]
    output, messages = capfd.readouterr()
    lines = [json.loads(line)["output_fields"] for line in messages.splitlines() if line.startswith("{")]
    figures = [[line[f"tracecrf.{name}"] for name in ("calls", "drops", "alerts")] for line in lines]
    assert (output, len(alerts), figures) == ("", 2, [[0, 0, 0], [22, 0, 1], [22, 1, 2], [22, 1, 2]])
    assert lines[0]["tracecrf.lag"] == lines[3]["tracecrf.lag"] == 0
    assert before - 1 < 1_700_000_000 + lines[1]["tracecrf.lag"] < time.time()


def test_drops_count_the_events_that_were_lost(stide, tmp_path, capfd):
    def chunks(stop):
        yield b"7 1.0 poll() = 0\n7 1.0 poll() = 0\n7 1.0 +++ lost 40 events +++\n"
        time.sleep(1.1)
        yield b"7 1.0 poll() = 0\n7 1.0 +++ lost 2 events +++\n"

    status, alerts, _ = watch_chunks(stide, chunks, tmp_path, status_seconds=1e-9)
    assert re.findall(r'"tracecrf.drops": (\d+)', capfd.readouterr().err) == ["40", "42"]
    assert (status, "lost 2 more events" in alerts[-1]["output"]) == (2, True)


def test_metrics_are_served_on_the_given_address_alone(stide, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
        with pytest.raises(TracecrfError, match="in use"):
            watch_chunks(stide, lambda _: (chunk for chunk in ()), tmp_path, metrics=f"127.0.0.1:{port}")

    def chunks(stop):
        yield from [strace_log([ATTACK]).encode(), Gap("a part")]
        (client := HTTPConnection("127.0.0.1", port)).request("GET", "/metrics")
        families = text_string_to_metric_families(client.getresponse().read().decode())
        figures = {sample.name: sample.value for family in families for sample in family.samples}
        assert [figures[f"tracecrf_{name}_total"] for name in ("calls", "drops", "alerts")] == [22, 1, 2]
        assert figures["tracecrf_lag_seconds"] > 0
        assert f" 0100007F:{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()

    assert watch_chunks(stide, chunks, tmp_path, metrics=f"127.0.0.1:{port}")[0] == 2


@pytest.mark.parametrize(
    "address", ["", "9400", ":9400", "127.0.0.1", "127.0.0.1:x", "http://127.0.0.1:9400"]
)
def test_metrics_need_a_host_and_a_port(command, stide, address):
    status, _, messages = command("watch", stide, "-", "--metrics", address)
    assert (status, "--metrics takes HOST:PORT" in messages) == (2, True)


def unit():
    return re.search(r"```ini\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1].replace(INSTALLED, TRACECRF)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_has_no_objection_to_the_unit(tmp_path):
    (path := tmp_path / "tracecrf.service").write_text(unit())
    result = subprocess.run(["systemd-analyze", "verify", "--man=no", path], capture_output=True, text=True)
    assert (result.returncode, "tracecrf" in result.stdout + result.stderr) == (0, False), result.stderr


def test_a_watcher_reloads_and_goes_on_after_a_kill(stide, tmp_path):
    detector, log, alerts = (tmp_path / name for name in ("detector", "log", "alerts"))
    words = [TRACECRF, "watch", detector, log, "--json", "--output", alerts, "--state", tmp_path / "state"]
    shutil.copy(stide, detector)
    for number, ending in [(1, signal.SIGKILL), (2, signal.SIGTERM)]:
        with log.open("a") as file:
            file.write(strace_log([ATTACK]))
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
            try:
                wait_for(lambda number=number: alerts.exists() and alerts.read_text().count("\n") >= number)
                process.send_signal(signal.SIGHUP)
                assert any("has not changed" in line for line in process.stderr)
            finally:
                process.send_signal(ending)
            process.communicate()
    first, second = (alert["output_fields"]["tracecrf.line"] for alert in json_lines(alerts))
    assert (process.returncode, second - first) == (1, len(ATTACK) + 1)
