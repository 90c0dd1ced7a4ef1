"""The kernel's records, made up here, so that their decoding is tested where there are no tracepoints."""

import platform
import struct

import numpy as np
import pytest

from tracecrf.capture import probes
from tracecrf.capture.decoding import Decoder
from tracecrf.readers.streaming import StreamReader

pytestmark = pytest.mark.skipif(platform.machine() not in probes.MACHINES, reason="needs x86-64 or arm64")
CPUS, START = 3, 5 * probes.TIME_MASK - 2000


def words_of(time, path, slots):
    """Thread 7 opens the path, or fails to read. `slots` has the CPU's recent paths, of which few fit."""
    numbers = {name: number for number, name in probes.call_names().items() if number < probes.COMPAT}
    head = 7 << probes.THREAD_SHIFT | time & probes.TIME_MASK
    if not path:
        return [head | numbers["read"] << probes.CALL_SHIFT | 11 << probes.ERROR_SHIFT]
    head |= 1 << 63 | (slot := len(path) % 4) << probes.SLOT_SHIFT
    if slot and slots.get(slot) == path:
        return [head]
    slots[slot], padded = path, bytes(time % 8) + path
    body = struct.pack("<iIii", 3, numbers["openat"], 0, -100) + padded + bytes(8 - len(padded) % 8)
    return [head | len(body) // 8 << probes.ERROR_SHIFT, *memoryview(body).cast("Q")]


def printed(paths, random):
    """A thread hops between CPUs. Each CPU's lines are in order, but bpftrace reads the CPUs in any."""
    logs, counts, lines = [[] for _ in range(CPUS)], [0] * CPUS, [[] for _ in range(CPUS)]
    slots = [{} for _ in range(CPUS)]

    def flush(cpu, time):
        log, logs[cpu] = logs[cpu], []
        for at in range(0, len(log) or 1, probes.LINE_WORDS):
            digits = "".join(f"{word:016x}" for word in log[at : at + probes.LINE_WORDS])
            lines[cpu].append(f"{cpu} {time} {counts[cpu]} {len(log)} {at} {digits}\n".encode())

    for number, path in enumerate(paths):
        cpu, time = random.integers(CPUS), START + 13 * number
        logs[cpu] += words_of(time, path, slots[cpu])
        counts[cpu] += 1
        if random.random() < 0.1:
            flush(random.integers(CPUS), time + 1)
    for cpu in [*range(CPUS)] * 2:
        flush(cpu, START + 10**5)
    turns = random.permutation([cpu for cpu in range(CPUS) for _ in lines[cpu]])
    return [lines[cpu].pop(0) for cpu in turns]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("loss", [0, 0.1])
def test_calls_come_in_order_and_each_is_either_whole_or_counted_as_lost(seed, loss):
    random = np.random.default_rng(seed)
    names = [random.bytes(random.integers(300)).translate(None, b"\0/") for _ in range(300)]
    paths = [b"/%d%s" % (number, name) * (number % 3 > 0) for number, name in enumerate(names)]
    paths = [path for path in paths for _ in range(random.integers(1, 6))]
    lines = [line for line in printed(paths, random) if line.endswith(b" \n") or random.random() >= loss]
    data, decoder = b"Lost 3 events\n".join(lines), Decoder(range(CPUS))
    pieces = np.split(np.frombuffer(data, np.uint8), np.sort(random.integers(len(data), size=30)))
    traces = (
        StreamReader("log", format="strace").feed(b"".join(decoder.feed(bytes(p)) for p in pieces)).traces
    )

    found = [traces.object_table[each].name.encode(errors="surrogateescape") for each in traces.objects]
    remaining = iter(paths)
    assert all(path in remaining for path in found)
    assert (len(found) + decoder.lost, bool(decoder.lost)) == (len(paths), bool(loss))
    assert [traces.error_names[error] for error in traces.errors] == ["EAGAIN" * (not path) for path in found]
