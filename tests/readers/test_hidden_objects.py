"""Objects that a log shows in a roundabout way, and those that it hides."""

import json
import tracemalloc

import pytest
from behaviour import LOGS, STEPS

from tracecrf import read_traces
from tracecrf.readers.streaming import StreamReader
from tracecrf.traces import Object

OPEN = 'openat(AT_FDCWD, "/etc/passwd", O_RDONLY) = 5'
PASSWD = ("change", "/etc/passwd")
BY_NUMBER = ("change", "/dev/fd/5", "", "/etc/passwd")


def message(host):
    address = f'{{sa_family=AF_INET, sin_port=htons(53), sin_addr=inet_addr("{host}")}}' if host else "NULL"
    return f'{{msg_hdr={{msg_name={address}, msg_iov=[{{iov_base="msg_name=0x1}}, ..."...}}]}}, msg_len=9}}'


def sendmmsg(*hosts):
    return f"sendmmsg(3, [{', '.join(map(message, hosts))}], 2, 0) = 2"


def objects_of(traces):
    return [traces.object_table[number] for number in traces.objects]


def last_object(traces):
    return traces.object_table[0 if traces.objects is None else traces.objects[traces.lines.argmax()]]


STRACE = [
    ([sendmmsg("10.0.0.1", "10.0.0.1")], ("connect", "10.0.0.1:53")),
    ([sendmmsg("", "10.0.0.1", "10.0.0.2")], ("connect", "10.0.0.1:53", "10.0.0.2:53")),
    ([sendmmsg("10.0.0.1", "10.0.0.2", "10.0.0.3")], ("connect", "")),
    ([sendmmsg("", "")], ("", "")),
    (["sendmmsg(3, [...], 2, 0) = 2"], ("connect", "")),
    (
        ["sendmmsg(3,  <unfinished ...>", f"<... sendmmsg resumed>[{message('10.0.0.1')}], 1, 0) = 1"],
        ("connect", "10.0.0.1:53"),
    ),
    (
        [r'sendto(3, "", 1, 0, {sa_family=AF_UNSPEC, sa_data="\0005\n\0\0\1"}, 16) = 1'],
        ("connect", "10.0.0.1:53"),
    ),
    ([r'connect(3, {sa_family=AF_UNSPEC, sa_data="\0005\n\0\0\1"}, 16) = 0'], ("", "")),
    (
        ['connect(3, {sa_family=AF_INET, sin_port=htons(0), sin_addr=inet_addr("10.0.0.1")}, 16) = 0'],
        ("", ""),
    ),
    (["connect(3, 0x7ffd1000, 16) = 0"], ("connect", "")),
    (["sendto(3, 0x7ffd1000, 9, 0, 0x7ffd2000, 16) = 9"], ("connect", "")),
    (["sendto(3, 0x7ffd1000, 9, 0, NULL, 0) = 9"], ("", "")),
    (["sendmsg(3, 0x7ffd1000, 0) = 9"], ("connect", "")),
    (["sendmsg() = 9"], ("", "")),
    (['link("/etc/shadow", "x") = 0'], ("write", "/srv/x", "/etc/shadow")),
    (['symlinkat("../key", AT_FDCWD, "/tmp/a/x") = 0'], ("write", "/tmp/a/x", "/tmp/key")),
    ([OPEN, 'linkat(5, "", AT_FDCWD, "x", AT_EMPTY_PATH) = 0'], ("write", "/srv/x", "/etc/passwd")),
    (['openat(AT_FDCWD, "/x", O_RDONLY) = 5</etc/shadow> <0.000012>'], ("read", "/x", "", "/etc/shadow")),
    (
        ['openat(AT_FDCWD, "/x", O_RDONLY <unfinished ...>', "<... openat resumed>) = 5</etc/shadow>"],
        ("read", "/x", "", "/etc/shadow"),
    ),
    (['openat(AT_FDCWD, "/dev/null", O_RDWR) = 5</dev/null<char 1:3>>'], ("write", "/dev/null")),
    (['openat(AT_FDCWD, "/tmp", O_RDWR|O_TMPFILE) = 5</tmp/#21>(deleted)'], ("write", "/tmp")),
    (['openat(9, "a", O_RDONLY) = 5</etc/a>'], ("read", "/etc/a")),
    (['openat(AT_FDCWD, "/a", O_RDONLY|O_CREAT, 0600) = 5'], ("write", "/a")),
    ([OPEN, "fchmod(5, 0666) = 0"], PASSWD),
    ([OPEN, "utimensat(5, NULL, NULL, 0) = 0"], BY_NUMBER),
    (["utimensat(5</etc/passwd>, NULL, NULL, 0) = 0"], BY_NUMBER),
    (["utimensat(5, NULL, NULL, 0) = 0"], ("", "")),
    ([OPEN, 'fchownat(5, "", 0, 0, AT_EMPTY_PATH) = 0'], BY_NUMBER),
    (["fchown(9</etc/passwd>, 0, 0) = 0"], PASSWD),
    ([OPEN, "close(5) = 0", "fchmod(5, 0666) = 0"], ("change", "")),
    ([OPEN.replace("5", "0"), 'mkdir("/d", 0777) = 0', "fchmod(0, 0666) = 0"], PASSWD),
    (["fchown() = 0"], ("", "")),
    ([OPEN, 'open("/proc/self/fd/5", O_WRONLY) = 6'], ("write", "/proc/self/fd/5", "", "/etc/passwd")),
    ([OPEN, 'open("/proc/8/fd/5", O_WRONLY) = 6'], ("write", "/proc/8/fd/5")),
    (['unlink("/proc/self/cwd/x") = 0'], ("remove", "/proc/self/cwd/x", "", "/srv/x")),
    ([OPEN, 'execveat(5, "", [], NULL, AT_EMPTY_PATH) = 0'], ("run", "/dev/fd/5", "", "/etc/passwd")),
    (['open("/a", O_RDONLY) = 500000', 'unlinkat(500000, "x", 0) = 0'], ("remove", "/a/x")),
    (['unlinkat(4, "x", 0) = 0'], ("remove", "/var/x")),
    (["openat(AT_FDCWD, 0x7ffd1000, O_WRONLY) = 5"], ("write", "")),
    ([OPEN, "fchmodat(5, 0x7ffd1000, 0666) = 0"], ("change", "")),
    (["chdir(0x7ffd1000) = 0", 'unlink("x") = 0'], ("remove", "x")),
    (['openat2(AT_FDCWD, "/a", 0x7ffd1000, 24) = 5'], ("open", "/a")),
    (['open_by_handle_at(3, {handle_bytes=8, f_handle="\\x01"}, O_RDONLY) = 5'], ("read", "")),
    (["open_by_handle_at(3, {handle_bytes=8, f_handle=0x01}, O_RDWR) = 5</a>"], ("write", "/a")),
    (["io_uring_enter(3, 1, 0, 0, NULL, 8) = 1"], ("submit", "")),
    (["+++ io_uring followed +++", "io_uring_enter() = 1"], ("", "")),
]


@pytest.mark.parametrize(("lines", "expected"), STRACE, ids=range(len(STRACE)))
def test_strace(lines, expected, engine, read):
    start = ['+++ attached exe="/bin/a" cwd="/srv" ppid=1 fd4="/var" +++', 'unlink("/first") = 0']
    assert last_object(read("".join(f"7 {line}\n" for line in start + lines))) == Object(*expected)


def test_in_files_of_their_own_threads_lose_their_folder_if_one_of_them_moves(tmp_path):
    (tmp_path / "run.70").write_text(
        'chdir("/a") = 0\nclone(flags=CLONE_FS|CLONE_THREAD) = 80\nunlink("x") = 0\n'
    )
    for call, name in ("getpid()", "/a/x"), ('chdir("/etc")', "x"):
        (tmp_path / "run.80").write_text(f"{call} = 0\n")
        assert objects_of(read_traces(tmp_path))[2] == Object("remove", name)


def test_a_thread_has_its_own_folder_after_unshare(read):
    log = """7 chdir("/a") = 0
        7 clone(flags=CLONE_FS|CLONE_THREAD) = 8
        8 unshare(CLONE_FS) = 0
        8 chdir("/b") = 0
        8 unlink("x") = 0
        7 unlink("x") = 0
    """
    assert [found.name for found in objects_of(read(log)) if found.name] == ["/a/x", "/b/x"]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (["< open fd=5(<d>/d) name=/d flags=13377(O_DIRECTORY|O_RDONLY|O_TMPFILE) mode=0"], ("read", "/d")),
        (
            ["sendto res=1 data= fd=3(<4t>) fd=3(<4u>a) size=1 tuple=1.1.1.1:5->10.0.0.1:53"],
            ("connect", "10.0.0.1:53"),
        ),
        (["sendto res=1 data= fd=3(<4u>) fd=3(<4t>a) size=1 tuple=1.1.1.1:5->10.0.0.1:53"], ("", "")),
        (
            ["sendmmsg res=1 fd=3(<4u>a) size=1 data=x tuple=1.1.1.1:5->10.0.0.1:53"],
            ("connect", "10.0.0.1:53"),
        ),
        (["> fchmod", "< fchmod res=0 fd=5(<f>/etc/passwd) mode=0666"], PASSWD),
        (["> link", "< link res=0 oldpath=/a newpath=/b"], ("write", "/b", "/a")),
        (["> unlink path=/a", "> truncate", "< truncate"], ("write", "")),
        (
            ["open fd=5(<f>/a) name=/a flags=1(O_RDONLY)", "chmod res=0 filename=/proc/self/fd/5 mode=0"],
            ("change", "/proc/self/fd/5", "", "/a"),
        ),
        (
            [
                "open fd=5(<f>/a) name=/a flags=1(O_RDONLY)",
                "close res=0 fd=5(<f>/a)",
                "chmod res=0 filename=/dev/fd/5",
            ],
            ("change", "/dev/fd/5"),
        ),
    ],
)
def test_sysdig(events, expected, engine, read):
    log = "".join(
        f"{n} 10:00:00.{n:09} 0 shop (1a2b) app (7:1) {event} \n" for n, event in enumerate(events, 1)
    )
    traces = read(log)
    assert (last_object(traces), traces.process_table[0].workload) == (Object(*expected), "shop")


def audit(serial, call, fields, *records, exe='"/bin/a"'):
    stamp = f"msg=audit(1700000000.{serial:03}:{serial}):"
    syscall = (
        f"SYSCALL {stamp} arch=x86_64 syscall={call} success=yes {fields} ppid=1 pid=7 uid=0 comm=a exe={exe}"
    )
    return "".join(
        f"type={line}\n" for line in [syscall, *(text.replace(":", f" {stamp}") for text in records)]
    )


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (audit(2, "fchmod", "exit=0 a0=5 items=1", "PATH: item=0 name=(null) inode=1"), PASSWD),
        (audit(2, "close", "exit=0 a0=5") + audit(3, "fchmod", "exit=0 a0=5"), ("change", "")),
        (
            audit(2, "open_by_handle_at", "exit=6 a2=0 items=1", "PATH: item=0 name=(null) inode=1"),
            ("read", ""),
        ),
        (audit(2, "sendmmsg", "exit=1", "SOCKADDR: saddr=020000350A000001"), ("connect", "10.0.0.1:53")),
        (audit(2, "sendmmsg", "exit=2", "SOCKADDR: saddr=020000350A000001"), ("connect", "")),
        (audit(2, "sendto", "exit=1", "SOCKADDR: saddr=000000350A000001"), ("connect", "10.0.0.1:53")),
        (audit(2, "connect", "exit=0", "SOCKADDR: saddr=020000000A000001"), ("", "")),
        (audit(2, "io_uring_enter", "exit=1"), ("submit", "")),
    ],
    ids=range(8),
)
def test_audit(log, expected, read):
    first = audit(1, "open", "exit=5 a1=0 items=1", 'PATH: item=0 name="/etc/passwd" nametype=NORMAL')
    assert last_object(read(first + log)) == Object(*expected)


@pytest.mark.parametrize("name", ["audit", "ausearch -i", "laurel"])
def test_searches_that_overlap_count_each_event_once(name, engine, read, spell, losses):
    once, twice = read(LOGS[name]), read(LOGS[name] * 2)
    assert (spell(twice), objects_of(twice), losses(twice)) == (spell(once), objects_of(once), [])
    assert [skip.count for skip in twice.skipped] == [len(STEPS)]


@pytest.mark.parametrize("suffix", [";65f1a2bc (deleted)", " (deleted)", ".dpkg-new (deleted)"])
def test_a_program_keeps_its_name_when_its_file_is_replaced(suffix, read):
    path = f"/usr/sbin/shopd{suffix}"
    for log in (
        audit(1, "read", "exit=0", exe=path.encode().hex().upper()),
        f'7 +++ attached exe="{path}" +++\n7 read() = 0\n',
    ):
        assert read(log).process_table[0].program == "/usr/sbin/shopd"


@pytest.mark.parametrize(("line_prefix", "key_prefix"), [("@cee: ", ""), ("", "enriched_")])
def test_laurel_with_prefixes_and_translated_addresses(line_prefix, key_prefix, read):
    keys = [f"{key_prefix}{key}" if key_prefix else key.upper() for key in ("arch", "syscall", "uid")]
    call = dict(zip(keys, ["x86_64", "connect", "www"], strict=True)) | {
        "exit": 0,
        "pid": 7,
        "exe": "/bin/c%2b%2b",
    }
    address = {"SADDR": {"saddr_fam": "inet", "addr": "10.0.0.1", "port": 53}}
    traces = read(
        line_prefix + json.dumps({"ID": "1700000000.100:10", "SYSCALL": call, "SOCKADDR": [address]})
    )
    process = traces.process_table[0]
    assert (objects_of(traces), process.program, process.user) == (
        [Object("connect", "10.0.0.1:53")],
        "/bin/c++",
        "www",
    )


def tracee(*events):
    common = {
        "hostThreadId": 7,
        "hostProcessId": 7,
        "processName": "app",
        "container": {"image": "r:5000/shop:1.2"},
    }
    records = [
        {"timestamp": 17 * 10**17 + at, "eventName": name, "returnValue": result, "syscall": call, **common}
        | {"args": [{"name": key, "value": value} for key, value in arguments.items()]}
        for at, (name, call, result, arguments) in enumerate(events)
    ]
    return "".join(f"{json.dumps(record)}\n" for record in records)


TOOL = {"pathname": "/bin/tool"}
RAN = "sched_process_exec", "execve", 0, {"cmdpath": "./tool", **TOOL}
OPENED = "security_file_open", "open", 0, {"pathname": "/etc/shadow", "flags": 0, "syscall_pathname": "/x"}
PEER = {"remote_addr": {"sa_family": "AF_INET", "sin_addr": "10.0.0.1", "sin_port": "53"}}


@pytest.mark.parametrize(
    ("events", "calls", "expected"),
    [
        ([RAN], "execve", ("run", "/bin/tool")),
        (
            [("execve", "execve", 0, TOOL), ("security_file_open", "execve", 0, TOOL), RAN],
            "execve",
            ("run", "/bin/tool"),
        ),
        (
            [("execve", "execve", 0, TOOL), ("execve", "execve", -2, TOOL)],
            "execve!ENOENT",
            ("run", "/bin/tool"),
        ),
        ([OPENED], "open", ("read", "/x", "", "/etc/shadow")),
        (
            [OPENED, ("open", "open", 3, {"pathname": "/x", "flags": 0})],
            "open",
            ("read", "/x", "", "/etc/shadow"),
        ),
        ([("security_socket_connect", "connect", 0, PEER)], "connect", ("connect", "10.0.0.1:53")),
        ([("openat2", "openat2", 3, {"dirfd": -100, "how": 4096, **TOOL})], "openat2", ("open", "/bin/tool")),
        ([("pivot_root", "pivot_root", 0, {"new_root": "/new"})], "pivot_root", ("change", "/new")),
        (
            [("move_mount", "move_mount", 0, {"to_dfd": -100, "to_path": "/mnt"})],
            "move_mount",
            ("change", "/mnt"),
        ),
    ],
)
def test_tracee(events, calls, expected, read, spell):
    traces = read(tracee(*events))
    assert (spell(traces), objects_of(traces)) == ([f"7: {calls}"], [Object(*expected)])
    assert traces.process_table[0].workload == "r:5000/shop"


def test_tracees_failed_execve_changes_no_program_and_an_idle_stream_waits_for_no_result(spell):
    reader = StreamReader("live")
    reader.feed(tracee(("execve", "execve", 0, TOOL), ("execve", "execve", -2, TOOL), OPENED).encode())
    assert spell(reader.flush().traces) == ["7: execve!ENOENT"]
    traces = reader.flush().traces
    assert (spell(traces), traces.process_table[0].program) == (["7: open"], "app")


def test_a_process_that_was_forgotten_keeps_its_program_and_folder():
    reader = StreamReader("live")
    reader.forget(reader.feed(b'7 execve("/bin/a") = 0\n7 chdir("/srv") = 0\n').ids)
    traces = reader.feed(b'7 unlink("x") = 0\n').traces
    assert (traces.process_table[0].program, objects_of(traces)) == ("/bin/a", [Object("remove", "/srv/x")])


def test_a_trace_tells_where_its_user_changes(read):
    calls = "7 getpid() = 7\n" * 20_000
    log = f'7 +++ attached exe="/bin/a" user="0" +++\n{calls}7 setuid(5) = 0\n'
    log += f"{calls}7 setuid(6) = 0\n7 read() = 0\n"
    process = read(log).process_table[0]
    assert (process.user, process.later_users) == ("0", ((20_001, "5"), (40_002, "6")))


def test_children_share_their_parents_descriptors(read):
    opens = [f'1 openat(AT_FDCWD, "/f/{n}", O_RDONLY) = {n}\n' for n in range(2000)]
    forks = [f"{opens[n]}1 fork() = {n + 2}\n{n + 2} fchmod({n}, 0) = 0\n" for n in range(1000)]
    read(log := "".join(opens + forks))
    tracemalloc.start()
    try:
        traces = read(log)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [found.name for found in objects_of(traces)[-1000:]] == [f"/f/{n}" for n in range(1000)]
    assert peak < 50e6  # A copy for each child would add 70 MB.
