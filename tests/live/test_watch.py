import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from examples import (
    ATTACK,
    ENCODERS,
    MODELS,
    TRACECRF,
    fitted,
    normal_calls,
    shifted_mix,
    strace_log,
    synthetic,
)
from watching import replay

from tracecrf import read_traces
from tracecrf.detection.monitor import Monitor
from tracecrf.readers.streaming import StreamReader


@pytest.mark.parametrize("model", [*MODELS, *ENCODERS[1:], "attention", "mix"])
def test_final_scores_are_those_of_scan_and_intrusions_alert(model, tmp_path):
    processes = list((shifted_mix if model == "mix" else synthetic)(3, 6, 3).traces)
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


def test_ended_processes_take_no_memory():
    monitor, reader, sizes = Monitor(fitted("crf")), StreamReader("log"), []
    for turn in range(50):
        if turn == 5:  # The kernels are loaded by now.
            tracemalloc.start()
        piece = reader.feed(strace_log([["read", "close"]] * 10).encode())
        monitor.advance(piece.traces, piece.ids)
        assert len(monitor.end(piece.ended.tolist()).scores) == 10
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert (len(monitor), sizes[-1] < sizes[10] + 100_000) == (0, True)


def test_idle_processes_are_closed_with_a_verdict(detector, tmp_path, capfd):
    busy = "1 poll(0) = 0\n1 poll(0) = 0\n1 getpid() = 1\n"
    text = "".join(f"{pid} poll(0) = 0\n{busy}" for pid in range(2, 402))
    status, _, verdicts = replay(detector, text, tmp_path, max_processes=100)
    assert (status, len(verdicts), max(verdict["calls"] for verdict in verdicts)) == (0, 401, 1200)
    assert "the idlest are being closed" in capfd.readouterr().err


@pytest.mark.parametrize("text", ["\n", "7 3\n7 4\n7 5\n" * 50, "7 read(3) = 0\n7 write(3, "])
def test_no_false_all_clear(detector, tmp_path, text):
    assert replay(detector, text, tmp_path)[0] == 2


def test_standard_input_alerts_before_it_ends(detector, tmp_path, calls):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([TRACECRF, "watch", detector, "-"], **pipes) as process:
        process.stdin.write(strace_log(calls, exits=False))
        process.stdin.flush()
        assert "UTC intrusion in <stdin>:101, score" in process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 1


def test_a_quiet_spell_ends_an_episode(tmp_path):
    fitted("stide").save(tmp_path / "detector")
    calm = normal_calls(np.random.default_rng(0), 4)
    bursts = [calm + ["ptrace", "kill"] * 4 + calm, calm, calm + ATTACK + calm]
    text = "".join(
        f"7 {1700000000 + 5 * at}.000000 {call}() = 0\n" for at, burst in enumerate(bursts) for call in burst
    )
    status, alerts, _ = replay(tmp_path / "detector", text, tmp_path)
    first, second = (alert["output_fields"] for alert in alerts)
    assert (status, second["evt.time"] - first["evt.time"], second["evt.type"]) == (1, 10**10, "socket")
    assert "ptrace" not in str(second["tracecrf.ngrams"])


def test_a_log_without_times_is_timed_by_its_arrival(monkeypatch):
    monitor, reader, alerts = Monitor(fitted("stide")), StreamReader("log"), []
    for now in (100, 101, 106):
        monkeypatch.setattr("tracecrf.detection.episodes.monotonic", lambda now=now: now)
        piece = reader.feed("".join(f"7 {call}() = 0\n" for call in ATTACK).encode())
        alerts.append(len(monitor.advance(piece.traces, piece.ids).alerts))
    assert alerts == [1, 0, 1]


@pytest.mark.parametrize("run", [3, 8])
def test_alerts_quote_the_windows_that_were_scored(tmp_path, run):
    fitted("stide").save(tmp_path / "detector")
    calls = normal_calls(np.random.default_rng(0)) + ATTACK[:6]
    padded = [call for next_call in calls for call in [*["futex"] * run, next_call]]
    _, [alert], _ = replay(tmp_path / "detector", strace_log([padded]), tmp_path)
    for item in alert["output_fields"]["tracecrf.ngrams"]:
        assert (len(item["ngram"].split()), item["ngram"] in " ".join(calls)) == (4, True)
    assert alert["output_fields"]["tracecrf.ngrams"][0]["weight"] > 0


def test_alerts_quote_a_run_of_incidental_calls_that_is_too_long_to_pass_over(tmp_path):
    fitted("stide").save(tmp_path / "detector")
    calls = normal_calls(np.random.default_rng(0)) + ["futex"] * 100
    _, [alert], _ = replay(tmp_path / "detector", strace_log([calls]), tmp_path)
    heaviest = alert["output_fields"]["tracecrf.ngrams"][0]
    assert (heaviest["ngram"].endswith("futex"), heaviest["weight"] > 0) == (True, True)


@pytest.mark.parametrize("process", ["9" * 5000, "²", "٣"], ids=["long", "superscript", "arabic"])
def test_an_odd_process_name_is_no_pid(detector, tmp_path, process):
    text = "process,call\n" + "".join(f"{process},{call}\n" for call in ATTACK)
    status, [alert], _ = replay(detector, text, tmp_path)
    assert (status, alert["output_fields"]["proc.pid"]) == (1, None)
    assert alert["output_fields"]["tracecrf.trace"] == f"log:{process}"


def test_format_and_columns_reach_every_command(command, detector, tmp_path, monkeypatch):
    (table := tmp_path / "table").write_text(
        "pid,call,what\n" + "".join(f"7,poll,{call}\n" for call in ATTACK)
    )
    assert "dup2" in command("inspect", table, "--columns", "call=what")[1]
    assert command("scan", detector, table, "--columns", "call=what")[0] == 1
    with table.open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert command("watch", detector, "-", "--columns", "call=what")[0] == 1
    for arguments in (["inspect"], ["scan", detector], ["watch", detector]):
        status, _, messages = command(*arguments, table, "--format", "tea")
        assert (status, "unknown format" in messages) == (2, True)


def test_an_alert_has_the_fields_that_the_first_release_had(detector, tmp_path, calls):
    [alert] = replay(detector, strace_log(calls), tmp_path)[1]
    ours = {f"tracecrf.{field}" for field in ("trace", "score", "call", "line", "ngrams")}
    assert set(alert["output_fields"]) >= {"evt.time", "evt.type", "proc.pid", *ours}
