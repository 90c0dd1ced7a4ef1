"""Linux audit logs: raw, enriched, from `ausearch` with or without `-i`, or relayed by syslog or journald."""

import re

import numpy as np

from tracecrf.errors import TracecrfError
from tracecrf.readers.audit_lines import reports_loss, scan_audit
from tracecrf.readers.audit_order import BOOT_SHIFT, PID_BITS, ReorderBuffer
from tracecrf.readers.calls import architecture_name, call_name, numbered_calls
from tracecrf.readers.parser import (
    ACTION,
    CALL,
    CALLED,
    ENDED,
    EXTRA,
    IGNORED,
    PROCESS,
    TIME,
    Events,
    Parser,
    Vocabulary,
    follow,
)
from tracecrf.readers.words import Words

X32_BIT = 0x40000000
# The kernel's AUDIT_ARCH values: an ELF machine, with flags for word size and byte order.
ARCHITECTURES = {
    "c000003e": "x86_64",
    "40000003": "i386",
    "c00000b7": "arm64",
    "40000028": "arm",
    "28": "arm",
    "14": "powerpc",
    "80000015": "powerpc64",
    "c0000015": "powerpc64",
    "16": "s390",
    "80000016": "s390x",
    "400000f3": "riscv32",
    "c00000f3": "riscv64",
    "c0000102": "loongarch64",
}
# What audit's own tables mean by a name, on the architectures that have no call of that name.
SPELLINGS = {
    "getdents": "getdents64",
    "fstatat64": "newfstatat",
    "fadvise64_64": "arm_fadvise64_64",
    "sync_file_range": "sync_file_range2",
    "sched_rr_get_interval64": "sched_rr_get_interval_time64",
    "newselect": "_newselect",
    "sysctl": "_sysctl",
    "timerfd": "timerfd_create",
    "perf_counter_open": "perf_event_open",
}
RECORD = re.compile(
    rb"\btype=\S+\s+(msg=)?audit\(|(^|\baudit(\[\d+\])?: )(syscall|<audit-1300>|audit1300) arch=",
    re.IGNORECASE,
)
NOT_A_RECORD = re.compile(rb'#|\[?\{|"\w+" ?:')
"""A comment, or JSON that quotes a record."""
CALL_WORD = re.compile(r"arch=(\S+)\s+syscall=(?:\S*\((\d+)\)|(\w+))")


def _architecture(word: str) -> str:
    name = word.removeprefix("arch=").split()[0]
    try:
        return architecture_name(ARCHITECTURES.get(name, name))
    except TracecrfError:
        return "unknown"


class Audit(Parser):
    kind = "audit"
    is_recording = True
    fragment = re.compile(rb"[\x00-\x06]|\b(syscall|ppid)=")

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._hosts = Words()
        self._order = ReorderBuffer()
        self._words_used: set[int] = set()

    @staticmethod
    def recognises(line: bytes) -> bool:
        if NOT_A_RECORD.match(line):
            return False
        if line.startswith(b"time->") or (b"=" in line and RECORD.search(line)):
            return True
        return b"audit" in line and reports_loss(line + b"\n", 0, len(line), False)

    @staticmethod
    def call_name(word: str, architecture: str | None) -> str:
        match = CALL_WORD.match(word)
        call = (match[2] or match[3]) if match else "unknown"
        architecture = _architecture(word)
        if architecture == "x86_64" and call.isdecimal() and int(call) & X32_BIT:
            architecture = "x32"
        if call in SPELLINGS and SPELLINGS[call] in (names := numbered_calls(architecture).values()):
            call = call if call in names else SPELLINGS[call]
        return call_name(call, architecture)

    def scan(self, text: bytes) -> Events:
        events = self.vocabulary.room_for(len(text) // 2 + 1)
        indexes = self.calls.index, self.errors.index, self._hosts.index
        return events[: scan_audit(text, events, self.state, *indexes)]

    def parse(self, text: bytes) -> Events:
        events = self.scan(text)
        self._hosts.catch_up()
        is_record = events[:, ACTION] <= IGNORED
        records = events if is_record.all() else events[is_record]
        is_call = records[:, ACTION] == CALLED
        calls = records if is_call.all() else records[is_call]
        self._words_used.update(np.flatnonzero(np.bincount(calls[:, CALL])).tolist())
        # The threads of a process share its PID here, so a thread's `exit` ends nothing.
        ready = self._order.add(follow(records, self.is_call(records, "exit_group"), ENDED))
        self._note_stamps(calls)
        return np.concatenate([ready, events[~is_record]])

    def release(self, final: bool) -> Events:
        return self._order.release(with_ends=self.stayed_idle() or final)

    def _note_stamps(self, calls: Events) -> None:
        hosts = calls[:, PROCESS] >> PID_BITS
        for host in np.flatnonzero(np.bincount(hosts)).tolist():
            rows = np.flatnonzero(hosts == host)
            first, last = ([calls.item(row, EXTRA), calls.item(row, TIME)] for row in (rows[0], rows[-1]))
            name = self._hosts.spellings[host]
            self.seam.first_stamps.setdefault(name, first)
            self.seam.last_stamps[name] = last
        for host in np.flatnonzero(self._order.boots[: len(self._hosts.spellings)]).tolist():
            self.seam.reboots[self._hosts.spellings[host]] = int(self._order.boots[host])

    def process_name(self, process: int) -> str:
        host, pid = divmod(process & (1 << BOOT_SHIFT) - 1, 1 << PID_BITS)
        return f"{self._hosts.spellings[host]}/{pid}" if host else str(pid)

    def architectures(self) -> tuple[str, ...]:
        return tuple(sorted({_architecture(self.calls.spellings[word]) for word in self._words_used}))
