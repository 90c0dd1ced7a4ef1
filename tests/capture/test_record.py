"""`record`, under both captures: what it follows, what it leaves behind, and what it says of losses."""

import os
import re
import signal
import stat
import subprocess
from pathlib import Path

import pytest
from examples import TRACECRF
from tracing import PYTHON, SERVICE, answers, helpers_of, require, require_attaching, started, traced_service
from watching import wait_for

from tracecrf import read_traces
from tracecrf.capture import relay
from tracecrf.capture.tree import is_running, status

TRACERS = {"kernel": "bpftrace", "strace": "strace"}
WORKERS = (
    "import threading; go, ready = os.pipe(); "
    "work = lambda name: (os.read(go, 1), open(name, 'w').close()); "
    "worker = os.fork() or (os.chdir('sub'), work('by-worker'), os._exit(0)); "
    "thread = threading.Thread(target=work, args=['by-thread']); thread.start()"
)


@pytest.fixture(params=["kernel", "strace"])
def capture(request):
    require(request.param)
    return request.param


@pytest.fixture
def output(tmp_path):
    return tmp_path / "recording"


def written(path):
    traces = read_traces(path)
    return {found.name for found in traces.object_table if found.action == "write"}


def test_attaching_follows_the_tree_alone_and_lets_it_run_on(capture, output, tmp_path):
    require_attaching(capture)
    for folder in ("sub", "temporary"):
        (tmp_path / folder).mkdir()
    (tmp_path / "service").symlink_to(os.path.realpath(PYTHON[0]))
    with (
        started(tmp_path / "service", "-IS", "-c", SERVICE, cwd=tmp_path) as service,
        started(*PYTHON, "-c", SERVICE, cwd=tmp_path) as stranger,
    ):
        pid, _ = int(service.stdout.readline()), stranger.stdout.readline()
        assert answers(service, WORKERS)
        arguments = [TRACECRF, "record", "--capture", capture, "-o", output, "-p", pid]
        with started(*arguments, env=os.environ | {"TMPDIR": str(tmp_path / "temporary")}) as recorder:
            assert re.match(f"Tracing .*with {TRACERS[capture]}", recorder.stderr.readline())
            helpers = helpers_of(recorder)
            assert answers(stranger, "open('by-stranger', 'w')")
            assert answers(service, "os.write(ready, b'12'); thread.join(); os.waitpid(worker, 0)")
            assert answers(service, "os.system('sh -c \": > by-grandchild\"')")
            recorder.send_signal(signal.SIGINT)
            assert recorder.wait(60) == 0
        assert answers(service)
        assert status(pid)["TracerPid"] == "0"
    assert not any(map(is_running, helpers.values()))
    assert not list((tmp_path / "temporary").iterdir())
    assert written(output) == {
        f"{tmp_path}/{name}" for name in ("sub/by-worker", "by-thread", "by-grandchild")
    }
    assert {process.program for process in read_traces(output).process_table[:3]} == {f"{tmp_path}/service"}
    assert stat.S_IMODE(output.stat().st_mode) == 0o600


def test_a_paused_recorder_holds_nothing_up_and_sigterm_ends_the_command(capture, output):
    with traced_service("record", "--capture", capture, "-o", output) as (recorder, service):
        wait_for(output.exists)
        helpers = helpers_of(recorder)
        recorder.send_signal(signal.SIGSTOP)
        try:  # More text than the pipes hold.
            assert answers(recorder, "[os.listdir('/' * 4000 + 'proc/self/ns') for _ in range(600)]")
        finally:
            recorder.send_signal(signal.SIGCONT)
        recorder.terminate()
        assert recorder.wait(60) == 0
        wait_for(lambda: not is_running(service))
    assert not any(map(is_running, helpers.values()))
    assert output.read_text().count("proc/self/ns") == 600


def test_a_command_outlives_the_killing_of_the_recorder(capture, output):
    with traced_service("record", "--capture", capture, "-o", output) as (recorder, service):
        wait_for(output.exists)
        helpers = set(helpers_of(recorder).values()) - {service}
        recorder.kill()
        assert answers(recorder)
        wait_for(lambda: not any(map(is_running, helpers)))
        assert answers(recorder)


def test_a_killed_tracer_is_an_error(capture, output):
    with traced_service("record", "--capture", capture, "-o", output) as (recorder, _):
        wait_for(output.exists)
        os.kill(helpers_of(recorder)[TRACERS[capture]], signal.SIGKILL)
        assert recorder.wait(60) == 2
        assert answers(recorder)
        assert "may run on" in recorder.communicate()[1]


def test_what_the_kernel_drops_is_counted(command, output):
    require("kernel")
    # It stops bpftrace, our other child, and ends before that goes on: its exit is lost too.
    program = f"""
import ctypes, os, signal, time
children = open("/proc/{os.getpid()}/task/{os.getpid()}/children").read().split()
[tracer] = [int(pid) for pid in children if open(f"/proc/{{pid}}/comm").read() == "bpftrace\\n"]
os.kill(tracer, signal.SIGSTOP)
if not os.fork():
    [ctypes.CDLL(None).open(b"/flood" * 650, 0) for _ in range(10_000)]
    os._exit(0)
os.wait()
time.sleep(0.1)
os.kill(tracer, signal.SIGCONT)
"""
    status, _, messages = command("record", "-o", output, "--", *PYTHON, "-c", program)
    lost = int(messages.split("error: ")[1].split()[0].replace(",", ""))
    assert status == 2
    assert 10_000 <= lost + output.read_text().count('"/flood') < 10_500
    assert [skip for skip in read_traces(output).skipped if skip.lost_calls]


def test_the_relay_drops_whole_lines_and_counts_them():
    lines = [f'7 1.{number:06} chdir("{"/" * 4000}") = 0\n' for number in range(20_000)]
    with started(*PYTHON, relay.__file__) as process:
        process.stdin.writelines(lines)
        process.stdin.close()
        passed = process.stdout.readlines()
    kept = [line for line in passed if "+++" not in line]
    lost = sum(int(line.split()[4]) for line in passed if "+++ lost" in line)
    assert lost == len(lines) - len(kept) > 0
    assert kept == sorted(set(kept) & set(lines))


def test_only_a_recording_is_replaced_and_not_for_nothing(command, output, tmp_path):
    require("strace")
    record = ["record", "--capture", "strace", "-o", output, "--"]
    output.write_text("7 read(3) = 0\n")
    status, _, messages = command(*record, "touch", tmp_path / "started")
    assert (status, "will not replace" in messages, (tmp_path / "started").exists()) == (2, True, False)
    output.write_text("")
    assert command(*record, "true")[0] == 0
    output.chmod(0o666)
    earlier = output.read_text()
    assert (command(*record, "no-such-program")[0], output.read_text()) == (2, earlier)
    (tmp_path / "no-program").write_bytes(b"\1")
    (tmp_path / "no-program").chmod(0o755)
    assert (command(*record, tmp_path / "no-program")[0], output.read_text()) == (2, earlier)
    assert command(*record, "false")[0] == 0
    assert ("/false" in output.read_text(), stat.S_IMODE(output.stat().st_mode)) == (True, 0o600)
    status, _, messages = command("record", "--capture", "strace", "-o", "/dev/full", "--", "true")
    assert (status, "cannot write /dev/full: No space" in messages) == (2, True)


@pytest.mark.parametrize("suffix", [".zst", ".gz", ".xz", ".bz2"])
def test_a_recording_is_compressed_by_its_suffix_and_ends_in_time(command, tmp_path, suffix):
    require("strace")
    output = tmp_path / f"new/recording{suffix}"
    for name in ("first", "second"):
        script = f": >{tmp_path}/{name}; exec sleep 60"
        arguments = ["--capture", "strace", "--duration", "0.5s", "-o", output, "--", "sh", "-c", script]
        assert command("record", *arguments)[0] == 0
    assert (written(output), b"execve" in output.read_bytes()[:60]) == ({f"{tmp_path}/second"}, False)


@pytest.mark.parametrize("duration", ["", "0", "-1", "2 hours", "h", "nan"])
def test_a_duration_must_be_one(command, output, duration):
    status, _, messages = command("record", "-o", output, "--duration", duration, "--", "true")
    assert (status, "such as 90s" in messages) == (2, True)


def test_a_target_is_needed_and_must_exist(command, output):
    with subprocess.Popen(["true"]) as zombie:
        wait_for(lambda: not is_running(zombie.pid))
        for target, message in [
            ([], "give either"),
            (["-p", zombie.pid, "--", "true"], "not both"),
            (["-p", zombie.pid], "no process"),
            (["-p", 2**22 + 1], "no process"),
            (["-p", os.getpid()], "no process"),
        ]:
            status, _, messages = command("record", "-o", output, *target)
            assert (status, message in messages, output.exists()) == (2, True, False)


def test_a_missing_or_refusing_tracer_is_explained(command, output, tmp_path, monkeypatch):
    def record(*options):
        status, _, messages = command("record", "-o", output, *options, "--", *PYTHON)
        assert status == 2
        return messages

    usual = os.environ["PATH"]
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs strace" in record()
    assert "kernel's capture is not available" in record("--capture", "kernel")
    for name in ("strace", "bpftrace"):
        Path(tmp_path, name).write_text(f"#!/bin/sh\necho 'ERROR: {name} is not permitted' >&2; exit 1\n")
        Path(tmp_path, name).chmod(0o755)
    monkeypatch.setenv("PATH", usual)
    require("kernel")
    monkeypatch.setenv("PATH", f"{tmp_path}:{usual}")
    messages = record()
    assert "Tracing with strace" in messages
    assert "bpftrace is not permitted" in messages
    assert "SYS_PTRACE" in messages
