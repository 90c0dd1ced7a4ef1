import json
import random
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from behaviour import LOGS, STEPS, WWW

from tracecrf.readers.pipeline.tasks import MAX_ANCESTORS
from tracecrf.readers.reading import read_traces
from tracecrf.readers.streaming import StreamReader
from tracecrf.readers.summary import describe_skipped, inspect
from tracecrf.traces import NO_OBJECT, Object, Process

FUZZER = runpy.run_path(str(Path(__file__).parents[2] / "scripts/fuzz_readers.py"))
FUZZER["SAMPLES"].update({name: log.encode() for name, log in LOGS.items()})
SERVER = "/usr/bin/server"


def objects_of(traces):
    return [traces.object_table[number] for number in traces.objects]


def names_of(traces):
    return [found.name for found in objects_of(traces) if found.name]


def chain(process):
    return [(process.pid, process.program), *chain(process.parent)] if process else []


def by_line(pieces):
    """Each call's object and program."""
    calls = (
        call
        for traces in pieces
        for trace in range(len(traces))
        for call in FUZZER["calls_of"](traces, trace)
    )
    return {line: (found, program) for _, _, line, _, found, program in calls}


def stream(parts, flush=False):
    reader = StreamReader("live")
    for part in parts:
        yield reader.feed(part.encode()).traces
        if flush:
            yield reader.flush().traces
    yield reader.close().traces


@pytest.mark.parametrize("name", LOGS)
def test_every_format_gives_the_same_objects_and_no_secret(name, engine, read):
    traces = read(LOGS[name], positions=False)
    assert objects_of(traces) == [Object(*step.found) if step.found else NO_OBJECT for step in STEPS]
    assert [bool(error) for error in traces.errors] == [step.result < 0 for step in STEPS]
    assert chain(traces.process_table[1])[:2] == [("101", SERVER), ("100", SERVER)]
    assert (traces.sources[0].has_objects, traces.skipped) == (True, ())
    users = {"audit, enriched": "www-data", "strace": "", "strace, split": ""}
    assert traces.process_table[1].user == users.get(name, "33")
    assert "SECRET" not in repr(traces)


@pytest.mark.parametrize("name", LOGS)
def test_without_arguments_only_the_calls_are_kept(name, read, spell):
    traces = read(LOGS[name], arguments=False)
    assert (traces.objects, traces.process_table, traces.object_table) == (None, None, (NO_OBJECT,))
    assert not traces.sources[0].has_objects
    assert spell(traces) == spell(read(LOGS[name]))
    reader = StreamReader("live", arguments=False)
    assert "/srv" not in repr([reader.feed(LOGS[name].encode()), reader.close()])


@pytest.mark.parametrize("name", LOGS)
def test_a_stream_that_is_flushed_after_each_line_gives_the_files_objects(name, read):
    lines = [f"{line}\n" for line in LOGS[name].split("\n")]
    assert by_line(stream(lines, flush=True)) == by_line([read(LOGS[name])])


@pytest.mark.parametrize("name", LOGS)
def test_damaged_arguments_give_no_traceback_and_the_same_in_a_stream(name, tmp_path):
    assert "read" in [FUZZER["try_case"](name, seed, tmp_path) for seed in range(6)]


def simulate(chance):
    """A log of processes that fork, run programs and move about, and each call's true object and program."""
    lines, truth = ['1 chdir("/") = 0'], {1: (NO_OBJECT, "")}
    live, pending = {1: {"program": "", "cwd": ["/"]}}, {}
    while len(lines) < 150:
        pid = chance.choice(sorted(live))
        task, name = live[pid], f"n{len(lines)}"
        if pid in pending:
            if chance.random() < 0.4:
                text, finish, _ = pending.pop(pid)
                lines.append(f"{pid} {text}")
                finish()
            continue
        path, fails = f"{task['cwd'][0].rstrip('/')}/{name}", chance.random() < 0.2
        taken = {*live, *(child for *_, child in pending.values())}
        child, found, change, result = None, NO_OBJECT, (dict, {}), "-1 ENOENT (No)" if fails else "0"
        match call := chance.choice(["clone", "clone", "execve", "chdir", "open", "getpid", "exit_group"]):
            case "clone" if free := sorted(set(range(1, 9)) - taken):
                child, shares = chance.choice(free), chance.random() < 0.3
                arguments, result = "flags=" + ("CLONE_FS|CLONE_THREAD" if shares else "SIGCHLD"), child
                live[child] = task | {"cwd": task["cwd"] if shares else task["cwd"].copy()}
            case "execve":
                arguments, found = f'"{name}", ["x"], NULL', Object("run", path)
                change = task.update, {"program": path}
            case "chdir":
                arguments, change = f'"{name}"', (lambda path, cwd=task["cwd"]: cwd.insert(0, path), path)
            case "open":
                arguments, found = f'"{name}", O_RDONLY', Object("read", path)
            case "exit_group" if len(live) > 1:
                truth[len(lines) + 1] = NO_OBJECT, live.pop(pid)["program"]
                lines += [f"{pid} exit_group(0) = ?", f"{pid} +++ exited with 0 +++"]
                continue
            case _:
                call, arguments = "getpid", ""
        truth[len(lines) + 1] = found, task["program"]

        def finish(change=change, fails=fails):
            if not fails:
                change[0](change[1])

        if chance.random() < 0.5:
            lines.append(f"{pid} {call}({arguments} <unfinished ...>")
            pending[pid] = f"<... {call} resumed>) = {result}", finish, child
        else:
            lines.append(f"{pid} {call}({arguments}) = {result}")
            finish()
    lines += [f"{pid} {text}" for pid, (text, *_) in pending.items()]
    return "".join(f"{line}\n" for line in lines), truth


@pytest.mark.parametrize("seed", range(25))
def test_forks_that_overlap_and_pids_that_return_are_followed_however_the_log_is_cut(seed, read):
    chance = random.Random(seed)
    log, truth = simulate(chance)
    assert by_line([read(log)]) == truth
    cuts = [0, *sorted(chance.sample(range(len(log)), chance.choice([3, 30, 150]))), len(log)]
    assert by_line(stream(map(log.__getitem__, map(slice, cuts, cuts[1:])))) == truth


def test_an_idle_stream_stops_waiting_for_a_fork(spell):
    reader = StreamReader("live")
    reader.feed(b"7 vfork( <unfinished ...>\n8 getpid() = 8\n")
    assert spell(reader.flush().traces) == []
    assert spell(reader.flush().traces) == ["8: getpid"]
    piece = reader.feed(b"7 <... vfork resumed>) = 8\n8 getuid() = 0\n").traces
    assert chain(piece.process_table[1]) == [("8", ""), ("7", "")]


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (r'open("/caf\303\251/\351\"\n\\", O_RDONLY) = 3', '/café/\udce9"\n\\'),
        (r'open("\x2f\x61", O_RDONLY) = 3', "/a"),
        ('open("a/../../b//c/.", O_RDONLY) = 3', "../b/c"),
        ('open("/../a", O_RDONLY) = 3', "/a"),
        ('openat(9, "a", O_RDONLY) = 3', "a"),
        (r'openat(9</x, y\76>, "a", O_RDONLY) = 3</z>', "/x, y>/a"),
        ('openat(AT_FDCWD</x>, "a", O_RDONLY) = 3</z>', "/x/a"),
        ('openat2(-100 /* AT_FDCWD */, "/a", {flags=O_RDONLY}, 24) = 3', "/a"),
        ('execveat(5, "", ["x"], NULL, AT_EMPTY_PATH) = 0', "/dev/fd/5"),
        ('mount("a,b", "/mnt", "cifs", 0, "password=x") = 0', "/mnt"),
        ('connect(3<TCP:[1.1.1.1:1->2.2.2.2:2]>, {sa_family=AF_UNIX, sun_path="/s"}, 5) = 0', "/s"),
        ('sendmsg(3, {msg_name={sa_family=AF_UNIX, sun_path="/s"}, msg_iov=[{iov_base="x"}]}, 0) = 1', "/s"),
        (r'sendto(3, "{sa_family=AF_UNIX, sun_path=\"/s\"}, ", 9, 0, NULL, 0) = 9', ""),
        ('sendmsg(3, {msg_name={sa_family=AF_NETLINK}, msg_iov=[{iov_base="path="}, "x"]}, 0) = 1', ""),
        ("connect(3, {sa_family=AF_UNSPEC}, 16) = 0", ""),
        (f'open("/{"a" * 9000}", O_RDONLY) = -1 ENAMETOOLONG (Long)', "/" + "a" * 4095),
    ],
    ids=range(16),
)
def test_straces_spellings(line, name, read):
    assert objects_of(read(f"7 {line}\n"))[0].name == name


def test_descriptors_are_copied_and_replaced(read):
    log = """7 open("/a", O_RDONLY) = 3
        7 fcntl(3, F_DUPFD_CLOEXEC, 3) = 4
        7 open("/c", O_RDONLY) = 3
        7 open("/b", O_RDONLY) = 3
        8 open("/d", O_RDONLY) = 3
        7 connect(5, {sa_family=AF_UNIX, sun_path="/s"}, 4) = 3
        7 fcntl(3, F_GETFD) = 4
        7 unlinkat(4, "x", 0) = 0
        7 fchdir(3) = 0
        7 chdir("/missing") = -1 ENOENT (No)
        7 unlink("y") = 0
        7 getcwd( <unfinished ...>
        7 <... getcwd resumed>"/real", 99) = 6
        7 unlink("z") = 0
    """
    assert names_of(read(log)) == ["/a", "/c", "/b", "/s", "/a/x", "/b/y", "/real/z", "/d"]


def test_ancestors_are_cut_and_threads_do_not_count(read):
    log = "".join(f"{pid} fork() = {pid + 1}\n" for pid in range(1, 20))
    log += "".join(f"{pid} clone3({{flags=CLONE_THREAD}}, 88) = {pid + 1}\n" for pid in range(20, 40))
    *_, thread, child = read(log + "40 fork() = 41\n41 getpid() = 41\n").process_table
    ancestors = [str(pid) for pid in range(20, 20 - MAX_ANCESTORS, -1)]
    assert [pid for pid, _ in chain(thread)] == ["40", *ancestors]
    assert [pid for pid, _ in chain(child)] == ["41", *ancestors]


def test_forks_in_a_pid_namespace_and_under_z(read):
    log = "7 fork() = 2 /* 8 in strace's PID NS */\n8 vfork( <unfinished ...>\n) = 9\n9 getpid() = 3\n"
    assert chain(read(log).process_table[2]) == [("9", ""), ("8", ""), ("7", "")]


def test_our_own_notes(read, spell, losses):
    traces = read(
        """# tracecrf recording
        7 1.0 +++ only calls with objects +++
        7 1.0 +++ attached exe="/bin/a\\tb" cwd="/srv" ppid=1 tgid=7 user="www" +++
        8 1.0 +++ attached tgid=7 +++
        9 1.0 +++ attached +++
        7 1.0 +++ lost 12 events +++
        8 1.0 chdir("x") = 0
        7 1.0 setuid(5) = 0
        7 1.0 fork() = 10
        10 1.0 creat("y", 0600) = 3
        """.replace("        ", "")
    )
    assert spell(traces) == ["8: chdir", "7: setuid fork", "10: creat"]
    leader = Process("7", "/bin/a\tb", "www", Process("1"))
    assert traces.process_table[0] == Process("8", "/bin/a\tb", "www", leader, is_thread=True)
    assert traces.process_table[1] == Process("7", "/bin/a\tb", "www", Process("1"), later_users=((1, "5"),))
    assert (traces.process_table[2].user, names_of(traces)) == ("5", ["/srv/x/y"])
    assert (traces.sources[0].only_objects, len(traces.skipped), losses(traces)) == (True, 1, [(6,)])
    assert describe_skipped(traces.skipped)[0].endswith("calls are missing (12 events)")


def test_a_childs_file_may_come_before_its_parents(tmp_path):
    (tmp_path / "run.9999").write_text('execve("/bin/a", [], NULL) = 0\nchdir("/srv") = 0\nfork() = 300\n')
    (tmp_path / "run.300").write_text('execve("b", [], NULL) = 0\nfork() = 200\n')
    (tmp_path / "run.200").write_text('unlink("c") = 0\n')
    traces = read_traces(tmp_path)
    assert names_of(traces) == ["/srv/c", "/srv/b", "/bin/a"]
    assert chain(traces.process_table[0]) == [("200", "/srv/b"), ("300", "/srv/b"), ("9999", "/bin/a")]


PROGRAM = """
import os, subprocess, sys, threading
os.chdir(sys.argv[1])
os.mkdir("d")
folder = os.open("d", os.O_RDONLY)
os.write(os.open(b"\\xe9 >x", os.O_CREAT | os.O_WRONLY, dir_fd=folder), b"SECRET")
subprocess.run(["/bin/sh", "-c", "cd d; : > ../made", "SECRET"], env={"A": "SECRET"})
threading.Thread(target=os.execv, args=("/bin/sh", ["sh", "-c", ": > last"])).start()
threading.Event().wait()
"""


@pytest.mark.parametrize("options", ["-f -o", "-f -yy -xx -v -o", "-ff -X raw -s 0 -o", "-f"])
def test_real_strace(options, tmp_path):
    if not shutil.which("strace") or subprocess.run(["strace", "-o", "/dev/null", "true"]).returncode:
        pytest.skip("strace is missing, or may not trace here")
    (logs := tmp_path / "logs").mkdir()
    command = ["strace", *options.split(), *[logs / "run"] * options.endswith("-o")]
    run = subprocess.run(
        [*command, sys.executable, "-ISc", PROGRAM, tmp_path], capture_output=True, timeout=60
    )
    if not options.endswith("-o"):
        (logs / "run").write_bytes(run.stderr)
    traces = read_traces(logs)
    calls = [call for trace in range(len(traces)) for call in FUZZER["calls_of"](traces, trace)]
    assert {(found.name, program) for *_, found, program in calls if found.action == "write"} == {
        (f"{tmp_path}/d", sys.executable),
        (f"{tmp_path}/d/\udce9 >x", sys.executable),
        (f"{tmp_path}/made", "/bin/sh"),
        (f"{tmp_path}/last", "/bin/sh"),
    }
    assert "SECRET" not in repr(traces)


def test_audits_hexadecimal_and_octal_escapes(read):
    raw = LOGS["audit"].replace('name="up"', "name=E90A22")
    interpreted = LOGS["ausearch -i"].replace("name=up", r"name=a\012b")
    assert f'{WWW}/\udce9\n"/x.php' in names_of(read(raw))
    assert f"{WWW}/a\nb/x.php" in names_of(read(interpreted))


def test_audit_without_paths_still_has_programs(read):
    traces = read("".join(line + "\n" for line in LOGS["audit"].split("\n") if "=SYSCALL" in line))
    assert not traces.sources[0].has_objects
    assert (names_of(traces), traces.process_table[1].program) == ([SERVER, f"{WWW}/tool"], SERVER)


def test_the_path_that_was_run_is_preferred_to_audits_exe(read):
    lines = LOGS["audit"].replace(f'exe="{SERVER}"', 'exe="/opt/real"').split("\n")
    first = next(line for line in lines if "syscall=1 " in line).replace("ppid=1 pid=100", "ppid=100 pid=102")
    other = first.replace("pid=102", "pid=103").replace("/opt/real", "/opt/other")
    processes = read("\n".join([*lines, first, other, ""])).process_table
    assert {process.pid: process.program for process in processes} == {
        "100": "",
        "101": SERVER,
        "102": SERVER,
        "103": "/opt/other",
    }


def test_sysdig_without_entries_names_the_program_but_not_the_command_line(read):
    head = (
        "{} 10:00:00.1 0 {} (6.6) execve res=0 exe=SECRET args=x filename=SECRET tid=6(a) pid=6(a) ptid=1(b)"
    )
    log = f"{head.format(1, 'sh')} tty=0\n{head.format(2, 'id')} tty=0 trusted_exepath=/bin/id pgid=6\n"
    assert names_of(read(log)) == ["sh", "/bin/id"]


def test_a_program_changes_only_with_a_call_of_the_trace(read):
    lines = [line for line in LOGS["LID-DS"].splitlines(keepends=True) if "filename=./tool" not in line]
    lines.insert(-3, "1700000000000000044 33 101 server 101 getpid > \n")
    assert by_line(stream(lines)) == by_line([read("".join(lines))])


@pytest.mark.parametrize(
    "log", ["7 open() = 3\n7 close() = 0\n", "7 openat(0xffffff9c, 0x7f, 0) = 0x3\n", "7 2\n7 3\n"]
)
def test_captures_without_arguments_have_no_objects(log, read):
    traces = read(log)
    assert (traces.objects, traces.sources[0].has_objects) == (None, False)


def test_each_piece_has_only_its_own_objects():
    reader = StreamReader("live")
    reader.feed(b'7 unlink("/a") = 0\n8 unlink("/b" <unfinished ...>\n')
    piece = reader.feed(b'7 unlink("/c") = 0\n8 <... unlink resumed>) = 0\n').traces
    assert sorted(found.name for found in piece.object_table) == ["", "/b", "/c"]


def test_inspect_counts_objects_and_programs(tmp_path, capsys):
    (path := tmp_path / "log").write_text(LOGS["strace"].replace("./tool", r"\33[2J\351"))
    inspect([str(path)], architecture=None, as_json=True)
    facts = json.loads(capsys.readouterr().out)
    assert (facts["objects"]["calls"], facts["objects"]["actions"]["connect"]) == (18, 5)
    assert facts["programs"] == {SERVER: 2, f"{WWW}/\x1b[2J\udce9": 1}
    inspect([str(path)], architecture=None, as_json=False)
    assert rf"{WWW}/\x1b[2J\udce9 (1 trace)" in capsys.readouterr().out


def test_a_note_names_the_workload_and_children_inherit_it(read, spell):
    traces = read(
        '7 1.0 +++ attached exe="/bin/a" ppid=1 tgid=7 workload="shop.service" +++\n'
        "7 1.0 fork() = 8\n8 1.0 getpid() = 8\n"
        '8 1.0 +++ attached exe="/bin/a" ppid=7 tgid=8 workload="nginx" +++\n8 1.0 getuid() = 0\n'
    )
    assert spell(traces) == ["7: fork", "8: getpid", "8: getuid"]
    assert [process.workload for process in traces.process_table] == ["shop.service", "shop.service", "nginx"]


@pytest.mark.parametrize(
    ("before", "is_launch"),
    [
        ("", True),
        ('7 +++ attached exe="" cwd="/" user="www" +++\n', True),
        ('7 +++ attached exe="/bin/a" ppid=1 +++\n', False),
        ("7 accept(3) = 4\n", False),
        ('6 execve("/bin/a") = 0\n', False),
    ],
)
def test_only_the_tracers_own_child_is_a_launch(before, is_launch, read):
    assert read(f'{before}7 execve("/bin/sh") = 0\n').process_table[-1].is_launch == is_launch
