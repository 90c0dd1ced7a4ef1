"""Audit records as JSON, from laurel or `journalctl -o json`. Each is spelled as a line of the audit log."""

from collections.abc import Callable

import numpy as np

from tracecrf.readers.format_audit import Audit
from tracecrf.readers.parser import LINE, LINES_READ, Events, Vocabulary
from tracecrf.readers.tables.cells import text_of
from tracecrf.readers.tables.json_records import JsonObject, JsonRecords
from tracecrf.readers.tables.rows import skips


def from_laurel(record: JsonObject) -> str:
    node = f"node={record['NODE']} " if "NODE" in record else ""
    if not isinstance(call := record.get("SYSCALL"), dict):
        return f"{node}type=SYSTEM_BOOT msg=audit({record.get('ID')}):" if "SYSTEM_BOOT" in record else ""
    # laurel can be told to drop the numbers that it has translated.
    architecture = text_of(call.get("arch", call.get("ARCH"))).removeprefix("0x")
    name = text_of(call.get("syscall", call.get("SYSCALL")))
    fields = " ".join(f"{key}={text_of(call.get(key))}" for key in ("success", "exit", "pid"))
    return (
        f"{node}type=SYSCALL msg=audit({record.get('ID')}): arch={architecture} syscall={name} {fields} comm="
    )


def from_journal(record: JsonObject) -> str:
    message = record.get("MESSAGE")
    if isinstance(message, list) and all(isinstance(byte, int) and 0 <= byte < 256 for byte in message):
        message = bytes(message).decode("latin-1")
    time = str(record.get("_SOURCE_REALTIME_TIMESTAMP", record.get("__REALTIME_TIMESTAMP", ""))).zfill(7)
    tag = "audit" if "_AUDIT_TYPE" in record else record.get("SYSLOG_IDENTIFIER", "")
    # journalctl gives null for a message that is too long to show, unless it is run with --all.
    if message is None and str(record.get("_AUDIT_TYPE")) == "1300":
        message = "SYSCALL"
    return f"{time[:-6]}.{time[-6:]} {tag}: {message}"


def speller(record: JsonObject) -> Callable[[JsonObject], str] | None:
    if isinstance(record.get("ID"), str) and any(
        key.isupper() and isinstance(record[key], dict | list) for key in record
    ):
        return from_laurel
    return from_journal if "_TRANSPORT" in record or "__CURSOR" in record else None


class AuditJson(Audit):
    def __init__(self, vocabulary: Vocabulary, spell: Callable[[JsonObject], str], indented: bool) -> None:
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
        spelled = "".join(self._spell(record).replace("\n", " ") + "\n" for record in records)
        events = super().scan(spelled.encode(errors="replace"))
        events[:, LINE] = np.array(lines, np.int64)[events[:, LINE] - 1]
        self.state[LINES_READ] = lines_read
        return np.concatenate([events, skips(self, reasons)])
