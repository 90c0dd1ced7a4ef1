import shutil
import subprocess

import pytest

from tracecrf import read_traces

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
