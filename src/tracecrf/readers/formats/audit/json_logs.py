"""Audit records as JSON, from laurel or `journalctl -o json`. Each is spelled as lines of the audit log."""

import re
from collections.abc import Callable
from urllib.parse import unquote_to_bytes

import numpy as np

from tracecrf.readers.formats.audit.parser import Audit
from tracecrf.readers.formats.tables.cells import text_of
from tracecrf.readers.formats.tables.json_records import JsonObject, JsonRecords
from tracecrf.readers.formats.tables.rows import skips
from tracecrf.readers.pipeline.parser import LINE, LINES_READ, Events, Vocabulary

Speller = Callable[[JsonObject], list[str]]


def from_laurel(record: JsonObject) -> list[str]:
    node = f"node={record['NODE']} " if "NODE" in record else ""
    if not isinstance(call := record.get("SYSCALL"), dict):
        return [f"{node}type=SYSTEM_BOOT msg=audit({record.get('ID')}):"] * ("SYSTEM_BOOT" in record)
    # laurel can be told to drop the numbers that it has translated.
    architecture = text_of(call.get("arch", call.get("ARCH"))).removeprefix("0x")
    name = text_of(call.get("syscall", call.get("SYSCALL")))
    stamp, arguments = f"msg=audit({record.get('ID')}):", call.get("ARGV")
    fields = [f"{key}={text_of(call.get(key))}" for key in ("success", "exit")]
    for place, argument in enumerate(arguments[:4] if isinstance(arguments, list) else []):
        fields.append(f"a{place}={text_of(argument).removeprefix('0x')}")
    fields += [f"{key}={text_of(call.get(key))}" for key in ("items", "ppid", "pid", "uid")]
    fields += ["comm=", f"exe={_quote(call.get('exe'))}"]
    if "UID" in call:
        fields.append(f'UID="{text_of(call["UID"])}"')
    lines = [f"type=SYSCALL {stamp} arch={architecture} syscall={name} {' '.join(fields)}"]
    for kind, spell in _LAUREL_RECORDS.items():
        parts = record[kind] if isinstance(record.get(kind), list) else [record.get(kind)]
        lines += [f"type={kind} {stamp} {spell(part)}" for part in parts if isinstance(part, dict)]
    return [node + line for line in lines]


def _hex(value: object) -> str:
    """laurel spells odd bytes as a URL does."""
    return unquote_to_bytes(value.encode(errors="replace")).hex().upper() if isinstance(value, str) else ""


def _quote(value: object) -> str:
    plain = isinstance(value, str) and re.fullmatch(r"[!#$&-~]*", value)
    return f'"{value}"' if plain else _hex(value) or "(null)"


_LAUREL_RECORDS: dict[str, Callable[[JsonObject], str]] = {
    "CWD": lambda part: f"cwd={_quote(part.get('cwd'))}",
    "PATH": lambda part: (
        f"item={part.get('item')} name={_quote(part.get('name'))} nametype={part.get('nametype')}"
    ),
    "SOCKADDR": lambda part: f"saddr={_hex(part.get('saddr'))}",
    "OPENAT2": lambda part: f"oflag={part.get('oflag')}",
}


def from_journal(record: JsonObject) -> list[str]:
    message = record.get("MESSAGE")
    if isinstance(message, list) and all(isinstance(byte, int) and 0 <= byte < 256 for byte in message):
        message = bytes(message).decode("latin-1")
    time = str(record.get("_SOURCE_REALTIME_TIMESTAMP", record.get("__REALTIME_TIMESTAMP", ""))).zfill(7)
    tag = "audit" if "_AUDIT_TYPE" in record else record.get("SYSLOG_IDENTIFIER", "")
    # journalctl gives null for a message that is too long to show, unless it is run with --all.
    if message is None and str(record.get("_AUDIT_TYPE")) == "1300":
        message = "SYSCALL"
    return [f"{time[:-6]}.{time[-6:]} {tag}: {message}"]


def speller(record: JsonObject) -> Speller | None:
    if isinstance(record.get("ID"), str) and any(
        key.isupper() and isinstance(record[key], dict | list) for key in record
    ):
        return from_laurel
    return from_journal if "_TRANSPORT" in record or "__CURSOR" in record else None


class AuditJson(Audit):
    def __init__(self, vocabulary: Vocabulary, spell: Speller, indented: bool) -> None:
        super().__init__(vocabulary)
        self._spell = spell
        self._records = JsonRecords(indented)

    def form(self) -> str:
        return "laurel's JSON" if self._spell is from_laurel else "journald's JSON"

    def release(self, final: bool) -> Events:
        cut_off = skips(self, self._records.read(self, b"", final)[2])
        return np.concatenate([super().release(final), cut_off])

    def scan(self, text: bytes) -> Events:
        records, lines, reasons = self._records.read(self, text)
        lines_read, self.state[LINES_READ] = self.state[LINES_READ], 0
        parts = list(map(self._spell, records))
        spelled = "".join(line.replace("\n", " ") + "\n" for part in parts for line in part)
        events = super().scan(spelled.encode(errors="replace"))
        events[:, LINE] = np.repeat(np.array(lines, np.int64), list(map(len, parts)))[events[:, LINE] - 1]
        self.state[LINES_READ] = lines_read
        return np.concatenate([events, skips(self, reasons)])
