"""The kernel's capture and strace give the same calls and objects, and nothing else."""

import os
import shutil
import socket
from functools import cache
from pathlib import Path
from threading import Event

import pytest
from tracing import PYTHON, SERVICE, answers, require, require_attaching, started

from tracecrf import read_traces
from tracecrf.capture.selection import SELECTED_CALLS, Selection
from tracecrf.capture.targets import find_targets
from tracecrf.capture.tracer import trace
from tracecrf.errors import TracecrfError

SECRET = "hunter2-hunter2"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captures")

    @cache
    def record(capture, only_objects=False):
        require(capture)
        shutil.rmtree(home := folder / "home", ignore_errors=True)
        home.mkdir()
        command = [*PYTHON, str(Path(__file__).with_name("workload.py")), str(peer.getsockname()[1]), SECRET]
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(home)
            patch.setenv("SECRET", SECRET)
            targets = find_targets(command + ["threads"] * only_objects, capture=capture)
            chunks = trace(targets, Event(), SELECTED_CALLS if only_objects else None)
            path = folder / f"{capture}-{only_objects}.strace"
            path.write_bytes(b"".join(chunk for chunk in chunks if isinstance(chunk, bytes)))
        return path

    with socket.socket(type=socket.SOCK_DGRAM) as peer:
        peer.bind(("127.0.0.1", 0))
        yield record


def story(path):
    """For each process that has made calls: its program, its parent's, and each call, error and object."""
    traces = read_traces(path)
    assert not [skip for skip in traces.skipped if skip.lost_calls]
    calls = [
        (traces.vocabulary[call], traces.error_names[error], traces.object_table[found])
        for call, error, found in zip(traces.calls, traces.errors, traces.objects, strict=True)
    ]
    # Where memory is mapped decides how often Python asks for more.
    return [
        (
            process.program,
            process.parent and process.parent.program,
            [call for call in calls[start:stop] if call[0] not in ("brk", "mmap", "munmap")],
        )
        for process, start, stop in zip(
            traces.process_table, traces.offsets, traces.offsets[1:], strict=False
        )
    ]


@pytest.mark.parametrize("only_objects", [False, True])
def test_both_captures_tell_the_same_story(recorded, only_objects):
    ours, theirs = (story(recorded(capture, only_objects)) for capture in ("kernel", "strace"))
    assert len(ours) == len(theirs) >= 6
    for process, expected in zip(ours, theirs, strict=True):
        assert process == expected


@pytest.mark.parametrize("capture", ["kernel", "strace"])
def test_objects_are_whole_and_in_order(recorded, capture):
    path = recorded(capture)
    home, processes = path.with_name("home"), story(path)
    objects = [found[:2] for _, _, calls in processes for _, _, found in calls]
    hostile = os.fsdecode(b'a"\n1 1.0 execve("\\x\xff\x01\xe2\x80\xae) = 0\n1 1.0 +++ lost 5 events +++\n')
    assert {
        ("write", f"{home}/folder/{hostile}"),
        ("write", f"{home}/folder/nnn"),
        ("read", ("/x" * 4096)[:4094]),
        ("read", f"{home}/paged"),
        ("read", f"{home}/folder/inside"),
        ("rename", f"{home}/renamed"),
        ("connect", f"{home}/socket"),
        ("run", "/no/such/program"),
    } <= set(objects)
    assert [name for _, name in objects if name.startswith("/turn/")] == [f"/turn/{n}" for n in range(300)]
    assert sum(action == "connect" and name.startswith("127.0.0.1:") for action, name in objects) == 3
    assert ("run", "/bin/true") in [found[:2] for _, _, found in processes[-1][2]], "the daemon's"
    reached = {(found.name, found.real_name) for _, _, calls in processes for _, _, found in calls}
    assert {(f"{home}/pointer", f"{home}/again"), (f"{home}/a<b>/passwd", "/etc/passwd")} <= reached
    assert "1" not in read_traces(path).processes


@pytest.mark.parametrize("capture", ["kernel", "strace"])
@pytest.mark.parametrize("only_objects", [False, True])
def test_a_recording_holds_no_data_arguments_or_environment(recorded, capture, only_objects):
    text = recorded(capture, only_objects).read_text()
    assert "/turn/299" in text
    assert not [word for word in (SECRET[:4], "SECRET", "-IS", "(0x") if word in text]


def test_only_objects_keeps_every_object_and_says_so(recorded, tmp_path):
    whole, few = recorded("strace"), recorded("strace", True)
    (tmp_path / "selected").write_bytes(Selection()(whole.read_bytes()))
    calls, selected, kept = (story(path)[0][2] for path in (whole, tmp_path / "selected", few))
    assert selected == kept[: len(selected)]
    assert [call for call in calls if call[2].action] == [call for call in selected if call[2].action]
    assert not [call for call in kept if call[0] in ("read", "sendto", "sendmsg") and not call[2].action]
    assert [read_traces(path).sources[0].only_objects for path in (whole, few)] == [False, True]


def objects_of(folder, capture, step):
    """Those of one of odd_calls.py's steps, as recorded with --only-objects."""
    require(capture)
    command = [*PYTHON, str(Path(__file__).with_name("odd_calls.py")), step, str(folder)]
    chunks = trace(find_targets(command, capture=capture), Event(), SELECTED_CALLS)
    (folder / "log").write_bytes(b"".join(chunk for chunk in chunks if isinstance(chunk, bytes)))
    calls = story(folder / "log")[0][2]
    return calls[[found.name for _, _, found in calls].index("/begin") + 1 :]


def test_work_through_io_uring_is_seen_by_the_kernel_and_not_judged_under_strace(tmp_path):
    (tmp_path / "old").touch()
    calls = objects_of(tmp_path, "kernel", "ring")
    if calls[0][1]:
        pytest.skip("io_uring is turned off")
    assert [found[:3] for _, _, found in calls if found.action] == [
        ("write", f"{tmp_path}/created", ""),
        ("connect", f"{tmp_path}/socket", ""),
        ("rename", f"{tmp_path}/new", f"{tmp_path}/old"),
    ]
    assert {found[:2] for _, _, found in objects_of(tmp_path, "strace", "ring")} >= {("submit", "")}


@pytest.mark.parametrize("capture", ["kernel", "strace"])
def test_a_second_peer_of_one_call_is_seen(tmp_path, capture):
    (call, _, peers), (_, _, ports) = objects_of(tmp_path, capture, "messages")[-2:]
    assert (call, ports.name) == ("sendmmsg", f"/{peers.name}/{peers.old_name}".replace("127.0.0.1:", ""))
    assert "hunter2" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize("capture", ["kernel", "strace"])
def test_only_objects_keeps_the_calls_that_an_intruder_needs(tmp_path, capture):
    calls = objects_of(tmp_path, capture, "privileged")
    assert [call for call, _, _ in calls] == ["mprotect", "ptrace", "memfd_create"]
    assert (tmp_path / "log").read_text().count(" mmap() ") == 1


@pytest.mark.parametrize("capture", ["kernel", "strace"])
def test_a_folder_that_was_opened_before_attaching_is_known(tmp_path, capture):
    require(capture)
    require_attaching(capture)
    (tmp_path / "file").touch()
    with started(*PYTHON, "-c", SERVICE) as service:
        pid, stop = int(service.stdout.readline()), Event()
        assert answers(service, f"folder = os.dup2(os.open('{tmp_path}', os.O_RDONLY), 900)")
        chunks = trace(find_targets(pids=[pid], capture=capture), stop)
        text = next(chunk for chunk in chunks if isinstance(chunk, bytes))
        assert answers(service, "os.unlink('file', dir_fd=folder)")
        stop.set()
        (tmp_path / "log").write_bytes(text + b"".join(chunk for chunk in chunks if isinstance(chunk, bytes)))
    assert ("remove", f"{tmp_path}/file") in [
        found[:2] for found in read_traces(tmp_path / "log").object_table
    ]


def test_a_bpftrace_that_misreads_paths_is_refused(tmp_path, monkeypatch):
    require("kernel")
    script = f'exec {shutil.which("bpftrace")} "$@" < <(sed s/env_end/env_start/)'
    (tmp_path / "bpftrace").write_text(f"#!/bin/bash\n[ $1 = --version ] && exec </dev/null\n{script}\n")
    (tmp_path / "bpftrace").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(TracecrfError, match="misread a known path"):
        list(trace(find_targets(["true"], capture="kernel"), Event()))


def test_an_open_that_is_repeated_keeps_its_own_path_flags_and_file(tmp_path):
    ours, theirs = (objects_of(tmp_path, capture, "repeats") for capture in ("kernel", "strace"))
    assert (len(ours) > 6000, ours == theirs) == (True, True)
