import json
import shutil
import signal
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from threading import Event

import numpy as np
import pytest
from examples import ATTACK, MODELS, TRACECRF, fitted, normal_calls, shifted_mix, strace_log, synthetic

from tracecrf import read_traces
from tracecrf.detection.monitor import Monitor
from tracecrf.live.feeds import IDLE, NEW_FILE, Feed, choose_feed
from tracecrf.live.watching import watch
from tracecrf.readers.streaming import StreamReader

needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def replay(detector, text, folder, seed=0, max_processes=1000):
    data = text.encode()
    cuts = [0, *np.sort(np.random.default_rng(seed).integers(len(data), size=40)), len(data)]
    feed = Feed("log", lambda _: (data[a:b] for a, b in pairwise(cuts)))
    status = watch(detector, feed, folder / "alerts", True, folder / "verdicts", max_processes, None)
    return status, json_lines(folder / "alerts"), json_lines(folder / "verdicts")


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("model", [*MODELS, "profile"])
def test_final_scores_are_those_of_scan_and_intrusions_alert(model, tmp_path):
    processes = list((shifted_mix if model == "profile" else synthetic)(3, 6, 3).traces)
    processes += [processes[0] * 20, processes[1] * 9 + processes[-1] * 9]
    (tmp_path / "log").write_text(text := strace_log(processes))
    fitted(model).save(tmp_path / "detector")
    status, alerts, verdicts = replay(tmp_path / "detector", text, tmp_path)
    expected = {
        f"log:{pid}": score
        for pid, score in enumerate(fitted(model).score(read_traces(tmp_path / "log")), 100)
    }
    assert {verdict["trace"]: verdict["score"] for verdict in verdicts} == pytest.approx(expected, abs=1e-9)
    flagged = {trace for trace, score in expected.items() if score > 0}
    assert {alert["output_fields"]["tracecrf.trace"] for alert in alerts} == flagged >= {"log:106", "log:107"}
    assert status == 1


@pytest.mark.parametrize("seed", range(3))
def test_each_episode_alerts_once_however_the_stream_is_cut(detector, tmp_path, seed):
    calm = normal_calls(np.random.default_rng(0), 400)
    calls = calm + ATTACK + calm[:20] + ATTACK + calm + ATTACK
    _, alerts, _ = replay(detector, strace_log([calls]), tmp_path, seed)
    first, second = (alert["output_fields"] for alert in alerts)
    assert first["tracecrf.call"] - len(calm) in range(len(ATTACK))
    assert second["tracecrf.call"] >= len(calls) - len(ATTACK)
    assert (first["proc.pid"], first["evt.type"]) == (100, calls[first["tracecrf.call"]])
    assert first["tracecrf.line"] == first["tracecrf.call"] + 1
    assert alerts[0]["time"].startswith("2023-11-14T22:13:2")


def test_the_state_of_an_ended_process_is_reused():
    monitor, reader = Monitor(fitted("crf")), StreamReader("log")
    for _ in range(50):
        piece = reader.feed(strace_log([["read", "close"]] * 10).encode())
        monitor.advance(piece.traces, piece.ids)
        assert len(monitor.end(piece.ended.tolist()).scores) == 10
    assert (len(monitor), len(monitor._states)) == (0, 10)


def test_idle_processes_are_closed_with_a_verdict(detector, tmp_path, capfd):
    busy = "1 poll(0) = 0\n1 poll(0) = 0\n1 getpid() = 1\n"
    text = "".join(f"{pid} poll(0) = 0\n{busy}" for pid in range(2, 402))
    status, _, verdicts = replay(detector, text, tmp_path, max_processes=100)
    assert (status, len(verdicts), max(verdict["calls"] for verdict in verdicts)) == (0, 401, 1200)
    assert "the idlest are being closed" in capfd.readouterr().err


@pytest.mark.parametrize("text", ["\n", "7 3\n7 4\n7 5\n" * 50, "7 read(3) = 0\n7 write(3, "])
def test_no_false_all_clear(detector, tmp_path, text):
    assert replay(detector, text, tmp_path)[0] == 2


def test_a_log_is_followed_through_rotation_and_truncation(tmp_path):
    log, stop = tmp_path / "log", Event()
    log.write_text("one\n")
    chunks = choose_feed([str(log)], False).open(stop)

    def until_idle():
        return list(iter(chunks.__next__, IDLE))

    assert until_idle() == [b"one\n"]
    log.rename(tmp_path / "log.1")
    log.touch()
    assert until_idle() == []
    with (tmp_path / "log.1").open("a") as old:
        old.write("late\n")
    log.write_text("two\n")
    assert until_idle() == [b"late\n", NEW_FILE, b"two\n"]
    log.write_text("cut and longer\n")
    assert until_idle() == [NEW_FILE, b"cut and longer\n"]
    with log.open("a") as current:
        current.write("last\n")
    stop.set()
    assert list(chunks) == [b"last\n"]


def test_standard_input_alerts_before_it_ends(detector, tmp_path, calls):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([TRACECRF, "watch", detector, "-"], **pipes) as process:
        process.stdin.write(strace_log(calls, exits=False))
        process.stdin.flush()
        assert "UTC intrusion in <stdin>:101, score" in process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 1


@needs_strace
def test_a_command_is_traced_and_sigterm_leaves_nothing_behind(detector, tmp_path):
    program = "import os, time; print(os.getpid(), os.getppid(), flush=True); time.sleep(600)"
    arguments = [
        TRACECRF,
        "watch",
        detector,
        "--json",
        "--output",
        tmp_path / "alerts",
        "--",
        sys.executable,
        "-c",
        program,
    ]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        traced, tracer = map(int, process.stdout.readline().split())
        wait_for(lambda: (tmp_path / "alerts").read_text().endswith("\n"))
        process.terminate()
        assert process.wait(60) == 1
        assert process.stdout.read() == ""
    assert json_lines(tmp_path / "alerts")[0]["output_fields"]["proc.pid"] == traced
    assert not Path(f"/proc/{tracer}").exists()


def test_a_missing_or_forbidden_strace_is_explained(command, detector, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    status, _, messages = command("watch", detector, "--", sys.executable)
    assert (status, "needs strace" in messages) == (2, True)
    (tmp_path / "strace").write_text("#!/bin/sh\necho 'strace: Operation not permitted' >&2; exit 1\n")
    (tmp_path / "strace").chmod(0o755)
    status, _, messages = command("watch", detector, "--", sys.executable)
    assert (status, "SYS_PTRACE" in messages) == (2, True)
