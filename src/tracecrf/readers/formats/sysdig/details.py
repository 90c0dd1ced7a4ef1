"""Reads the objects and processes of sysdig's events, from its text or its JSON."""

import re

from tracecrf.readers import objects
from tracecrf.readers.formats.tables.json_records import JsonObject, JsonTable, number_at, text_at
from tracecrf.readers.objects import AT_FDCWD, LAYOUTS, NO_DETAIL, Caller, Detail, Folder, text_of

NAMES = (b"newpath", b"linkpath", b"name", b"filename", b"pathname", b"path", b"dir")
FOLDERS = (b"newdirfd", b"newdir", b"linkdirfd", b"dirfd")
_OTHERS = b"res fd oldpath olddirfd olddir flags mode dev ino type uid gid target addr tuple size resolve"
_KEY = re.compile(rb" (%s)=" % b"|".join([*NAMES, *FOLDERS, *_OTHERS.split()]))
"""A value may hold blanks, so it ends only where a known argument starts."""
_HEAD = re.compile(
    rb"\d{18,19}\s+(?P<uid>\d+)\s+(?P<pid>\d{1,9})\s+(?P<name>.*?)\s+\d+\s*"
    rb"|\S+\s+(?:\S+-\d\d )?\S+\s+\d+\s+(?:(?:(?P<container>\S+) \(\w*\) )?"
    rb"(?P<name2>.*) \((?:(?P<pid2>\d{1,9})\.)?\S*\)|(?P<uid2>\d+)\s+(?P<name3>.*?)\s+\d+)[\s<>]*"
)
_FAMILY = re.compile(rb" tid=\d+(?:\(.{0,20}?\))? pid=(\d{1,9})(?:\(.{0,20}?\))? ptid=(\d{1,9})")
_CWD = re.compile(rb" cwd=(/.{0,4096}?) fdlimit=")
_USER = re.compile(rb" r?uid=(\d{1,10})(?:\(([^<)]+)\))?")
_RESOLVED = re.compile(rb"([^/].{0,4096}?)\((/.*|\1)\)", re.DOTALL)
_FOLDER = re.compile(rb"(-?\d{1,9})(?:\(<\w>(/.*)\))?", re.DOTALL)
_INET = re.compile(rb"(?:\S*->)?([\da-fA-F.:]+):(\d{1,5})")
_UNIX = re.compile(rb"(?:\w+->\w+ ?)?(.*)", re.DOTALL)
_DESCRIPTOR = re.compile(r"(?:res=\S+ )?fd=(\d{1,9})")
_DATAGRAM = re.compile(rb"\d+\(<[46]u?>")


def _named(text: str) -> str:
    """A program's or a container's name, or "" for sysdig's words for none."""
    return "" if text in ("<NA>", "incomplete") else text


def read_caller(head: bytes) -> Caller:
    """From what stands before the call in a line of text."""
    if not (match := _HEAD.fullmatch(head)):
        return Caller()
    name, pid = match["name"] or match["name2"] or match["name3"] or b"", match["pid"] or match["pid2"]
    user = text_of(match["uid"] or match["uid2"] or b"")
    container = "" if match["container"] in (None, b"host") else _named(text_of(match["container"]))
    return Caller(_named(text_of(name)), user, None, int(pid) if pid else None, container)


def read_event(text: bytes, caller: Caller | None = None) -> Detail:
    """From `call [direction] arguments`."""
    word, _, arguments = text.partition(b" ")
    call, arguments = text_of(word).lower(), b" " + arguments.lstrip(b"<> ")
    verb, layout = LAYOUTS.get(call, ("", ""))
    if arguments.startswith(b" res=") and verb in ("fork", "run"):
        return _read_process(call, arguments, caller or Caller())
    parts = _KEY.split(arguments.rstrip())
    fields = dict(zip(parts[-2:0:-2], parts[:0:-2], strict=True))
    detail = NO_DETAIL
    if verb == "user":
        if (user := _USER.search(arguments)) and user[1] != b"4294967295":
            detail = Detail(verb, text_of(user[2] or user[1]))
    elif call.startswith("send"):
        if call != "sendmmsg":  # Its data may stand first, and pass for arguments.
            fields = dict(zip(parts[1::2], parts[2::2], strict=True))
        if _DATAGRAM.match(fields.get(b"fd", b"")):
            detail = _read_address(call, parts[-1] if parts[-2] == b"tuple" else b"")
    elif "a" in layout:
        detail = _read_address(call, fields.get(b"addr") or fields.get(b"tuple", b""))
    elif verb == "unshare":
        detail = objects.clone_detail(verb, text_of(fields.get(b"flags", b"")))
    elif layout == "d" and verb != "dup":
        detail = objects.path_detail(call, "", _folder(fields.get(b"fd", b"")))
    elif verb not in ("", "dup", "fork"):
        detail = _read_paths(call, fields)
    return detail.within(caller) if caller else detail


def _read_paths(call: str, fields: dict[bytes, bytes]) -> Detail:
    name, folder = (next((fields[key] for key in keys if key in fields), b"") for keys in (NAMES, FOLDERS))
    old_folder = fields.get(b"olddirfd") or fields.get(b"olddir", b"")
    old = _path(fields.get(b"oldpath") or fields.get(b"target", b""), old_folder)
    flags = text_of(fields[b"flags"]) if b"flags" in fields else None
    return objects.path_detail(call, *_path(name, folder), *old, flags)


def _path(name: bytes, descriptor: bytes) -> tuple[str, Folder]:
    """sysdig may follow a relative path by the whole of it, in brackets."""
    folder = _folder(descriptor)
    if match := _RESOLVED.fullmatch(name):
        name = match[1 if isinstance(folder, str) else 2]
    return "" if name in (b"<NA>", b"NULL") else text_of(name), folder


def _folder(text: bytes) -> Folder:
    match = _FOLDER.match(text)
    return AT_FDCWD if not match else text_of(match[2]) if match[2] else int(match[1])


def _read_address(call: str, text: bytes) -> Detail:
    if match := _INET.fullmatch(text):
        is_unknown = b"->" in text and match.groups() in ((b"0.0.0.0", b"0"), (b"::", b"0"))
        return NO_DETAIL if is_unknown else objects.inet_detail(call, text_of(match[1]), int(match[2]))
    path = match[1] if (match := _UNIX.fullmatch(text)) else b""
    if path == b"NULL" or path.startswith(b"family "):
        return NO_DETAIL
    return objects.unix_detail(call, b"\0" + path[1:] if path.startswith(b"@") else path)


def _read_process(call: str, arguments: bytes, caller: Caller) -> Detail:
    """The return of a fork or `execve`. Its `exe` is the first word of the command line, and is left out."""
    succeeded, is_fork = re.match(rb" res=0\b", arguments), LAYOUTS[call][0] == "fork"
    if family := _FAMILY.search(arguments):
        caller = caller._replace(leader=int(family[1]), parent=int(family[2]) or None)
    # What follows the command line and the environment.
    _, found, tail = arguments.rpartition(b" flags=" if is_fork else b" tty=")
    if found and (user := _USER.search(tail)):
        caller = caller._replace(user=text_of(user[2] or user[1]))
    if is_fork:
        cwd = _CWD.search(arguments, family.end()) if family else None
        return Detail("attach" if succeeded else "", cwd=text_of(cwd[1]) if cwd else "", caller=caller)
    fields = dict(re.findall(rb" (\w+)=(.*?)(?= \w+=| ?$)", tail if found else b""))
    path = fields.get(b"filename") or (succeeded and fields.get(b"trusted_exepath")) or b""
    if succeeded and not path:
        return Detail("run", caller.program, caller=caller)
    return objects.path_detail(call, *_path(path, b"")).within(caller)


class SysdigJson(JsonTable):
    """A table whose `evt.info` holds the arguments as text."""

    kind = "sysdig"
    has_arguments = True

    def describe(self, call: str, record: JsonObject) -> Detail:
        image = objects.image_name(_named(text_at(record, "container.image.repository", "container.image")))
        workload = image or _named(text_at(record, "container.name", "container.id"))
        program, user = _named(text_at(record, "proc.name")), text_at(record, "user.name")
        caller = Caller(program, user, None, number_at(record, "proc.pid"), workload * (workload != "host"))
        if call not in LAYOUTS and call != "close":
            return Detail(caller=caller)
        arguments = str(record.get("evt.info", record.get("evt.args", "")))[: objects.MAX_DETAIL]
        descriptor = int(match[1]) if (match := _DESCRIPTOR.match(arguments)) else -1
        if call == "close":
            return Detail(call, folder=descriptor, caller=caller)
        detail = read_event(f"{call} {arguments}".encode(errors="backslashreplace"), caller)
        detail.result = descriptor
        return detail
