"""Alerts reach syslog and an HTTP address, whose troubles never hold up the judging."""

import json
import socket
import tempfile
import threading
from contextlib import contextmanager
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from examples import ATTACK, strace_log
from watching import json_lines, wait_for, watch_chunks

from tracecrf.capture.chunks import Gap
from tracecrf.live.alerts import notice
from tracecrf.live.forwarding import PRIORITIES, RateLimit, Syslog

ATTACKED = strace_log([ATTACK]).encode()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, event = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.tries.append(self.headers)
        server.may_answer.wait()
        if (status := server.statuses.pop(0) if server.statuses else 200) == 200:
            server.events.append(event)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    """Holds a port on the loopback interface, and refuses connections until `start`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.server_bind()
        server.url = f"http://user:hunter2@127.0.0.1:{server.server_port}/hunter2?token=hunter2"
        server.events, server.tries, server.statuses, server.may_answer = [], [], [], threading.Event()
        server.may_answer.set()
        server.handle_error = lambda *_: None
        thread = threading.Thread(target=server.serve_forever, args=[0.01], daemon=True)
        server.start = lambda: (server.server_activate(), thread.start())
        yield server
        server.may_answer.set()
        if thread.is_alive():
            server.shutdown()


@contextmanager
def syslog_socket():
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.bind(path := f"{folder}/log")
        syslog.settimeout(60)
        yield syslog, Path(path)


def given(*chunks):
    return lambda _: (chunk for chunk in chunks)


def test_alerts_are_posted_as_falcosidekick_takes_them(stide, tmp_path, server):
    server.start()
    status, alerts, _ = watch_chunks(stide, given(ATTACKED, Gap("a part", False)), tmp_path, http=server.url)
    assert (status, len(alerts), server.events) == (1, 2, alerts)
    assert server.tries[0]["Content-Type"] == "application/json"
    assert server.tries[0]["Authorization"] == "Basic dXNlcjpodW50ZXIy"
    for event in server.events:
        assert all(event[field] for field in ("output", "rule", "output_fields"))
        assert event["priority"] in PRIORITIES
        assert datetime.fromisoformat(event["time"]).tzinfo


@pytest.mark.parametrize(
    ("statuses", "delivered"),
    [([503] * 5, 2), ([429, 500, 500], 2), ([500] * 5, 1), ([400], 1), ([302], 1), ([401, 401], 0)],
    ids=str,
)
def test_errors_are_retried_or_counted(stide, tmp_path, server, capfd, statuses, delivered):
    server.statuses += statuses
    server.start()
    status, alerts, _ = watch_chunks(stide, given(ATTACKED, ATTACKED), tmp_path, http=server.url)
    messages = capfd.readouterr().err
    assert (status, server.events) == (1 if delivered == 2 else 2, alerts[2 - delivered :])
    assert (f"not delivered to the HTTP address: {2 - delivered}" in messages) == (delivered < 2)
    assert (f"status {statuses[0]}" in messages, "hunter2" in messages) == (statuses[0] != 429, False)


def test_alerts_wait_for_a_server_that_is_down(stide, tmp_path, server, capfd):
    def chunks(stop):
        yield ATTACKED
        wait_for(lambda: "the connection fails" in capfd.readouterr().err)
        yield ATTACKED
        server.start()

    status, alerts, _ = watch_chunks(stide, chunks, tmp_path, http=server.url)
    assert (status, len(alerts), server.events) == (1, 2, alerts)


def test_a_server_that_never_answers_and_a_missing_syslog_are_errors(stide, tmp_path, server, capfd):
    server.may_answer.clear()
    server.start()
    receivers = {"http": server.url, "syslog": tmp_path / "none"}
    status, alerts, _ = watch_chunks(stide, given(ATTACKED, ATTACKED), tmp_path, **receivers)
    messages = capfd.readouterr().err
    assert (status, len(alerts), "hunter2" in messages) == (2, 2, False)
    assert ("HTTP address: 2" in messages, "none: 2" in messages) == (True, True)


def test_a_slow_server_holds_up_nothing_and_gets_the_worst_first(stide, tmp_path, server, capfd):
    server.may_answer.clear()
    server.start()

    def chunks(stop):
        yield Gap("first", False)
        wait_for(lambda: server.tries)
        yield from [*[Gap("flood", False)] * 1006, ATTACKED]
        assert (len(json_lines(tmp_path / "alerts")), server.events) == (1008, [])
        server.may_answer.set()

    status, alerts, _ = watch_chunks(stide, chunks, tmp_path, http=server.url)
    assert (status, server.events) == (2, [alerts[0], alerts[-1], *alerts[1:1000]])
    assert "HTTP address: 7" in capfd.readouterr().err


def test_a_flood_is_held_back_and_counted_but_hides_nothing(stide, tmp_path, server):
    server.start()
    chunks = given(*[Gap("flood", False)] * 50, ATTACKED)
    status, alerts, _ = watch_chunks(stide, chunks, tmp_path, http=server.url, rate_limit=2)
    assert (status, len(alerts), len(server.events), alerts[-1] in server.events) == (1, 51, 4, True)
    assert server.events[-1]["output_fields"]["tracecrf.held_back"] == 48


def test_the_rate_limit_refills_and_tells_of_a_flood_while_it_lasts(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    limit, admitted, told = RateLimit(60), 0, []
    for tick in range(8 * 60 + 1):
        clock[0] = tick / 8
        admitted += limit.admits({"priority": "Critical"})
        told += limit.summary(tick == 8 * 60).values()
    assert (admitted, sum(told), limit.held_back, len(told)) == (61, 420, 420, 6)


@pytest.mark.parametrize("as_json", [[], ["--json"]], ids=len)
def test_syslog_gets_one_line_with_the_alerts_priority(command, stide, tmp_path, monkeypatch, as_json):
    damage = b"100 1700000001.000000 wri\0\0\n"
    (tmp_path / "log").write_bytes(ATTACKED + damage + b"7 1700000002.0 read() = 0\n")
    with syslog_socket() as (syslog, path), (tmp_path / "log").open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        _, output, _ = command("watch", stide, "-", "--syslog-socket", path, *as_json)
        messages = [syslog.recv(1 << 16).decode() for _ in range(2)]
    assert [message.partition("]: ")[2] for message in messages] == output.splitlines()
    assert [message[:13] for message in messages] == ["<82>tracecrf[", "<84>tracecrf["]


@pytest.mark.parametrize("letter", ["x", "é", "\1", "\U0001f600"], ids=ascii)
def test_a_long_alert_fits_rsyslog_and_stays_json(letter):
    event = notice("Status", "Warning", letter * 9000, "log")
    event["output_fields"] |= {"fd.name": letter * 4096, "tracecrf.objects": [letter * 4096] * 256}
    with syslog_socket() as (syslog, path):
        for as_json in (True, False):
            Syslog(path, as_json).send(event)
        messages = [syslog.recv(1 << 16) for _ in range(2)]
    assert all(1000 < len(message) < 8096 and message.decode() for message in messages)
    short = json.loads(messages[0].partition(b"]: ")[2])
    assert (short["rule"], short["output_fields"]["fd.name"][:20]) == (event["rule"], letter * 20)


@pytest.mark.parametrize(
    "url", ["", "hunter2", "ftp://a:hunter2@b", "http://a:hunter2/x@b", "http://[hunter2"]
)
def test_a_bad_address_is_refused_without_being_quoted(command, stide, url):
    status, _, messages = command("watch", stide, "-", "--http", url)
    assert (status, "--http takes" in messages, "hunter2" in messages) == (2, True, False)
