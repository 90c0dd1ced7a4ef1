"""No alert is lost, and no file is damaged by one."""

import io
import os
import resource
import signal
import stat
import sys
from pathlib import Path

import pytest
from examples import ATTACK, strace_log
from watching import COMMAND, json_lines, made_up, run_watch, watch_chunks

from tracecrf.capture.chunks import IDLE
from tracecrf.live.following import Follower

ATTACKED = strace_log([ATTACK]).encode()


def three_attacks(stop):
    for _ in range(3):
        if not stop.is_set():
            yield ATTACKED


@pytest.mark.parametrize("option", ["--output", "--verdicts"])
@pytest.mark.parametrize("name", ["log", "link", "detector", "other.log", "binary", ".", "no/alerts"])
def test_nothing_is_appended_to_an_input_or_a_capture(command, stide, tmp_path, monkeypatch, option, name):
    monkeypatch.chdir(tmp_path)
    files = {"log": b"", "detector": stide.read_bytes(), "other.log": ATTACKED, "binary": b"\x7fELF\0"}
    for file, content in files.items():
        Path(file).write_bytes(content)
    Path("link").hardlink_to("log")
    status, _, messages = command("watch", "detector", "log", option, name)
    assert (status, name in messages) == (2, True)
    assert {file: Path(file).read_bytes() for file in files} == files


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("before", ["", "Alerts of the web server"])
def test_alerts_follow_earlier_text_on_lines_of_their_own(stide, tmp_path, as_json, before):
    (alerts := tmp_path / "alerts").write_text(before)
    for _ in range(2):
        assert run_watch(stide, made_up(three_attacks), output=alerts, as_json=as_json) == 1
    assert alerts.read_text().splitlines()[:-6] == before.splitlines()


@pytest.mark.parametrize("hangup", [False, True])
def test_alerts_follow_their_file_through_rotation(stide, tmp_path, hangup):
    (alerts := tmp_path / "alerts").touch()
    alerts.chmod(0o640)

    def chunks(stop):
        yield ATTACKED
        alerts.rename(tmp_path / "alerts.1")
        if hangup:
            signal.raise_signal(signal.SIGHUP)
            yield IDLE
            assert alerts.exists()
        yield ATTACKED

    status, new, _ = watch_chunks(stide, chunks, tmp_path)
    assert (status, len(new), len(json_lines(tmp_path / "alerts.1"))) == (1, 1, 1)
    assert stat.S_IMODE(alerts.stat().st_mode) == 0o640


def test_alerts_go_to_standard_error_while_their_file_is_full(stide, tmp_path, capsys):
    alerts, limits = tmp_path / "alerts", resource.getrlimit(resource.RLIMIT_FSIZE)

    def chunks(stop):
        yield ATTACKED
        resource.setrlimit(resource.RLIMIT_FSIZE, (alerts.stat().st_size + 10, limits[1]))
        try:
            yield from [ATTACKED] * 2
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        yield ATTACKED

    assert run_watch(stide, made_up(chunks), output=alerts) == 2
    messages = capsys.readouterr().err
    assert (messages.count("cannot write"), messages.count("UTC intrusion in log:100")) == (1, 2)
    assert [len(line) > 10 for line in alerts.read_text().splitlines()] == [True, False, True]


@pytest.mark.parametrize(("is_log", "alerts"), [(False, 3), (True, 1)])
def test_a_closed_pipe_loses_no_alert_and_leaves_no_writer(stide, capsys, monkeypatch, is_log, alerts):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as stdout:
        monkeypatch.setattr(sys, "stdout", stdout)
        assert (
            run_watch(stide, made_up(three_attacks, follower=Follower(Path("log")) if is_log else None)) == 1
        )
    assert capsys.readouterr().err.count("intrusion in") == alerts


def test_a_stalled_reader_does_not_hold_up_a_command(stide, tmp_path, capsys):
    os.mkfifo(pipe := tmp_path / "pipe")
    feed = made_up(lambda _: (strace_log([ATTACK] * 400).encode() for _ in range(3)), targets=COMMAND)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as unread:
        assert run_watch(stide, feed, output=pipe) == 2
        assert (unread.read() + capsys.readouterr().err).count("intrusion in") == 1200


def test_a_full_standard_error_stops_nothing(stide, tmp_path, monkeypatch):
    with Path("/dev/full").open("wb", 0) as full:
        monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(full, write_through=True))
        assert watch_chunks(stide, three_attacks, tmp_path)[0] == 1
