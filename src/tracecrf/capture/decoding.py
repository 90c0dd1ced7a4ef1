"""Turns the records of every CPU into one stream of strace's lines, in order of time."""

import re
import struct
import time
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tracecrf.capture import probes, syntax
from tracecrf.readers.objects import LAYOUTS

_THREAD_MASK, _ERROR_MASK, _LENGTH_MASK = ((1 << bits) - 1 for bits in (22, 10, 19))
_MOST_HELD = 1 << 21
"""Records that may wait for a CPU's log. Only a tracer that is losing events falls so far behind."""
_MILLISECONDS = np.array([b"%03d" % number for number in range(1000)], object)
_MICROSECONDS = _MILLISECONDS + b" "
_RECORD = np.dtype([("time", np.int64), ("thread", np.int64), ("change", np.int64), ("text", object)])
"""A change is the thread that the record starts, or minus the one that it ends."""


def now() -> int:
    """In microseconds, on bpftrace's clock."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1000


class Decoder:
    def __init__(self, cpus: Iterable[int]) -> None:
        self.live: set[int] = set()
        self.lost, self.has_answered = 0, False
        self._times = dict.fromkeys(cpus, 0)
        self._counts = dict.fromkeys(self._times, 0)
        self._received = 0
        self._logs: dict[int, tuple[bytes, list[bytes]]] = {}
        """For each CPU, the time and the lines of the log that it is printing."""
        self._rest = b""
        self._held = np.empty(0, _RECORD)

    @property
    def complete_until(self) -> int:
        return min(self._times.values())

    def feed(self, data: bytes, final: bool = False) -> bytes:
        logs, times = self._whole_logs(data)
        if logs:
            records = _records(logs, times)
            self._received += len(records)
            held = np.concatenate([self._held, records])
            self._held = held[np.argsort(held["time"], kind="stable")]
        self.lost = sum(self._counts.values()) - self._received
        count = len(self._held) if final else np.searchsorted(self._held["time"], self.complete_until)
        released, self._held = np.split(self._held, [max(count, len(self._held) - _MOST_HELD)])
        self.live.update(np.unique(released["thread"]).tolist())
        for change in released["change"][released["change"] != 0].tolist():
            (self.live.add if change > 0 else self.live.discard)(abs(change))
        return _lines(released)

    def _whole_logs(self, data: bytes) -> tuple[list[bytes], list[int]]:
        """A log that lacks a line is dropped, and counts as lost when the CPU next tells its total."""
        logs, times = [], []
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if not line[:1].isdigit():  # Or bpftrace's own remarks.
                self.has_answered |= line == probes.ANSWERED.encode()
                continue
            number, stamp, count, words, offset, digits = line.split(b" ")
            cpu = int(number)
            if offset == b"0":
                self._logs[cpu] = stamp, []
            log_stamp, parts = self._logs.get(cpu, (b"", []))
            if log_stamp != stamp or len(parts) * probes.LINE_WORDS != int(offset):
                continue
            parts.append(digits)
            if len(parts) * probes.LINE_WORDS >= int(words):
                self._times[cpu], self._counts[cpu] = int(stamp), int(count)
                if words != b"0":
                    logs.append(b"".join(parts)[: int(words) * 16])
                    times.append(int(stamp))
        return logs, times


def _records(logs: list[bytes], times: list[int]) -> NDArray[np.void]:
    words = np.frombuffer(bytes.fromhex(b"".join(logs).decode()), ">i8").astype("<i8")
    raw, is_head = words.tobytes(), np.ones(len(words) + 1, np.int8)
    is_head[1:] = 0
    starts, stops, stop = [], [], 0
    marked = np.flatnonzero(words < 0)  # The heads of long records, and any further word that looks like one.
    ends = marked + 1 + (words[marked] >> probes.ERROR_SHIFT & _LENGTH_MASK)
    for head, end in zip(marked.tolist(), ends.tolist(), strict=True):
        if head >= stop:
            starts.append(head + 1)
            stops.append(stop := end)
    is_head[starts] -= 1
    is_head[stops] += 1
    places = np.flatnonzero(np.cumsum(is_head[:-1]))
    heads = words[places]

    records = np.zeros(len(heads), _RECORD)
    printed = np.repeat(times, [len(log) // 16 for log in logs])[places]
    records["time"] = printed - (printed - heads & probes.TIME_MASK)
    records["thread"] = heads >> probes.THREAD_SHIFT & _THREAD_MASK
    is_short = heads >= 0
    codes, numbers = np.unique(heads[is_short] >> probes.ERROR_SHIFT & _LENGTH_MASK, return_inverse=True)
    texts = [_bare(code >> 10, -(code & _ERROR_MASK)) for code in codes.tolist()]
    records["text"][is_short] = np.array(texts, object)[numbers]
    if starts:
        described = [_describe(raw[8 * start : 8 * stop]) for start, stop in zip(starts, stops, strict=True)]
        long_texts, changes = zip(*described, strict=True)
        records["text"][~is_short], records["change"][~is_short] = np.array(long_texts, object), changes
        for place in np.flatnonzero(records["change"] < 0).tolist():
            _end_thread(records[place])
    return records


def _end_thread(record: np.void) -> None:
    """A thread ends with its exit, or with an execve that it returns from as the leader."""
    leader, caller, text = int(record["thread"]), -int(record["change"]), record["text"]
    if text.startswith(b"+++"):
        record["change"] = -leader
    elif caller == leader:
        record["change"] = 0
    else:
        prefix = b"%-5d %.6f " % (leader, (record["time"] + _epoch()) / 1e6)
        lines = [
            b"%s <pid changed to %d ...>\n" % (text.removesuffix(b") = 0\n"), leader),
            b"+++ superseded by execve in pid %d +++\n" % caller,
            b"<... %s resumed>) = 0\n" % text.partition(b"(")[0],
        ]
        record["thread"], record["text"] = caller, prefix.join(lines)


def _lines(records: NDArray[np.void]) -> bytes:
    seconds, fractions = np.divmod(records["time"] + _epoch(), 10**6)
    keys, numbers = np.unique(seconds << 22 | records["thread"], return_inverse=True)
    prefixes = np.array([b"%-5d %d." % (key & _THREAD_MASK, key >> 22) for key in keys.tolist()], object)
    pieces = [prefixes[numbers], _MILLISECONDS[fractions // 1000], _MICROSECONDS[fractions % 1000]]
    return b"".join(np.stack([*pieces, records["text"]], axis=1).ravel().tolist())


def _epoch() -> int:
    return round(time.time_ns() // 1000 - now(), -3)


@lru_cache(4096)
def _bare(call: int, result: int) -> bytes:
    return f"{_name(call)}() = {syntax.result(min(result, 0))}\n".encode()


@lru_cache(4096)
def _describe(record: bytes) -> tuple[bytes, int]:
    """The text and the change of a long record, given without its first word."""
    result, call, second, first = struct.unpack_from("<iIii", record)
    if call == probes.EXIT:
        return f"{syntax.ending(result)}\n".encode(), -1
    if call == probes.EXEC:
        path = record[16:].strip(b"\0")
        if joined := re.fullmatch(rb"/dev/fd/(\d+)(?:/(.*))?", path, re.DOTALL):  # By the kernel.
            return f"execveat({int(joined[1])}, {syntax.quoted(joined[2] or b'')}) = 0\n".encode(), -result
        return f"execve({syntax.quoted(path)}) = 0\n".encode(), -result
    if call & probes.BARE:
        return _bare(call & ~probes.BARE, result), 0
    if (name := _name(call)) in probes.EXITS:
        return f"{name}({first}) = ?\n".encode(), 0
    verb, kinds = LAYOUTS[name]
    arguments = ", ".join(_arguments(verb, kinds, [first, second], record[16:]))
    arguments += ", F_DUPFD" * name.startswith("fcntl")
    return f"{name}({arguments}) = {syntax.result(result)}\n".encode(), max(result, 0) * (verb == "fork")


def _arguments(verb: str, kinds: str, numbers: list[int], rest: bytes) -> Iterator[str]:
    for kind in kinds.lower():
        if kind == "p":
            size = 8 * (rest[7::8].index(0) + 1)
            path, rest = rest[:size].strip(b"\0"), rest[size:]
            yield syntax.quoted(path[: probes.PATH_MAX - 1]) + "..." * (len(path) >= probes.PATH_MAX)
        elif kind == "a":
            length, offset = numbers
            address = syntax.address(rest[offset:][: min(length, probes.ADDRESS_MAX)])
            yield f"{{msg_name={address}}}" if kinds.endswith("-") else f"{address}, {length}"
        elif verb == "fork":
            yield f"flags={syntax.clone_flags(numbers[0])}"
        elif kind == "-":
            yield "?"
        else:
            yield {"d": syntax.folder, "f": syntax.open_flags, "n": syntax.user}[kind](numbers.pop(0))


def _name(call: int) -> str:
    return probes.call_names().get(call) or f"syscall_{call & probes.COMPAT - 1:#x}"
