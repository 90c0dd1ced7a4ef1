"""One program's behaviour, as each tracer would log it. SECRET stands wherever data may."""

import json
import socket
from typing import NamedTuple
from urllib.parse import quote_from_bytes

from tracecrf.readers.calls import numbered_calls

NUMBERS = {name: number for number, name in numbered_calls("x86_64").items()}
ERRORS = {-2: "ENOENT", -111: "ECONNREFUSED"}
HERE = "ffffff9c"
WWW = "/srv/www"
PROCESS = "exe=SECRET args=SECRET. tid={0}(x) pid={0}(x) ptid={1}(x) cwd= fdlimit=9 comm=x env=A=SECRET. "


class Step(NamedTuple):
    call: str
    found: tuple
    strace: str
    sysdig: str
    """The arguments of the entry, `|`, and those of the exit after its result."""
    tracee: dict
    registers: str = "0 0 0 0"
    paths: tuple = ()
    """audit's names, each after its type."""
    address: tuple = ()
    """Packed, and as `ausearch -i` has it."""
    result: int = 0
    pid: int = 100


def _inet(call, host, port, found, strace, result=0):
    is_six, packed = ":" in host, port.to_bytes(2)
    if is_six:
        packed = b"\n\0" + packed + bytes(4) + socket.inet_pton(socket.AF_INET6, host) + bytes(4)
        address = f'{{sa_family=AF_INET6, sin6_port=htons({port}), sin6_flowinfo=htonl(0), inet_pton(AF_INET6, "{host}", &sin6_addr), sin6_scope_id=0}}'  # noqa: E501
    else:
        packed = b"\2\0" + packed + socket.inet_aton(host) + bytes(8)
        address = f'{{sa_family=AF_INET, sin_port=htons({port}), sin_addr=inet_addr("{host}")}}'
    sysdig = {
        "bind": f"fd=6(<4>)|addr={host}:{port}",
        "connect": f"fd=6(<4>)|tuple=10.9.9.9:41000->{host}:{port}",
        "sendto": f"fd=6(<4u>) size=6 tuple=0.0.0.0:0->{host}:{port}|data=SECRET tuple=1.1.1.1:1",
    }[call]
    six = "6" * is_six
    tracee = {"buf": "SECRET", "addr": {f"sin{six}_addr": host, f"sin{six}_port": str(port)}}
    interpreted = f"saddr_fam=inet{six} laddr={host} lport={port}"
    return Step(call, found, strace % address, sysdig, tracee, address=(packed, interpreted), result=result)


def _run(name, path, pid, parent):
    return Step(
        "execve",
        ("run", path),
        f'"{name}", ["SECRET", "SECRET"], ["A=SECRET"]',
        f"filename={name}|{PROCESS.format(pid, parent)}tty=0 flags=0",
        {"pathname": name, "argv": ["SECRET"], "envp": ["A=SECRET"]},
        paths=(f"NORMAL {name}", "NORMAL /lib64/ld.so"),
        pid=pid,
    )


def _open(name, found, result, flags="O_RDONLY", folder=None, pid=100):
    bits = 0o101 if "O_CREAT" in flags else 0
    dirfd = f"{folder}(<d>{WWW}/up)" if folder else "-100(AT_FDCWD)"
    return Step(
        "openat",
        found,
        f'{folder or "AT_FDCWD"}, "{name}", {flags}',
        f"|dirfd={dirfd} name={name} flags=1({flags}) mode=0 dev=FD00",
        {"dirfd": folder or -100, "pathname": name, "flags": bits},
        f"{folder or HERE} 7ffd {bits:x} 0",
        (f"PARENT {WWW}", f"CREATE {name}") if bits else (f"NORMAL {name}",),
        result=result,
        pid=pid,
    )


STEPS = [
    _run("/usr/bin/server", "/usr/bin/server", 100, 1),
    Step("chdir", (), f'"{WWW}"', f"|path={WWW}", {"path": WWW}, paths=(f"NORMAL {WWW}",)),
    _open("../etc/./a b", ("read", "/srv/etc/a b"), 3),
    _open("1234", ("read", f"{WWW}/1234"), -2),
    _open("up", ("read", f"{WWW}/up"), 4),
    _open("x.php", ("write", f"{WWW}/up/x.php"), 5, "O_WRONLY|O_CREAT", folder=4),
    Step("write", (), '5, "SECRET", 6', "fd=5 size=6|data=SECRET", {"buf": "SECRET"}, result=6),
    Step(
        "renameat",
        ("rename", f"{WWW}/y.php", f"{WWW}/up/x.php"),
        '4, "x.php", AT_FDCWD, "y.php"',
        f"|olddirfd=4(<d>{WWW}/up) oldpath=x.php newdirfd=-100(AT_FDCWD) newpath=y.php({WWW}/y.php)",
        {"olddirfd": 4, "oldpath": "x.php", "newdirfd": -100, "newpath": "y.php"},
        f"4 7ffd {HERE} 7ffd",
        (f"PARENT {WWW}", f"PARENT {WWW}", "DELETE x.php", "CREATE y.php"),
    ),
    Step(
        "chmod",
        ("change", f"{WWW}/y.php"),
        '"y.php", 0755',
        "|filename=y.php mode=0755(S_IXUSR)",
        {"pathname": "y.php"},
        paths=("NORMAL y.php",),
    ),
    Step(
        "unlinkat",
        ("remove", f"{WWW}/up/gone"),
        '4, "gone", 0',
        f"|dirfd=4(<d>{WWW}/up) name=gone({WWW}/gone) flags=0",
        {"dirfd": 4, "pathname": "gone"},
        "4 7ffd 0 0",
        (f"PARENT {WWW}", "UNKNOWN gone"),
        result=-2,
    ),
    Step(
        "mkdir",
        ("write", "/tmp/d"),
        '"//tmp//d/", 0777',
        "mode=0|path=//tmp//d/",
        {"pathname": "//tmp//d/"},
        paths=("PARENT //tmp//", "CREATE //tmp//d/"),
    ),
    Step(
        "symlink",
        ("write", f"{WWW}/link", "/etc/passwd"),
        '"/etc/passwd", "link"',
        "|target=/etc/passwd linkpath=link",
        {"target": "/etc/passwd", "linkpath": "link"},
        paths=(f"PARENT {WWW}", "UNKNOWN /etc/passwd", "CREATE link"),
    ),
    Step("stat", (), '"/etc", {...}', "|path=/etc", {"pathname": "/etc"}, paths=("NORMAL /etc",)),
    _inet("bind", "0.0.0.0", 80, ("bind", "0.0.0.0:80"), "6, %s, 16"),
    _inet("connect", "::1", 53, ("connect", "[::1]:53"), "6, %s, 28"),
    _inet("connect", "::ffff:10.0.0.1", 443, ("connect", "10.0.0.1:443"), "6, %s, 28", result=-111),
    _inet("sendto", "10.0.0.2", 53, ("connect", "10.0.0.2:53"), '6, "SECRET, \\"", 6, 0, %s, 16', result=6),
    Step(
        "connect",
        ("connect", "/srv/db.sock"),
        '7, {sa_family=AF_UNIX, sun_path="../db.sock"}, 110',
        "fd=7(<u>)|tuple=ffff8b7f87f08800->ffff8b7f87f0a000 ../db.sock",
        {"addr": {"sa_family": "AF_UNIX", "sun_path": "../db.sock"}},
        paths=("NORMAL ../db.sock",),
        address=(b"\1\0../db.sock\0SECRET", "saddr_fam=local path=../db.sock"),
    ),
    Step(
        "connect",
        ("connect", "@bus"),
        '7, {sa_family=AF_UNIX, sun_path=@"bus"}, 6',
        "fd=7(<u>) addr=@bus|tuple=NULL",
        {"addr": {"sa_family": "AF_UNIX", "sun_path": "@bus"}},
        address=(b"\1\0\0bus", "saddr_fam=local path=bus"),
    ),
    Step(
        "bind",
        (),
        "8, {sa_family=AF_NETLINK, nl_pid=0, nl_groups=00000000}, 12",
        "fd=8(<n>)|addr=NULL",
        {"addr": {"sa_family": "AF_NETLINK"}},
        address=(b"\x10" + bytes(11), "saddr_fam=netlink nlnk-fam=16 nlnk-pid=0"),
    ),
    Step("clone", (), "flags=SIGCHLD", f"|{PROCESS.format(100, 1)}flags=0 uid=33", {}, result=101),
    _run("./tool", f"{WWW}/tool", 101, 100),
    _open("z", ("read", f"{WWW}/up/z"), 3, folder=4, pid=101),
]


def _situations():
    """Each step, with its serial number, and the process's parent, working directory and program after it."""
    cwd, programs = "/", {}
    for serial, step in enumerate(STEPS, 1):
        if step.call == "execve":
            programs[step.pid] = step.found[1]
        yield serial, step, 1 if step.pid == 100 else 100, cwd, programs[step.pid]
        cwd = WWW if step.call == "chdir" else cwd


def strace(split=False):
    for serial, step, *_ in _situations():
        start, result = f"{step.pid} 1700000000.{serial:03}", step.result
        middle = f" <unfinished ...>\n{start} <... {step.call} resumed>" * split
        result = f"-1 {ERRORS[result]} (Why)" if result < 0 else result
        yield f"{start} {step.call}({step.strace}{middle}) = {result}"


def _audit_events(interpreted):
    def spell(text):
        return text if interpreted else text.encode().hex().upper() if " " in text else f'"{text}"'

    for serial, step, parent, cwd, program in _situations():
        registers = step.registers.split()
        if interpreted:
            names = {HERE: "AT_FDCWD", "41": "O_WRONLY|O_CREAT"}
            registers = [names.get(register, f"0x{register}") for register in registers]
        call = (
            f"arch=x86_64 syscall={step.call}"
            if interpreted
            else f"arch=c000003e syscall={NUMBERS[step.call]}"
        )
        records = [
            f"SYSCALL {call} success={'no' if step.result < 0 else 'yes'} exit={step.result} "
            + " ".join(f"a{place}={register}" for place, register in enumerate(registers))
            + f" items={len(step.paths)} ppid={parent} pid={step.pid} auid=0 uid=33 comm=x "
            + f"exe={spell(program)} key=(null)"
        ]
        records += [f"EXECVE argc=1 a0={spell('SECRET')}"] * (step.call == "execve")
        if step.address:
            packed, words = step.address
            records.append(
                f"SOCKADDR saddr={{ {words} }}" if interpreted else f"SOCKADDR saddr={packed.hex()}"
            )
        records += [f"CWD cwd={spell(cwd)}"] * bool(step.paths)
        for item, path in enumerate(step.paths):
            kind, _, name = path.partition(" ")
            records.append(f"PATH item={item} name={spell(name)} inode=7 nametype={kind}")
        yield serial, [*records, f"PROCTITLE proctitle={spell('SECRET')}"]


def audit(enriched=False):
    for serial, records in _audit_events(interpreted=False):
        for kind, _, fields in (record.partition(" ") for record in records):
            more = '\x1dARCH=x86_64 AUID="root" UID="www-data"' * enriched
            yield f"type={kind} msg=audit(1700000000.{serial:03}:{serial}): {fields}{more}"


def ausearch():
    for serial, records in _audit_events(interpreted=True):
        yield "----"
        for kind, _, fields in (record.partition(" ") for record in reversed(records)):
            yield f"type={kind} msg=audit(11/14/23 22:13:20.{serial:03}:{serial}) : {fields} "


def journald():
    for _, records in _audit_events(interpreted=False):
        yield from (f"Nov 14 22:13:20 web audit: {record}" for record in records)


def laurel():
    for serial, step, parent, cwd, program in _situations():
        call = {"arch": "0xc000003e", "syscall": NUMBERS[step.call], "exit": step.result, "uid": 33}
        call |= {"success": "no" if step.result < 0 else "yes", "ppid": parent, "pid": step.pid}
        call |= {"exe": program, "ARGV": [f"0x{register}" for register in step.registers.split()]}
        event = {"ID": f"1700000000.{serial:03}:{serial}", "SYSCALL": call, "CWD": {"cwd": cwd}}
        event["PATH"] = [
            {"item": item, "name": path.partition(" ")[2], "nametype": path.split()[0]}
            for item, path in enumerate(step.paths)
        ]
        event["SOCKADDR"] = [{"saddr": quote_from_bytes(packed)} for packed in step.address[:1]]
        yield json.dumps(event | {"PROCTITLE": {"ARGV": ["SECRET"]}})


def auditbeat():
    for serial, step, parent, cwd, program in _situations():
        data = {"arch": "x86_64", "syscall": step.call, "exit": ERRORS.get(step.result, str(step.result))}
        data |= {f"a{place}": register for place, register in enumerate(step.registers.split())}
        data |= {"socket": {"saddr": step.address[0].hex()}} if step.address else {}
        paths = [{"name": path.partition(" ")[2], "nametype": path.split()[0]} for path in step.paths]
        audit = {"sequence": serial, "result": "fail" if step.result < 0 else "success", "data": data}
        process = {
            "pid": step.pid,
            "parent": {"pid": parent},
            "executable": program,
            "working_directory": cwd,
        }
        event = {"@timestamp": f"2023-11-14T22:13:20.{serial:03}Z", "auditd": audit | {"paths": paths}}
        yield json.dumps(event | {"process": process | {"title": "SECRET"}, "user": {"id": "33"}})


def _sysdig_events():
    names = {100: "sh"}
    for _, step, _, _, program in _situations():
        entry, rest = step.sysdig.split("|", 1)
        result = f"{step.result}({ERRORS[step.result]})" if step.result < 0 else step.result
        yield step.pid, names[step.pid], step.call, ">", entry
        names[step.pid] = program.rpartition("/")[2]
        yield (
            step.pid,
            names[step.pid],
            step.call,
            "<",
            f"{'fd' if step.call == 'openat' else 'res'}={result} {rest}",
        )
        if step.call == "clone":
            names[101] = names[100]
            yield 101, names[101], "clone", "<", f"res=0 {PROCESS.format(101, 100)}flags=0 uid=33"


def sysdig():
    for number, (pid, name, call, way, arguments) in enumerate(_sysdig_events(), 1):
        yield f"{number} 10:00:00.{number:09} 0 {name} ({pid}) {way} {call} {arguments} "


def lid_ds():
    for number, (pid, name, call, way, arguments) in enumerate(_sysdig_events(), 1):
        yield f"1700000000{number:09} 33 {pid} {name} {pid} {call} {way} {arguments} "


def sysdig_json():
    for number, (pid, name, call, way, arguments) in enumerate(_sysdig_events(), 1):
        event = {"evt.dir": way, "evt.info": arguments, "evt.outputtime": 17 * 10**17 + number}
        yield json.dumps(event | {"evt.type": call, "proc.name": name, "thread.tid": pid})


def tracee():
    for serial, step, parent, *_ in _situations():
        event = {"timestamp": 17 * 10**17 + serial, "hostThreadId": step.pid, "hostProcessId": step.pid}
        event |= {"hostParentProcessId": parent, "processName": "server", "userId": 33}
        arguments = [{"name": name, "type": "?", "value": value} for name, value in step.tracee.items()]
        yield json.dumps(event | {"eventName": step.call, "returnValue": step.result, "args": arguments})


LOGS = {
    name: "".join(f"{line}\n" for line in lines)
    for name, lines in {
        "strace": strace(),
        "strace, split": strace(split=True),
        "audit": audit(),
        "audit, enriched": audit(enriched=True),
        "ausearch -i": ausearch(),
        "journald": journald(),
        "laurel": laurel(),
        "Auditbeat": auditbeat(),
        "sysdig": sysdig(),
        "LID-DS": lid_ds(),
        "sysdig -j": sysdig_json(),
        "tracee": tracee(),
    }.items()
}
