"""Gathers the records of an audit event, and reads its call's object and process from them."""

import re
from dataclasses import dataclass, field

from tracecrf.readers.objects import (
    AT_FDCWD,
    BESIDE,
    LAYOUTS,
    NO_DETAIL,
    Detail,
    Who,
    inet_detail,
    open_verb,
    path_detail,
    text_of,
    unescape,
    unix_detail,
)

MAX_OPEN = 8192
"""How many events may still get records."""
MAX_RECORDS = 16
AF_UNIX, AF_INET, AF_INET6 = 1, 2, 10
F_DUPFD = (b"0", b"406", b"F_DUPFD", b"F_DUPFD_CLOEXEC")
# The kernel quotes a string, or writes it in hexadecimal. `ausearch -i` leaves it bare, blanks and all.
_STRING = (
    rb'=(?:"([^"]*)"|((?:[0-9A-F]{2})++)(?=[\s\x1d]|$)'
    rb"|(.*?)(?= (?:inode|nametype|objtype|subj|key)=|\x1d|$))"
)
_NAME, _CWD, _EXE = (re.compile(key + _STRING) for key in (rb"\sname", rb"\scwd", rb"\sexe"))
_NUMBERS = re.compile(rb"\b(exit|a[0-3]|items|ppid|uid|oflag)=([^\s\x1d]+)")
_NAME_TYPE = re.compile(rb" (?:name|obj)type=([^\s\x1d]+)")
_USER = re.compile(rb'(?<![A-Z])UID="([^"]*)"')
_PACKED = re.compile(rb"\ssaddr=((?:[0-9A-Fa-f]{2})+)")
_INTERPRETED = re.compile(rb"saddr=\{ \w+=\w+ (?:laddr=(\S+) lport=(\d{1,5})|path=(.*) \})")
_OCTAL = re.compile(rb"\\[01][0-7][0-7]")
_SLOT = re.compile(rb"\s(item=\d+|cwd|saddr|oflag)\b")


@dataclass(slots=True)
class AuditEvent:
    call: str = ""
    fields: bytes = b""
    """Of its SYSCALL record."""
    records: dict[bytes, bytes] = field(default_factory=dict)
    """Its PATH, CWD, SOCKADDR and OPENAT2 records, by their first field."""

    @property
    def _numbers(self) -> dict[bytes, bytes]:
        """The result, the arguments and the count of paths, which stand before the caller's fields."""
        return _fields(self.fields.partition(b" ppid=")[0])

    def is_complete(self, is_latest: bool) -> bool:
        """Nothing says whether a send has an address, so the latest waits for one."""
        items = _integer(self._numbers.get(b"items", b"0"), 10)
        has_address = self.call in ("connect", "bind") or (is_latest and self.call.startswith("send"))
        lacks_address = has_address and b"saddr" not in self.records
        return not lacks_address and sum(slot.startswith(b"item") for slot in self.records) >= items

    def read(self, who: Who | None, failed: bool) -> tuple[Detail, int]:
        """The detail, and the call's result."""
        fields = self._numbers
        detail = self._detail(fields)
        if LAYOUTS[self.call][0] == "run" and not (detail.verb or failed) and who:
            detail = path_detail("run", who.program)
        cwd = _string(_CWD, self.records.get(b"cwd", b""))
        result = _integer(fields.get(b"exit", b""), 10)
        return detail.within(who, cwd if cwd.startswith("/") else ""), result

    def _detail(self, fields: dict[bytes, bytes]) -> Detail:
        verb, layout = LAYOUTS[self.call]
        if "a" in layout:
            return self._address(verb)
        if layout == "d":
            is_other_command = self.call.startswith("fcntl") and fields.get(b"a1") not in F_DUPFD
            return NO_DETAIL if is_other_command else Detail(verb, folder=_folder(fields, layout, "d"))
        items = [record for slot, record in sorted(self.records.items()) if slot.startswith(b"item")]
        if "p" not in layout or not items:
            return NO_DETAIL
        is_interpreted = b"=0x" in self.fields and any(value.startswith(b"0x") for value in fields.values())
        paths = [(_name_type(record), _string(_NAME, record, is_interpreted)) for record in items]
        # A call that fails may show no more than the folder that it looked in.
        names = [name for kind, name in paths if name and kind != b"PARENT"]
        names = names or [name for _, name in paths if name][-1:]
        if not names and verb != "run":
            return NO_DETAIL
        if verb == "open":
            flags = fields.get(b"a%d" % layout.index("f"), b"")
            if self.call == "openat2":
                flags = _fields(self.records.get(b"oflag", b"")).get(b"oflag", b"")
            verb = open_verb(flags, _integer(flags, 8 if self.call == "openat2" else 16))
        created = [name for kind, name in paths if name and kind == b"CREATE"]
        name = created[0] if created else "" if not names else names[0 if verb in ("run", "change") else -1]
        folder, old_folder = _folder(fields, layout, "d"), _folder(fields, layout, "D")
        old_name = names[0] if "P" in layout and (verb == "rename" or len(names) > 1) else ""
        return path_detail(verb, name, folder, old_name, BESIDE if "symlink" in self.call else old_folder)

    def _address(self, verb: str) -> Detail:
        record = self.records.get(b"saddr", b"")
        if match := _PACKED.search(record):
            packed = bytes.fromhex(match[1].decode())
            family, port = max(packed[:2]), int.from_bytes(packed[2:4])  # In the host's byte order.
            if family in (AF_INET, AF_INET6):
                return inet_detail(verb, packed[4:8] if family == AF_INET else packed[8:24], port)
            return unix_detail(verb, packed[2:]) if family == AF_UNIX else NO_DETAIL
        if not (match := _INTERPRETED.search(record)):
            return NO_DETAIL
        if match[1]:
            return inet_detail(verb, text_of(match[1]), int(match[2]))
        # `ausearch -i` does not mark an abstract name, but the kernel looks up no path for one.
        return unix_detail(verb, b"\0" * (b" items=0 " in self.fields) + match[3])


class OpenEvents:
    """The latest events, by host, time and serial number. `ausearch` lists an event's records backwards."""

    def __init__(self) -> None:
        self._events: dict[tuple[int, ...], AuditEvent] = {}

    def add_call(self, stamp: tuple[int, ...], call: str, fields: bytes) -> AuditEvent:
        event = self._events.get(stamp)
        if event is None or event.call:
            event = self._begin(stamp)
        event.call, event.fields = call, fields
        return event

    def add_record(self, stamp: tuple[int, ...], record: bytes) -> None:
        if slot := _SLOT.search(record):
            event = self._events.get(stamp)
            if event is None or slot[1] in event.records:
                event = self._begin(stamp)
            if len(event.records) < MAX_RECORDS:
                event.records[slot[1]] = record

    def _begin(self, stamp: tuple[int, ...]) -> AuditEvent:
        if len(self._events) >= MAX_OPEN:
            self._events = dict(list(self._events.items())[MAX_OPEN // 2 :])
        event = self._events[stamp] = AuditEvent()
        return event


def read_caller(text: bytes) -> Detail:
    """From the end of a SYSCALL record, which is the same for all the calls of a process."""
    fields, name = _fields(text), _USER.search(text)
    user = text_of(name[1] if name else fields.get(b"uid", b"")).removeprefix("unknown(").removesuffix(")")
    parent = _integer(fields.get(b"ppid", b""), 10)
    program = _string(_EXE, text).removesuffix(" (deleted)")
    return Detail(who=Who(program, user, parent if parent > 0 else None))


def _fields(record: bytes) -> dict[bytes, bytes]:
    return dict(reversed(_NUMBERS.findall(record)))


def _string(pattern: re.Pattern[bytes], record: bytes, is_interpreted: bool = False) -> str:
    if not (match := pattern.search(record)) or match[3] == b"(null)":
        return ""
    if match[2] and not is_interpreted:
        return text_of(bytes.fromhex(match[2].decode()))
    return text_of(match[1] or match[2] or unescape(_OCTAL, match[3] or b""))


def _integer(text: bytes, base: int) -> int:
    try:
        number = int(text, base)
    except ValueError:
        return -1
    return number if 0 <= number < 1 << 62 else -1


def _name_type(record: bytes) -> bytes:
    match = _NAME_TYPE.search(record)
    return match[1] if match else b""


def _folder(fields: dict[bytes, bytes], layout: str, kind: str) -> int:
    """The descriptor in the argument of this kind, if the call has one."""
    text = fields.get(b"a%d" % layout.index(kind), b"") if kind in layout else b"AT_FDCWD"
    return AT_FDCWD if text == b"AT_FDCWD" or text.lower().endswith(b"ffffff9c") else _integer(text, 16)
