"""Linux audit logs: raw, enriched, from `ausearch` with or without `-i`, or relayed by syslog or journald."""

import re

import numpy as np

from tracecrf.errors import TracecrfError
from tracecrf.readers.calls import architecture_name, call_name, numbered_calls
from tracecrf.readers.formats.audit.details import AuditEvent, OpenEvents, read_caller
from tracecrf.readers.formats.audit.lines import reports_loss, scan_audit
from tracecrf.readers.formats.audit.order import BOOT_SHIFT, PID_BITS, ReorderBuffer
from tracecrf.readers.objects import NO_DETAIL, OBJECT_CALLS, Memo
from tracecrf.readers.pipeline.parser import (
    ACTION,
    CALL,
    CALLED,
    DETAIL,
    ENDED,
    ERROR,
    EXTRA,
    IGNORED,
    NOTED,
    PROCESS,
    TIME,
    Events,
    Parser,
    Vocabulary,
    follow,
)
from tracecrf.readers.pipeline.words import Words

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
    has_arguments = True
    expects_objects = False
    fragment = re.compile(rb"[\x00-\x06]|\b(syscall|ppid)=")

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._hosts = Words()
        self._order = ReorderBuffer()
        self._words_used: set[int] = set()
        self._wanted = vocabulary.wanted(Audit)
        self._callers = Memo(read_caller)
        self._open = OpenEvents()
        self._events: dict[int, AuditEvent] = {}
        """Of the calls with objects that wait to be put in order, by DETAIL."""
        self._last_call = 0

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
        events = events[: scan_audit(text, events, self.state, *indexes, self._wanted)]
        if texts := self._wanted.take(text):
            self._gather(events[events[:, DETAIL] != 0], texts)
            events = events[events[:, ACTION] != NOTED]
        return events

    def _gather(self, records: Events, texts: list[bytes]) -> None:
        callers = self._callers
        self.add_details(
            [
                callers[text[max(0, text.find(b" ppid=")) :]] if is_call else NO_DETAIL
                for text, is_call in zip(texts, (records[:, ACTION] == CALLED).tolist(), strict=True)
            ]
        )
        # journald gives no serial numbers, so there a record belongs to the call before it.
        last_calls = np.maximum.accumulate(np.where(records[:, ACTION] == CALLED, records[:, DETAIL], 0))
        last_calls = last_calls.clip(self._last_call)
        self._last_call = last_calls.item(-1)
        rows = np.flatnonzero((records[:, ACTION] == NOTED) | self.is_call(records, *OBJECT_CALLS))
        names = list(self.vocabulary.calls)
        columns = records[rows].T[[ACTION, PROCESS, CALL, TIME, EXTRA, DETAIL]].tolist()
        for row, action, process, word, time, serial, key in zip(rows.tolist(), *columns, strict=True):
            stamp = (process >> PID_BITS, serial, time) if serial else (last_calls.item(row),)
            if action == NOTED:
                self._open.add_record(stamp, texts[row])
                self.expects_objects = True
                del self.details[key]
            else:
                self._events[key] = self._open.add_call(stamp, names[self.calls.ids[word]], texts[row])

    def _with_details(self, events: Events) -> Events:
        """By now, the calls' other records have come."""
        for row in np.flatnonzero(np.isin(events[:, DETAIL], list(self._events))).tolist():
            key, failed = events.item(row, DETAIL), events.item(row, ERROR) != 0
            self.details[key], events[row, EXTRA] = self._events.pop(key).read(self.details[key].who, failed)
        return events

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
        return self._with_details(np.concatenate([ready, events[~is_record]]))

    def release(self, final: bool) -> Events:
        is_over = self.stayed_idle() or final
        incomplete = [
            key
            for key, event in self._events.items()
            if not is_over
            and (self.expects_objects or key == self._last_call)
            and not event.is_complete(key == self._last_call)
        ]
        return self._with_details(self._order.release(is_over, incomplete))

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

    def neighbour(self, process: int, pid: int) -> int:
        return process >> PID_BITS << PID_BITS | pid % (1 << PID_BITS)

    def architectures(self) -> tuple[str, ...]:
        return tuple(sorted({_architecture(self.calls.spellings[word]) for word in self._words_used}))
