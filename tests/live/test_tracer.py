"""`watch -- COMMAND`: only the user ends the command, and an unwatched command is no all-clear."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from examples import TRACECRF, fit, labelled
from watching import json_lines, wait_for

from tracecrf.live.watcher import Watcher

needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
SERVICE = """
import os, signal, sys
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
print(os.getpid(), os.getppid(), flush=True)
for line in sys.stdin:
    [os.getpid() for _ in range(5000)]
    print(line, end="", flush=True)
"""


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@contextmanager
def watched_service(detector, output):
    """Gives `watch`, and the PIDs of the service and its tracer. The service ends with its input."""
    arguments = [
        TRACECRF,
        "watch",
        detector,
        "--json",
        "--output",
        output,
        "--",
        sys.executable,
        "-IS",
        "-c",
        SERVICE,
    ]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(arguments, text=True, bufsize=1, **pipes) as process:
        yield process, *map(int, process.stdout.readline().split())


def answers(process):
    process.stdin.write("ping\n")
    return process.stdout.readline() == "ping\n"


@needs_strace
def test_a_command_is_traced_and_sigterm_leaves_nothing_behind(stide, tmp_path):
    with watched_service(stide, tmp_path / "alerts") as (process, service, tracer):
        wait_for(lambda: (tmp_path / "alerts").read_text().endswith("\n"))
        helpers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        process.terminate()
        assert process.wait(60) == 1
        assert process.stdout.read() == ""
    assert json_lines(tmp_path / "alerts")[0]["output_fields"]["proc.pid"] == service
    assert not any(map(is_running, [tracer, *helpers]))


@needs_strace
def test_a_killed_tracer_is_an_alert_and_an_error(stide, tmp_path):
    with watched_service(stide, tmp_path / "alerts") as (process, _, tracer):
        os.kill(tracer, signal.SIGKILL)
        assert process.wait(60) == 2
        assert answers(process)
    assert any("run on unwatched" in alert["output"] for alert in json_lines(tmp_path / "alerts"))


@needs_strace
def test_a_command_outlives_a_full_disk_and_the_killing_of_watch(stide):
    with watched_service(stide, "/dev/full") as (process, _, tracer):
        assert "No space left" in process.stderr.readline()
        assert "Intrusive" in process.stderr.readline()
        assert answers(process)
        process.kill()
        assert answers(process)
        wait_for(lambda: not is_running(tracer))
        assert answers(process)


@needs_strace
def test_a_command_outlives_a_crash(command, stide, tmp_path, monkeypatch):
    def take(*_):
        assert not (tmp_path / "started").exists()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Watcher, "take", take)
    script = "touch started; until test -e go; do sleep 0.05; done; touch finished"
    status = command("watch", stide, "--", "sh", "-c", script)[0]
    Path("go").touch()
    assert status == 2
    wait_for(Path("finished").exists)


@needs_strace
@pytest.mark.parametrize(
    "program",
    [
        "import os; os.kill(os.getpid(), 9)",
        "import os, threading; threading.Thread(target=os.execv, args=['/bin/true', ['true']]).start()",
        "import os, threading, time; threading.Thread(target=time.sleep, args=[60]).start(); os._exit(3)",
        "import os, time; os.fork() or time.sleep(0.1)",
    ],
    ids=["killed", "exec in a thread", "exit beside a thread", "daemon"],
)
def test_a_command_that_ends_in_any_way_was_seen_whole(command, stide, program):
    status, alerts, _ = command("watch", stide, "--", sys.executable, "-IS", "-c", program)
    assert (status, "not judged" in alerts) == (1, False)


@needs_strace
def test_a_command_is_not_started_for_a_detector_that_cannot_judge_it(command, tmp_path):
    fit(labelled([[3, 4, 5]], [[11, 11]]), "nb", 1).save(tmp_path / "detector")
    status, _, messages = command("watch", tmp_path / "detector", "--", "touch", tmp_path / "started")
    assert (status, "bare numbers" in messages, (tmp_path / "started").exists()) == (2, True, False)


def test_a_missing_or_forbidden_strace_is_explained(command, stide, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    status, _, messages = command("watch", stide, "--", sys.executable)
    assert (status, "needs strace" in messages) == (2, True)
    (tmp_path / "strace").write_text("#!/bin/sh\necho 'strace: Operation not permitted' >&2; exit 1\n")
    (tmp_path / "strace").chmod(0o755)
    status, _, messages = command("watch", stide, "--", sys.executable)
    assert (status, "SYS_PTRACE" in messages) == (2, True)
