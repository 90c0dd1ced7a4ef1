"""Reads the objects and processes of sysdig's events, from their arguments as sysdig prints them."""

import re

from tracecrf.readers.objects import (
    AT_FDCWD,
    BESIDE,
    LAYOUTS,
    NO_DETAIL,
    Detail,
    Who,
    inet_detail,
    named_detail,
    open_verb,
    path_detail,
    text_of,
    unix_detail,
    unknown_detail,
)

NAMES = (b"newpath", b"linkpath", b"name", b"filename", b"pathname", b"path", b"dir")
FOLDERS = (b"newdirfd", b"newdir", b"linkdirfd", b"dirfd")
_OTHERS = b"res fd oldpath olddirfd olddir flags mode dev ino type uid gid target addr tuple size resolve"
_KEY = re.compile(rb" (%s)=" % b"|".join([*NAMES, *FOLDERS, *_OTHERS.split()]))
"""A value may hold blanks, so it ends only where a known argument starts."""
_HEAD = re.compile(
    rb"\d{18,19}\s+(?P<uid>\d+)\s+(?P<pid>\d{1,9})\s+(?P<name>.*?)\s+\d+\s*"
    rb"|\S+\s+(?:\S+-\d\d )?\S+\s+\d+\s+(?:(?:\S+ \(\w*\) )?(?P<name2>.*) \((?:(?P<pid2>\d{1,9})\.)?\S*\)"
    rb"|(?P<uid2>\d+)\s+(?P<name3>.*?)\s+\d+)[\s<>]*"
)
_FAMILY = re.compile(rb" tid=\d+(?:\(.{0,20}?\))? pid=(\d{1,9})(?:\(.{0,20}?\))? ptid=(\d{1,9})")
_CWD = re.compile(rb" cwd=(/.{0,4096}?) fdlimit=")
_USER = re.compile(rb" r?uid=(\d{1,10})(?:\(([^<)]+)\))?")
_RESOLVED = re.compile(rb"([^/].{0,4096}?)\((/.*|\1)\)", re.DOTALL)
_FOLDER = re.compile(rb"(-?\d{1,9})(?:\(<\w>(/.*)\))?", re.DOTALL)
_INET = re.compile(rb"(?:\S*->)?([\da-fA-F.:]+):(\d{1,5})")
_UNIX = re.compile(rb"(?:\w+->\w+ ?)?(.*)", re.DOTALL)
_DATAGRAM = re.compile(rb" fd=\d+\(<[46]u?>")


def read_head(head: bytes) -> Who:
    """From what stands before the call in a line of text."""
    if not (match := _HEAD.fullmatch(head)):
        return Who()
    name, pid = match["name"] or match["name2"] or match["name3"] or b"", match["pid"] or match["pid2"]
    user = text_of(match["uid"] or match["uid2"] or b"")
    return Who("" if name == b"<NA>" else text_of(name), user, None, int(pid) if pid else None)


def read_event(text: bytes, who: Who | None = None) -> Detail:
    """From `call [direction] arguments`."""
    word, _, arguments = text.partition(b" ")
    call, arguments = text_of(word).lower(), b" " + arguments.lstrip(b"<> ")
    verb, layout = LAYOUTS.get(call, ("", ""))
    is_exit = arguments.startswith(b" res=")
    if is_exit and verb in ("fork", "run"):
        return _read_process(verb, arguments, who or Who())
    parts = _KEY.split(arguments.rstrip())
    fields = dict(zip(parts[-2:0:-2], parts[:0:-2], strict=True))
    detail = NO_DETAIL
    if verb == "user" and (user := _USER.search(arguments)) and user[1] != b"4294967295":
        detail = Detail(verb, text_of(user[2] or user[1]))
    elif "a" in layout and (not call.startswith("send") or _DATAGRAM.match(arguments)):
        detail = _read_address(verb, fields.get(b"addr") or fields.get(b"tuple", b""))
    elif call == "fchdir" and b"fd" in fields:
        detail = Detail(verb, folder=_folder(fields[b"fd"]))
    elif "p" in layout:
        detail = _read_paths(call, verb, fields)
    return detail.within(who) if who else detail


def _read_paths(call: str, verb: str, fields: dict[bytes, bytes]) -> Detail:
    if not (names := [fields[key] for key in NAMES if key in fields]):
        return unknown_detail(verb) if verb == "open" and b"fd" in fields else NO_DETAIL
    folders = [fields[key] for key in FOLDERS if key in fields]
    verb = open_verb(fields.get(b"flags", b""), 0) if verb == "open" else verb
    old = _path(fields.get(b"oldpath", b""), fields.get(b"olddirfd") or fields.get(b"olddir", b""))
    if call.startswith("symlink"):
        old = text_of(fields.get(b"target", b"")), BESIDE
    return path_detail(verb, *_path(names[0], folders[0] if folders else b""), *old)


def _path(name: bytes, descriptor: bytes) -> tuple[str, int | str]:
    """sysdig may follow a relative path by the whole of it, in brackets."""
    folder = _folder(descriptor)
    if match := _RESOLVED.fullmatch(name):
        name = match[1 if isinstance(folder, str) else 2]
    return "" if name in (b"<NA>", b"NULL") else text_of(name), folder


def _folder(text: bytes) -> int | str:
    match = _FOLDER.match(text)
    return AT_FDCWD if not match else text_of(match[2]) if match[2] else int(match[1])


def _read_address(verb: str, text: bytes) -> Detail:
    if match := _INET.fullmatch(text):
        is_unknown = b"->" in text and match.groups() in ((b"0.0.0.0", b"0"), (b"::", b"0"))
        return NO_DETAIL if is_unknown else inet_detail(verb, text_of(match[1]), int(match[2]))
    path = match[1] if (match := _UNIX.fullmatch(text)) else b""
    if path == b"NULL" or path.startswith(b"family "):
        return NO_DETAIL
    return unix_detail(verb, b"\0" + path[1:] if path.startswith(b"@") else path)


def _read_process(verb: str, arguments: bytes, who: Who) -> Detail:
    """The return of a fork or `execve`. Its `exe` is the first word of the command line, and is left out."""
    succeeded = re.match(rb" res=0\b", arguments)
    if family := _FAMILY.search(arguments):
        who = who._replace(leader=int(family[1]), parent=int(family[2]) or None)
    # What follows the command line and the environment.
    _, found, tail = arguments.rpartition(b" flags=" if verb == "fork" else b" tty=")
    if found and (user := _USER.search(tail)):
        who = who._replace(user=text_of(user[2] or user[1]))
    if verb == "fork":
        cwd = _CWD.search(arguments, family.end()) if family else None
        return Detail("attach" if succeeded else "", cwd=text_of(cwd[1]) if cwd else "", who=who)
    fields = dict(re.findall(rb" (\w+)=(.*?)(?= \w+=| ?$)", tail if found else b""))
    path = fields.get(b"filename") or (succeeded and fields.get(b"trusted_exepath")) or b""
    detail = path_detail(verb, *_path(path, b""))
    if succeeded and who.program and not detail.verb:
        detail = named_detail(verb, who.program)
    return detail.within(who)
