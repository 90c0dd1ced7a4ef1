"""Reads a call's object from the records of its audit event, whether they came as text or as JSON."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from tracecrf.readers import objects
from tracecrf.readers.objects import AT_FDCWD, LAYOUTS, NO_DETAIL, Caller, Detail, Flags, text_of

MAX_OPEN = 8192
"""How many events may still get records."""
MAX_RECORDS = 16
F_DUPFD = ("0", "406", "0x0", "0x406", "F_DUPFD", "F_DUPFD_CLOEXEC")
# The kernel quotes a string, or writes it in hexadecimal. `ausearch -i` leaves it bare, blanks and all.
_STRING = (
    rb'=(?:"([^"]*)"|((?:[0-9A-F]{2})++)(?=[\s\x1d]|$)'
    rb"|(.*?)(?= (?:inode|nametype|objtype|subj|key)=|\x1d|$))"
)
_NAME, _CWD, _EXE = (re.compile(key + _STRING) for key in (rb"\sname", rb"\scwd", rb"\sexe"))
_NUMBERS = re.compile(r"\s(exit|a[0-3]|items|ppid|uid|oflag)=([^\s\x1d]+)")
_NAME_TYPE = re.compile(rb" (?:name|obj)type=([^\s\x1d]+)")
_USER = re.compile(rb'(?<![A-Z])UID="([^"]*)"')
_PACKED = re.compile(rb"\ssaddr=((?:[0-9A-Fa-f]{2})+)")
_INTERPRETED = re.compile(rb"saddr=\{ \w+=\w+ (?:laddr=(\S+) lport=(\d{1,5})|path=(.*) \})")
_OCTAL = re.compile(rb"\\[01][0-7][0-7]")
_SLOT = re.compile(rb"\s(item=\d+|cwd|saddr|oflag)\b")

Fields = Mapping[str, str]
"""`exit`, the arguments `a0` to `a3`, and `oflag`."""
Paths = list[tuple[str, str]]
"""The type and name of each PATH record."""


def describe_event(
    call: str, fields: Fields, paths: Paths, peer: Detail | None, cwd: str, caller: Caller, failed: bool
) -> Detail:
    """`peer` is from the SOCKADDR record, if there is one."""
    verb, layout = LAYOUTS.get(call, ("", ""))
    detail = NO_DETAIL
    if call == "close":
        detail = Detail(call, folder=_folder(fields, "d", "d"))
    elif verb in ("connect", "bind"):
        detail = peer or (NO_DETAIL if failed or call.startswith("send") else objects.path_detail(call))
        if call == "sendmmsg" and detail.verb and _integer(fields.get("exit", ""), 10) > 1:
            detail = objects.path_detail(call)  # The kernel logs the address of only one message.
    elif layout == "d":
        if not call.startswith("fcntl") or fields.get("a1") in F_DUPFD:
            detail = objects.path_detail(call, "", _folder(fields, layout, "d"))
    elif verb not in ("", "fork", "user", "unshare"):
        detail = _read_paths(call, fields, paths, "" if failed else caller.program, failed)
    return detail.within(caller, cwd if cwd.startswith("/") else "", _integer(fields.get("exit", ""), 10))


def _read_paths(call: str, fields: Fields, paths: Paths, program: str, failed: bool) -> Detail:
    verb, layout = LAYOUTS[call]
    names = [name for kind, name in paths if name and kind != "PARENT"]
    if failed:  # It may show no more than the folder that it looked in, or have looked nowhere.
        names = names or [name for _, name in paths if name][-1:]
        if not names:
            return NO_DETAIL
    created = [name for kind, name in paths if name and kind == "CREATE"]
    name = (created or (names if verb in ("run", "change") else names[::-1]) or [""])[0]
    old_name = names[0] if "P" in layout and len(names) > (verb != "rename") else ""
    folder, old_folder, real_name = _folder(fields, layout, "d"), _folder(fields, layout, "D"), ""
    if verb == "run" and not (paths and paths[0][1]):
        name, real_name = ("", program) if call == "execveat" and folder >= 0 else (program, "")
    flags = _flags(fields.get("oflag", ""), 8) if call == "openat2" else None
    if "f" in layout and call != "openat2":
        flags = _flags(fields.get(f"a{layout.index('f')}", ""), 16)
    return objects.path_detail(call, name, folder, old_name, old_folder, flags, real_name)


def make_caller(program: str, user: str, parent: str, workload: str = "") -> Caller:
    user = user.removeprefix("unknown(").removesuffix(")")
    return Caller(program, user, max(_integer(parent, 10), 0) or None, None, workload)


def _integer(text: str, base: int) -> int:
    try:
        number = int(text, base)
    except ValueError:
        return -1
    return number if 0 <= number < 1 << 62 else -1


def _flags(text: str, base: int) -> Flags:
    return number if (number := _integer(text, base)) >= 0 else text or None


def _folder(fields: Fields, layout: str, kind: str) -> int:
    """The descriptor in the argument of this kind, if the call has one."""
    text = fields.get(f"a{layout.index(kind)}", "") if kind in layout else "AT_FDCWD"
    return AT_FDCWD if text == "AT_FDCWD" or text.lower().endswith("ffffff9c") else _integer(text, 16)


@dataclass(slots=True)
class TextEvent:
    """The records of an event, as they stand in a log of text."""

    call: str = ""
    syscall: bytes = b""
    """The result, the arguments and the count of paths, which stand before the caller's fields."""
    records: dict[bytes, bytes] = field(default_factory=dict)
    """Its PATH, CWD, SOCKADDR and OPENAT2 records, by their first field."""

    def is_complete(self, is_latest: bool) -> bool:
        """Nothing says whether a send has an address, so the latest waits for one."""
        items = _integer(_fields(self.syscall).get("items", "0"), 10)
        has_address = self.call in ("connect", "bind") or (is_latest and self.call.startswith("send"))
        lacks_address = has_address and b"saddr" not in self.records
        return not lacks_address and sum(slot.startswith(b"item") for slot in self.records) >= items

    def describe(self, caller: Caller, failed: bool) -> Detail:
        fields, paths = _fields(self.syscall + self.records.get(b"oflag", b"")), []
        for slot, record in sorted(self.records.items()):
            if slot.startswith(b"item"):
                kind = text_of(match[1]) if (match := _NAME_TYPE.search(record)) else ""
                paths.append((kind, _string(_NAME, record, is_interpreted=b"=0x" in self.syscall)))
        cwd = _string(_CWD, self.records.get(b"cwd", b""))
        return describe_event(self.call, fields, paths, self._peer(), cwd, caller, failed)

    def _peer(self) -> Detail | None:
        if b"saddr" not in self.records:
            return None
        if match := _PACKED.search(self.records[b"saddr"]):
            return objects.packed_detail(self.call, bytes.fromhex(match[1].decode()))
        if not (match := _INTERPRETED.search(self.records[b"saddr"])):
            return NO_DETAIL
        if match[1]:
            return objects.inet_detail(self.call, text_of(match[1]), int(match[2]))
        # `ausearch -i` does not mark an abstract name, but the kernel looks up no path for one.
        return objects.unix_detail(self.call, b"\0" * self.syscall.endswith(b" items=0") + match[3])


class OpenEvents:
    """The latest events, by host, time and serial number. `ausearch` lists an event's records backwards."""

    def __init__(self) -> None:
        self._events: dict[tuple[int, ...], TextEvent] = {}

    def add_call(self, stamp: tuple[int, ...], call: str, record: bytes) -> TextEvent:
        event = self._events.get(stamp)
        if event is None or event.call:
            event = self._begin(stamp)
        event.call, event.syscall = call, record.partition(b" ppid=")[0]
        return event

    def add_record(self, stamp: tuple[int, ...], record: bytes) -> None:
        if slot := _SLOT.search(record):
            event = self._events.get(stamp)
            if event is None or slot[1] in event.records:
                event = self._begin(stamp)
            if len(event.records) < MAX_RECORDS:
                event.records[slot[1]] = record

    def _begin(self, stamp: tuple[int, ...]) -> TextEvent:
        if len(self._events) >= MAX_OPEN:
            self._events = dict(list(self._events.items())[MAX_OPEN // 2 :])
        event = self._events[stamp] = TextEvent()
        return event


def read_caller(text: bytes) -> Detail:
    """From the end of a SYSCALL record, which is the same for all the calls of a process."""
    fields, name = _fields(text), _USER.search(text)
    user = text_of(name[1]) if name else fields.get("uid", "")
    return Detail(caller=make_caller(_string(_EXE, text), user, fields.get("ppid", "")))


def _fields(record: bytes) -> dict[str, str]:
    return dict(reversed(_NUMBERS.findall(record.decode(errors="surrogateescape"))))


def _string(pattern: re.Pattern[bytes], record: bytes, is_interpreted: bool = False) -> str:
    if not (match := pattern.search(record)) or match[3] == b"(null)":
        return ""
    if match[2] and not is_interpreted:
        return text_of(bytes.fromhex(match[2].decode()))
    return text_of(match[1] or match[2] or objects.unescape(_OCTAL, match[3] or b""))
