"""Audit events as JSON: from laurel, Auditbeat, or `journalctl -o json`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, unquote_to_bytes

import numpy as np

from tracecrf.readers import objects
from tracecrf.readers.formats.audit.details import Paths, describe_event, make_caller
from tracecrf.readers.formats.audit.order import PID_BITS
from tracecrf.readers.formats.audit.parser import Audit
from tracecrf.readers.formats.tables.json_records import JsonObject, JsonRecords, look_up, number_at, text_at
from tracecrf.readers.formats.tables.times import Clock
from tracecrf.readers.objects import LAYOUTS, NO_DETAIL, Caller, Detail
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.context import ParserContext
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.scanning import NO_TIME

ERROR = re.compile(r"-(\d{1,4})|(E\w+)", re.ASCII)
_CLOCK = Clock([])


class Event(NamedTuple):
    host: str
    time: str
    serial: int | None
    call: str = ""
    """Empty for the record of a boot."""
    architecture: str = ""
    pid: int | None = 0
    failed: bool = False
    fields: dict[str, str] = {}  # noqa: RUF012
    caller: Caller = Caller()
    cwd: str = ""
    paths: Paths = []  # noqa: RUF012
    address: Any = None


class AuditJson(Audit):
    def __init__(self, context: ParserContext, indented: bool) -> None:
        super().__init__(context)
        self._records = JsonRecords(indented, self.skip)

    @staticmethod
    def writes(record: JsonObject) -> bool:
        """Whether the record is from this source."""
        raise NotImplementedError

    def event_of(self, record: JsonObject) -> Event | None:
        """None for one that is neither a call nor a boot."""
        raise NotImplementedError

    def release(self, final: bool) -> Iterator[Events]:
        self._records.split([], final)
        return super().release(final)

    def read_records(self, text: bytes) -> Events:
        records, lines = self._records.split(self.numbered_lines(text))
        rows = []
        for event, line in zip(map(self.event_of, records), lines, strict=True):
            if event and (event.serial is None or event.pid is None or event.pid >> PID_BITS):
                self.skip(ev.DAMAGED, line)
            elif event:
                rows.append(self._row(event, line))
        return np.array(rows, np.int64).reshape(-1, ev.COLUMNS)

    def _row(self, event: Event, line: int) -> tuple[int | None, ...]:
        process = self._hosts.number(event.host) << PID_BITS | (event.pid or 0)
        seconds = _CLOCK.seconds(event.time)
        time = round(seconds * 1000) * 10**6 if 0 <= seconds < 9e9 else NO_TIME
        if not event.call:
            return ev.IGNORED, process, 0, 0, line, time, event.serial, 0
        word = self.calls.number(f"arch={event.architecture or '?'} syscall={event.call}")
        match = ERROR.fullmatch(event.fields.get("exit", "")) if event.failed else None
        error, key = self.errors.number(match[1] or match[2]) if match else 0, 0
        if self.context.arguments:
            call = self.name_of(word)
            self.expects_objects |= bool(event.paths or event.address)
            peer = _peer(call, event.address) if event.address and call in LAYOUTS else None
            facts = event.fields, event.paths, peer, event.cwd, event.caller, event.failed
            key = self.keep_detail(describe_event(call, *facts))
        return ev.CALLED, process, word, error, line, time, event.serial, key


def _peer(call: str, address: Any) -> Detail:
    """From a packed address, or from its parts."""
    if isinstance(address, bytes):
        return objects.packed_detail(call, address)
    if path := text_at(address, "path").encode(errors="backslashreplace"):
        return objects.unix_detail(call, re.sub(rb"^@", b"\0", path))
    if host := text_at(address, "addr"):
        return objects.inet_detail(call, host, number_at(address, "port") or 0)
    with suppress(ValueError):
        return objects.packed_detail(call, bytes.fromhex(text_at(address, "saddr")))
    return NO_DETAIL


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _paths(records: Any) -> Paths:
    paths = [(text_at(path, "nametype", "objtype"), text_at(path, "name")) for path in _listed(records)]
    return [(kind, "" if name == "(null)" else name) for kind, name in paths]


class Laurel(AuditJson):
    form = "laurel's JSON"

    @staticmethod
    def writes(record: JsonObject) -> bool:
        has_records = any(key.isupper() and isinstance(record[key], dict | list) for key in record)
        return isinstance(record.get("ID"), str) and has_records

    def event_of(self, record: JsonObject) -> Event | None:
        time, _, serial = text_at(record, "ID").partition(":")
        number = int(serial) if serial.isdecimal() and len(serial) < 19 else None
        stamp = text_at(record, "NODE"), time, number
        if not isinstance(call := record.get("SYSCALL"), dict):
            return Event(*stamp) if "SYSTEM_BOOT" in record else None
        # laurel may drop the numbers that it has translated, and puts a prefix before the names if told to.
        prefix = next((key[:-7] for key in call if key.endswith("syscall") and key != "syscall"), "")
        name = text_at(call, "syscall", "SYSCALL", f"{prefix}syscall")
        architecture = text_at(call, "arch", "ARCH", f"{prefix}arch").removeprefix("0x")
        fields = {f"a{place}": str(value) for place, value in enumerate(_listed(call.get("ARGV"))[:4])}
        fields["exit"] = text_at(call, "exit")
        for how in _listed(record.get("OPENAT2")):
            fields["oflag"] = text_at(how, "oflag")
        user = text_at(call, "UID", f"{prefix}uid", "uid")
        container = text_at(record, ("CONTAINER_INFO", "ID"))
        caller = make_caller(_unquote(text_at(call, "exe")), user, text_at(call, "ppid"), container[:12])
        paths = [(kind, _unquote(path)) for kind, path in _paths(record.get("PATH"))]
        address: Any = None
        for part in _listed(record.get("SOCKADDR")):
            address = unquote_to_bytes(text_at(part, "saddr").encode(errors="replace"))
            parts = look_up(part, ("SADDR",)) or look_up(part, (f"{prefix}saddr",))
            if not address and isinstance(parts, dict):
                address = parts | {"path": _unquote(text_at(parts, "path"))}
        pid, failed = number_at(call, "pid") if name else None, call.get("success") == "no"
        cwd = _unquote(text_at(record, ("CWD", "cwd")))
        return Event(*stamp, name, architecture, pid, failed, fields, caller, cwd, paths, address)


def _unquote(text: str) -> str:
    """laurel spells odd bytes as a URL does."""
    return unquote(text, errors="surrogateescape")


class Auditbeat(AuditJson):
    form = "Auditbeat's JSON"

    @staticmethod
    def writes(record: JsonObject) -> bool:
        return number_at(record, ("auditd", "sequence"), ("_source", "auditd", "sequence")) is not None

    def event_of(self, record: JsonObject) -> Event | None:
        record = record.get("_source", record)  # As Elasticsearch exports it.
        audit, process = look_up(record, ("auditd",)), look_up(record, ("process",))
        stamp = text_at(record, ("host", "name")), text_at(record, "@timestamp"), number_at(audit, "sequence")
        data = look_up(audit, ("data",))
        if not (call := text_at(data, "syscall")):
            return Event(*stamp) if text_at(audit, "message_type") == "system_boot" else None
        fields = {key: text_at(data, key) for key in ("exit", "a0", "a1", "a2", "a3", "oflag")}
        image = objects.image_name(text_at(record, ("container", "image", "name")))
        caller = make_caller(
            text_at(process, "executable", "exe"),
            text_at(record, ("user", "name"), ("user", "id"), ("user", "uid")),
            text_at(process, ("parent", "pid"), "ppid"),
            image or text_at(record, ("container", "name"), ("container", "id")),
        )
        pid, failed = number_at(process, "pid"), text_at(audit, "result") == "fail"
        cwd, paths = text_at(process, "working_directory", "cwd"), _paths(audit.get("paths"))
        architecture = text_at(data, "arch")
        return Event(*stamp, call, architecture, pid, failed, fields, caller, cwd, paths, data.get("socket"))


class Journal(AuditJson):
    """Each object holds one record as text, which is scanned as a line of `journalctl`."""

    form = "journald's JSON"

    @staticmethod
    def writes(record: JsonObject) -> bool:
        return "_TRANSPORT" in record or "__CURSOR" in record

    def read_records(self, text: bytes) -> Events:
        records, lines = self._records.split(self.numbered_lines(text))
        lines_read, self.state[ev.LINES_READ] = self.lines_read, 0
        events = Audit.read_records(self, "".join(map(_journal_line, records)).encode(errors="replace"))
        events[:, ev.LINE] = np.array(lines, np.int64)[events[:, ev.LINE] - 1]
        self.state[ev.LINES_READ] = lines_read
        return events


def _journal_line(record: JsonObject) -> str:
    message = record.get("MESSAGE")
    if isinstance(message, list) and all(isinstance(byte, int) and 0 <= byte < 256 for byte in message):
        message = bytes(message).decode("latin-1")
    time = str(record.get("_SOURCE_REALTIME_TIMESTAMP", record.get("__REALTIME_TIMESTAMP", ""))).zfill(7)
    tag = "audit" if "_AUDIT_TYPE" in record else record.get("SYSLOG_IDENTIFIER", "")
    # journalctl gives null for a message that is too long to show, unless it is run with --all.
    if message is None and str(record.get("_AUDIT_TYPE")) == "1300":
        message = "SYSCALL"
    return f"{time[:-6]}.{time[-6:]} {tag}: {message}".replace("\n", " ") + "\n"
