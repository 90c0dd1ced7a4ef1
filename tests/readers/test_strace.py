import shutil
import subprocess

import pytest

from tracecrf import read_traces
from tracecrf.readers.streaming import StreamReader

SCRIPT = "printf 'half a line'; echo; (cd /no/such/folder); /bin/true; exit 0"
FLAGS = [
    "-t -T",
    "-tt -y -i",
    "-ttt -yy -Y -n",
    "-r -v -x -C",
    "-r -t -xx -q",
    "-e read=all -e write=all -qq",
    "-k",
]


@pytest.fixture(scope="module")
def strace():
    if not shutil.which("strace") or subprocess.run(["strace", "true"], capture_output=True).returncode:
        pytest.skip("strace cannot trace here")

    def strace(*flags):
        command = ["strace", "-e", "trace=%file,%process,write", *flags, "sh", "-c", SCRIPT]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if result.returncode:
            pytest.skip(f"this strace refuses {flags}")
        return result.stdout

    return strace


def calls_of(traces):
    # How often a shell waits depends on timing.
    return sorted([call for call in traces[trace] if call != "wait4"] for trace in range(len(traces)))


@pytest.mark.parametrize("flags", FLAGS)
def test_real_strace_gives_the_same_traces_under_any_flags(flags, strace, read, tmp_path):
    (tmp_path / "ff").mkdir()
    strace("-ff", "-o", tmp_path / "ff/run")
    lines = [path.read_text().splitlines() for path in (tmp_path / "ff").iterdir()]
    names = [[line.partition("(")[0] for line in file if line[0].isalpha()] for file in lines]
    expected = sorted([name for name in file if name != "wait4"] for file in names)
    assert len(expected) == 3

    strace("-f", *flags.split(), "-o", tmp_path / "one")
    strace("-ff", *flags.replace("-C", "").split(), "-o", tmp_path / "many")
    in_files = read_traces(tmp_path / "one"), read_traces(tmp_path / "many.*")
    for traces in (*in_files, read(strace("-f", *flags.split()))):
        assert calls_of(traces) == expected
        assert "ENOENT" in traces.error_names
        assert len({source.capture for source in traces.sources}) == 1
        assert not any(skip.lost_calls for skip in traces.skipped)
    assert [traces.skipped for traces in in_files] == [(), ()]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        pytest.param(
            ["vfork( <unfinished ...>", "[pid 8] getpid() = 8", "[pid 7] <... vfork resumed>) = 8"],
            ["7: vfork", "8: getpid"],
            id="the child speaks first and is not announced",
        ),
        pytest.param(
            ["fork() = 8", "[pid 7] exit_group(0) = ?", "[pid 7] +++ exited with 0 +++", "setsid() = 8"],
            ["7: fork exit_group", "8: setsid"],
            id="the child outlives the parent",
        ),
        pytest.param(
            ["strace: Process 7 attached", "read(0, <unavailable>) = ? ERESTARTSYS (To be restarted)"],
            ["7: read!ERESTARTSYS"],
            id="attached to a running process",
        ),
        pytest.param(
            ["7 <... poll resumed>) = 1", "7 syscall_0x1f4(0) = -1 ENOSYS (Function not implemented)"],
            ["7: 500!ENOSYS"],
            id="a second half with no first, and a call with no name",
        ),
        pytest.param(
            [
                "7 pause( <unfinished ...>",
                '8 execve("/bin/job" <pid changed to 7 ...>',
                "7 +++ superseded by execve in pid 8 +++",
                "7 <... execve resumed>) = 0",
                "8 getpid() = 8",
            ],
            ["7: pause", "8: execve", "8: getpid"],
            id="a thread replaces the process",
        ),
        pytest.param(
            ["7 read(3, <unfinished ...>", "0x7f, 8) = -1 EINTR (Interrupted system call)"],
            ["7: read!EINTR"],
            id="-Z leaves the second half unmarked",
        ),
        pytest.param(
            ["getpid() = 7", "area(2) = 4", "Name: read(0, 0x7f, 8) = 1"],
            [": getpid read"],
            id="output that looks like a call, and output that runs into one",
        ),
    ],
)
def test_awkward_logs(lines, expected, engine, read, spell):
    traces = read("\n".join([*lines, ""]))
    assert spell(traces) == expected
    assert not any(skip.lost_calls for skip in traces.skipped)


def test_a_line_cut_short_in_the_middle_is_skipped(read, spell):
    traces = read('7 getpid() = 7\n7 read(3, "ab\n7 close(3) = 0\n')
    assert spell(traces) == ["7: getpid close"]
    assert [(skip.lines, skip.lost_calls) for skip in traces.skipped] == [((2,), True)]


def test_relative_times_add_up(read):
    traces = read("  0.000000 getpid() = 7\n  0.250000 --- SIGALRM {} ---\n  1.500000 getpid() = 7\n")
    assert traces.times.tolist() == [0, 1.75]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("getpid() = 7\npoll(4, ^Cstrace: Process 7 detached\n <detached ...>\n", ": getpid poll"),
        ("getpid() = 7\nread(0, ^C\n <unfinished ...>\n", ": getpid read"),
        ("getpid() = 7\nread(0, ^C", ": getpid read"),
        ("getpid() = 7\n^C--- SIGINT {si_signo=SIGINT} ---\n^Cclose(3) = 0\n^C\n", ": getpid close"),
        ("7 getpid() = 7\n[2/9] CC a.o\n12 tests passed\n50%\b\b\b\n7 close(3) = 0\n", "7: getpid close"),
        ("     0 getpid() = 7\n     2 close(3) = 0\n     0 +++ exited with 0 +++\n", ": getpid close"),
        ("7 getpid() = 7\n    calls syscall\n--------- -------\n        1 getpid\n", "7: getpid"),
        (
            "getpid() = 7\nafs_syscall(0) = -1 ENOSYS (Function not implemented)\n",
            ": getpid afs_syscall!ENOSYS",
        ),
    ],
)
def test_harmless_lines_are_no_loss(text, expected, engine, read, spell, losses):
    traces = read(text)
    assert (spell(traces), losses(traces)) == ([expected], [])


def test_a_child_that_is_not_followed_is_a_loss(strace, losses, tmp_path):
    strace("-o", tmp_path / "alone")  # On stderr, the child's own output may run into a fork's line.
    assert len(losses(read_traces(tmp_path / "alone"))[0]) == 2
    strace("-ff", "-o", tmp_path / "run")
    parent = min(tmp_path.glob("run.*"), key=lambda path: b"vfork(" not in path.read_bytes())
    assert losses(read_traces(tmp_path / "run.*")) == []
    assert len(losses(read_traces(parent))) == 1


def test_a_stream_tells_of_an_unfollowed_child_while_its_parent_waits(losses):
    reader = StreamReader("live")
    reader.feed(b"getpid() = 7\nvfork() = 8\nwait4(-1, ")
    assert losses(reader) == []
    reader.flush()
    assert losses(reader) == [(2,)]


def test_children_in_a_pid_namespace_have_files_under_other_numbers(tmp_path, losses):
    (tmp_path / "run.700").write_text("fork() = 2\n")
    (tmp_path / "run.701").write_text("getpid() = 2\n")
    assert losses(read_traces(tmp_path)) == []


@pytest.mark.parametrize(
    "forgery",
    [
        "+++ exited with 0 +++\n",
        "+++ killed by SIGKILL +++\n",
        "[pid 7] +++ exited with 0 +++\n",
        '{pid}write(2, "\\n+++ exited with 0 +++\\n", 23\n+++ exited with 0 +++\n) = 23\n',
    ],
)
@pytest.mark.parametrize("pid", ["", "[pid 7] "])
def test_exits_that_the_program_prints_cut_no_trace(forgery, pid, engine, read):
    start = "getpid() = 7\n" + "fork() = 8\n[pid 8] getpid() = 8\n" * bool(pid)
    text = start + f"{pid}dup2(3, 0) = 0\n{forgery.format(pid=pid)}" * 5
    assert [calls.count("dup2") for calls in read(text)] == [5, 0][: 1 + bool(pid)]


def test_a_forged_exit_that_was_believed_is_a_loss(read, losses):
    forged = 'getpid() = 7\nwrite(2, "x", 9\n) = 9\n+++ exited with 0 +++\nexecve("a") = 0\n) = 9\n'
    assert losses(read(forged)) == [(6,)]
    reader = StreamReader("live")
    reader.feed(b"getpid() = 7\n+++ exited with 0 +++\n")
    assert reader.flush().ended.tolist() + reader.flush().ended.tolist() == [0]
    reader.feed(b"dup2(3, 0) = 0\n")
    assert losses(reader) == [(3,)]


def test_runs_in_one_log_and_pids_that_are_given_out_again(read, spell):
    run = 'execve("a") = 0\nexit_group(0) = ?\n+++ exited with 0 +++\n'
    assert spell(read(run * 2)) == [": execve exit_group"] * 2
    child = "[pid 7] fork() = 8\n[pid 8] getpid() = 8\n[pid 8] +++ exited with 0 +++\n"
    assert spell(read(child * 2)) == ["7: fork fork", "8: getpid", "8: getpid"]
