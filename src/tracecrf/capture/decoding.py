"""Turns the records of every CPU into one stream of strace's lines, in order of time."""

import os
import re
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracecrf.capture import probes, syntax
from tracecrf.readers.objects import AT_FDCWD, LAYOUTS

_THREAD_MASK, _CODE_MASK, _ERROR_MASK, _LENGTH_MASK = ((1 << bits) - 1 for bits in (22, 19, 10, 11))
_MOST_HELD = 1 << 21
"""Records that may wait for a CPU's log. Only a tracer that is losing events falls so far behind."""
_MILLISECONDS = np.array([b"%03d" % number for number in range(1000)], object)
_MICROSECONDS = _MILLISECONDS + b" "
_RECORD = np.dtype([*((name, np.int64) for name in ("time", "thread", "slot", "change")), ("text", object)])
"""A change is the thread that the record starts, or minus the one that it ends. A repeat has no text yet."""
_ENTERS = 1 << 32
"""The change of a record whose text is yet to be made, by `_enter`."""
_SPELLINGS = {"d": syntax.folder, "f": syntax.open_flags, "n": syntax.user, "s": syntax.clone_flags}


def now() -> int:
    """In microseconds, on bpftrace's clock."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1000


class _Log(NamedTuple):
    cpu: int
    printed_at: int
    digits: bytes


class Decoder:
    def __init__(self, cpus: Iterable[int], workloads: Sequence[str] = ()) -> None:
        self.live: set[int] = set()
        self._workloads = workloads
        self._times = dict.fromkeys(cpus, 0)
        self._counts = dict.fromkeys(self._times, 0)
        self._received = self._missing = self._unknown_repeats = 0
        self._slots: dict[int, bytes] = {}
        self._logs: dict[int, tuple[bytes, list[bytes]]] = {}
        """For each CPU, the time and the lines of the log that it is printing."""
        self._rest = b""
        self._held = np.empty(0, _RECORD)

    @property
    def complete_until(self) -> int:
        return min(self._times.values())

    @property
    def lost(self) -> int:
        return self._missing + self._unknown_repeats

    def feed(self, data: bytes, final: bool = False) -> bytes:
        logs = self._whole_logs(data)
        records = _records(logs, self._workloads) if logs else self._held[:0]
        self._received += len(records)
        held = np.concatenate([self._held, self._with_repeats(records)])
        held = held[np.argsort(held["time"], kind="stable")]
        count = len(held) if final else np.searchsorted(held["time"], self.complete_until)
        released, self._held = np.split(held, [max(count, len(held) - _MOST_HELD)])
        self.live.update(np.unique(released["thread"]).tolist())
        for change in released["change"][released["change"] != 0].tolist():
            (self.live.add if change > 0 else self.live.discard)(abs(change))
        return _lines(released)

    def _with_repeats(self, records: NDArray[np.void]) -> NDArray[np.void]:
        """A missing record may have taken over a slot, so a loss empties all slots."""
        places = np.flatnonzero(records["slot"])
        if (missing := sum(self._counts.values()) - self._received) > self._missing:
            self._missing, self._slots = missing, {}
        else:
            texts = records["text"][places].tolist()
            for at, slot in enumerate(records["slot"][places].tolist()):
                self._slots[slot] = texts[at] = texts[at] or self._slots.get(slot, b"")
            records["text"][places] = np.array(texts, object)
        unknown = places[~records["text"][places].astype(bool)]
        self._unknown_repeats += len(unknown)
        return np.delete(records, unknown) if len(unknown) else records

    def _whole_logs(self, data: bytes) -> list[_Log]:
        """A log that lacks a line is dropped, and counts as lost when the CPU next tells its total."""
        logs = []
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if not line[:1].isdigit():  # Or bpftrace's own remarks.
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
                    logs.append(_Log(cpu, int(stamp), b"".join(parts)[: int(words) * 16]))
        return logs


def _records(logs: list[_Log], workloads: Sequence[str]) -> NDArray[np.void]:
    cpus, times, digits = zip(*logs, strict=True)
    words = np.frombuffer(bytes.fromhex(b"".join(digits).decode()), ">i8").astype("<i8")
    lengths = (words >> probes.ERROR_SHIFT & _LENGTH_MASK) * (words < 0)
    marked = np.flatnonzero(lengths)  # The heads of long records, and any further word that looks like one.
    starts, stops, stop = [], [], 0
    for head, length in zip(marked.tolist(), lengths[marked].tolist(), strict=True):
        if head >= stop:
            starts.append(head + 1)
            stops.append(stop := head + 1 + length)
    depth = np.zeros(len(words) + 1, np.int8)
    depth[starts], depth[stops] = 1, -1
    places = np.flatnonzero(np.cumsum(depth[:-1]) == 0)
    heads, log = words[places], np.repeat(np.arange(len(logs)), [len(each) // 16 for each in digits])[places]

    records, printed_at = np.zeros(len(heads), _RECORD), np.array(times)[log]
    records["time"] = printed_at - (printed_at - heads & probes.TIME_MASK)
    records["thread"] = heads >> probes.THREAD_SHIFT & _THREAD_MASK
    is_short, is_long = heads >= 0, lengths[places] > 0
    slots = (heads >> probes.SLOT_SHIFT) % probes.SLOTS * ~is_short
    records["slot"] = (slots + np.array(cpus)[log] * probes.SLOTS) * (slots > 0)
    codes, numbers = np.unique(heads[is_short] >> probes.ERROR_SHIFT & _CODE_MASK, return_inverse=True)
    texts = [_bare(code >> 10, -(code & _ERROR_MASK)) for code in codes.tolist()]
    records["text"][is_short] = np.array(texts, object)[numbers]
    if starts:
        raw = words.tobytes()
        described = [_describe(raw[8 * start : 8 * stop]) for start, stop in zip(starts, stops, strict=True)]
        long_texts, changes = zip(*described, strict=True)
        records["text"][is_long], records["change"][is_long] = np.array(long_texts, object), changes
        for place in np.flatnonzero(records["change"] < 0).tolist():
            _end_thread(records[place])
        for place in np.flatnonzero(records["change"] == _ENTERS).tolist():
            _enter(records[place], workloads)
    return records


def _enter(record: np.void, workloads: Sequence[str]) -> None:
    """A thread is found in a target. If it has just started a program, that is its first call."""
    workload, _, parent, leader, uid = struct.unpack_from("<iIiiQ", record["text"])
    given, rest = _split_path(record["text"][24:])
    cwd, program = map(_real_path, rest.split(b"//"))
    if not leader:
        program = b""
    elif given.startswith(b"/") and not given.startswith(b"/proc/"):
        program = given
    origin = syntax.attached(program, cwd, uid, (parent, leader) if leader else None, workloads[workload - 1])
    text = f"+++ {origin} +++\n".encode() + (b"" if leader else _prefix(record) + _started(given))
    record["text"], record["change"] = text, 0


def _prefix(record: np.void) -> bytes:
    return b"%-5d %.6f " % (record["thread"], (record["time"] + _epoch()) / 1e6)


def _end_thread(record: np.void) -> None:
    """A thread ends with its exit, or with an execve that it returns from as the leader."""
    leader, caller, text = int(record["thread"]), -int(record["change"]), record["text"]
    if text.startswith(b"+++"):
        record["change"] = -leader
    elif caller == leader:
        record["change"] = 0
    else:
        lines = [
            b"%s <pid changed to %d ...>\n" % (text.removesuffix(b") = 0\n"), leader),
            b"+++ superseded by execve in pid %d +++\n" % caller,
            b"<... %s resumed>) = 0\n" % text.partition(b"(")[0],
        ]
        record["text"], record["thread"] = _prefix(record).join(lines), caller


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
    if call == probes.LEAVE:
        return b"+++ exited +++\n", -1
    if call == probes.ENTER:
        return record, _ENTERS
    if call == probes.EXEC:
        return _started(record[16:].strip(b"\0")), -result
    if call & probes.BARE:
        return _bare(call & ~probes.BARE, result), 0
    if (name := _name(call)) in probes.EXITS:
        return f"{name}({first}) = ?\n".encode(), 0
    verb, kinds = LAYOUTS[name]
    paths, rest = [], record[16:]
    for _ in range(kinds.lower().count("p")):
        path, rest = _split_path(rest)
        paths.append(path)
    real = b"" if verb in ("connect", "bind") else _real_path(rest)
    outcome = "?" if result == probes.PENDING else syntax.result(result)
    if verb == "open" and result >= 0:
        # The number that /proc/self leads to says nothing, nor does the one that names an O_TMPFILE.
        is_plain = paths == [real] or (real.startswith(b"/proc/") and b"".join(paths).startswith(b"/proc/"))
        is_plain |= (second if "d" in kinds else first) & os.O_TMPFILE == os.O_TMPFILE
        outcome, real = outcome + syntax.real_path(b"" if is_plain else real), b""
    arguments = list(_arguments(verb, kinds, [first, second], paths, rest))
    if paths == [b""] and result >= 0 and (first == AT_FDCWD or "d" not in kinds):
        arguments[kinds.index("p")] = "0x1"  # The kernel could read the path, so it has been unmapped since.
    arguments[0] += syntax.real_path(real)
    arguments += ["F_DUPFD"] * name.startswith("fcntl")
    return f"{name}({', '.join(arguments)}) = {outcome}\n".encode(), max(result, 0) * (verb == "fork")


def _started(path: bytes) -> bytes:
    if joined := re.fullmatch(rb"/dev/fd/(\d+)(?:/(.*))?", path, re.DOTALL):  # By the kernel.
        return f"execveat({int(joined[1])}, {syntax.quoted(joined[2] or b'')}) = 0\n".encode()
    return f"execve({syntax.quoted(path)}) = 0\n".encode()


def _split_path(words: bytes) -> tuple[bytes, bytes]:
    size = 8 * (words[7::8].index(0) + 1)
    return words[:size].strip(b"\0"), words[size:]


def _real_path(words: bytes) -> bytes:
    names = [name for name in words.split(b"\0") if name]
    return b"/" + b"/".join(reversed(names[:-1])) if names else b""


def _arguments(verb: str, kinds: str, numbers: list[int], paths: list[bytes], rest: bytes) -> Iterator[str]:
    unused = iter(paths)
    for kind in kinds.lower():
        if kind == "p":
            path = next(unused)
            yield syntax.quoted(path[: probes.PATH_MAX - 1]) + "..." * (len(path) >= probes.PATH_MAX)
        elif kind in "am":
            length, offset = numbers
            address = syntax.address(rest[offset:][: min(length, probes.ADDRESS_MAX)])
            if kind == "m":
                second = rest[8 * min(-(-(length + offset) // 8), probes.ADDRESS_WORDS) :]
                addresses = [address, syntax.address(second)] if second else [address]
                yield "[" + ", ".join(f"{{msg_hdr={{msg_name={each}}}}}" for each in addresses) + "]"
            else:
                yield f"{{msg_name={address}}}" if kinds.endswith("-") else f"{address}, {length}"
        elif verb == "fork":
            yield f"flags={syntax.clone_flags(numbers[0])}"
        elif kind == "-":
            yield "?"
        else:
            yield _SPELLINGS[kind](numbers.pop(0))


def _name(call: int) -> str:
    return probes.call_names().get(call) or f"syscall_{call & probes.COMPAT - 1:#x}"
