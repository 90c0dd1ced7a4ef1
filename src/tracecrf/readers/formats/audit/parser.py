"""Linux audit logs: raw, enriched, from `ausearch` with or without `-i`, or relayed by syslog or journald."""

import re
from collections.abc import Iterator
from typing import cast

import numpy as np

from tracecrf.errors import TracecrfError
from tracecrf.readers.calls import architecture_name, call_name, numbered_calls
from tracecrf.readers.formats.audit import order
from tracecrf.readers.formats.audit.details import OpenEvents, TextEvent, read_caller
from tracecrf.readers.formats.audit.lines import reports_loss, scan_audit
from tracecrf.readers.formats.audit.order import BOOT_SHIFT, PID_BITS
from tracecrf.readers.objects import OBJECT_CALLS, Caller, Detail, Memo
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.context import ParserContext
from tracecrf.readers.pipeline.events import Events, Spans
from tracecrf.readers.pipeline.parser import Parser
from tracecrf.readers.pipeline.words import Words, texts_of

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
DESCRIPTOR = re.compile(rb" a0=(?:0x)?([0-9a-f]{1,8}) ")
CALL_WORD = re.compile(r"arch=(\S+)\s+syscall=(?:\S*\((\d+)\)|(\w+))")


def _architecture(word: str) -> str:
    name = word.removeprefix("arch=").split()[0]
    try:
        return architecture_name(ARCHITECTURES.get(name, name))
    except TracecrfError:
        return "unknown"


class Audit(Parser):
    kind = "audit"
    block_size = ev.BLOCK_SIZE
    is_recording = has_arguments = True
    expects_objects = False
    fragment = re.compile(rb"[\x00-\x06]|\b(syscall|ppid)=")

    def __init__(self, context: ParserContext) -> None:
        super().__init__(context)
        self._hosts = Words()
        self._order = order.ReorderBuffer()
        self._seen = np.zeros(order.REMEMBERED_EVENTS, np.int64)
        self._words_used: set[int] = set()
        self._callers = Memo(read_caller)
        self._open = OpenEvents()
        self._events: dict[int, TextEvent] = {}
        """Of the calls with objects that wait to be put in order, by DETAIL."""
        self._last_call = 0
        self._names: dict[int, str] = {}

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

    def name_of(self, word: int) -> str:
        if word not in self._names:
            self.calls.catch_up()
            self._names[word] = self.call_name(self.calls.spellings[word], None)
        return self._names[word]

    def read_records(self, text: bytes) -> Events:
        events, spans = self.scan_lines(scan_audit, text, self._hosts.index)
        if len(spans):
            self._gather(events[events[:, ev.DETAIL] != 0], text, spans)
        return events[events[:, ev.ACTION] != ev.NOTED]

    def _gather(self, records: Events, text: bytes, spans: Spans) -> None:
        """Notes the caller of each call, and collects the records of those that have objects."""
        is_call, closes = records[:, ev.ACTION] == ev.CALLED, spans[self.is_call(records, "close")]
        callers = map(self._callers.__getitem__, texts_of(text, spans[is_call][:, [ev.KIND, ev.STOP]]))
        self.details.update(zip(spans[is_call, ev.KEY].tolist(), callers, strict=True))
        for start, stop, _, key in closes.tolist():
            if descriptor := DESCRIPTOR.search(text, start, stop):
                self.details[key] = Detail("close", folder=int(descriptor[1], 16), caller=self._caller(key))
        # journald gives no serial numbers, so there a record belongs to the call before it.
        last_calls = np.maximum.accumulate(records[:, ev.DETAIL] * is_call).clip(self._last_call)
        self._last_call = last_calls.item(-1)
        rows = np.flatnonzero(~is_call | self.is_call(records, *OBJECT_CALLS))
        columns = records[rows].T[[ev.ACTION, ev.PROCESS, ev.CALL, ev.TIME, ev.EXTRA, ev.DETAIL]].tolist()
        for record, last_call, action, process, word, time, serial, key in zip(
            texts_of(text, spans[rows]), last_calls[rows].tolist(), *columns, strict=True
        ):
            stamp = (process >> PID_BITS, serial, time) if serial else (last_call,)
            if action == ev.NOTED:
                self._open.add_record(stamp, record)
                self.expects_objects = True
            else:
                self._events[key] = self._open.add_call(stamp, self.name_of(word), record)

    def _caller(self, key: int) -> Caller:
        return cast(Caller, self.details[key])

    def _with_details(self, events: Events) -> Events:
        """By now, the calls' other records have come."""
        described = events[np.isin(events[:, ev.DETAIL], list(self._events))]
        for key, error in described[:, [ev.DETAIL, ev.ERROR]].tolist():
            self.details[key] = self._events.pop(key).describe(self._caller(key), error != 0)
        return events

    def parse(self, text: bytes) -> Iterator[Events]:
        events = self.read_records(text)
        self._hosts.catch_up()
        order.mark_repeats(events, self._seen)
        calls, is_record = events[events[:, ev.ACTION] == ev.CALLED], events[:, ev.ACTION] <= ev.IGNORED
        self._words_used.update(np.flatnonzero(np.bincount(calls[:, ev.CALL])).tolist())
        # The threads of a process share its PID here, so a thread's `exit` ends nothing.
        ready = self._order.add(self.with_ends(events[is_record], "exit_group"))
        self._note_stamps(calls)
        yield self._with_details(np.concatenate([ready, events[~is_record]]))

    def release(self, final: bool) -> Iterator[Events]:
        is_over, last = self.stayed_idle() or final, self._last_call
        awaited = [] if is_over else [key for key in self._events if self.expects_objects or key == last]
        incomplete = [key for key in awaited if not self._events[key].is_complete(key == last)]
        yield self._with_details(self._order.release(is_over, incomplete))

    def _note_stamps(self, calls: Events) -> None:
        hosts = calls[:, ev.PROCESS] >> PID_BITS
        for host in np.flatnonzero(np.bincount(hosts)).tolist():
            name, stamps = self._hosts.spellings[host], calls[np.flatnonzero(hosts == host)[[0, -1]]]
            first, self.continuity.last_stamps[name] = stamps[:, [ev.EXTRA, ev.TIME]].tolist()
            self.continuity.first_stamps.setdefault(name, first)
        for host in np.flatnonzero(self._order.boots[: len(self._hosts.spellings)]).tolist():
            self.continuity.reboots[self._hosts.spellings[host]] = int(self._order.boots[host])

    def process_name(self, process: int) -> str:
        host, pid = divmod(process & (1 << BOOT_SHIFT) - 1, 1 << PID_BITS)
        return f"{self._hosts.spellings[host]}/{pid}" if host else str(pid)

    def neighbour(self, process: int, pid: int) -> int:
        return process >> PID_BITS << PID_BITS | pid % (1 << PID_BITS)

    def architectures(self) -> tuple[str, ...]:
        return tuple(sorted({_architecture(self.calls.spellings[word]) for word in self._words_used}))
