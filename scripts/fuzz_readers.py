"""Feeds the readers damaged logs and archives, under caps on time and memory.

Nothing but `TracecrfError` may be raised, no argument may be repeated, and a stream cut at random must give
what the file gives. Interpreted scanners turn a read out of bounds into an exception.
"""

import argparse
import bz2
import csv
import gzip
import io
import lzma
import math
import random
import resource
import signal
import tarfile
import tempfile
import time
import warnings
import zipfile
from collections import Counter
from itertools import count
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from backports import zstd

from tracecrf import TracecrfError, Traces, read_traces
from tracecrf.readers.pipeline.scanning import Scanner
from tracecrf.readers.streaming import StreamReader

SAMPLES = {
    path.name: path.read_bytes() for path in (Path(__file__).parents[1] / "tests/readers/logs").iterdir()
}
TOKENS = [
    b"\n",
    b"\r",
    b"\0",
    b"\xff",
    b'"',
    b" ",
    b",",
    b"#",
    b"-",
    b"9" * 18,
    b"9" * 25,
    b"(",
    b") = ",
    b":",
]
SECONDS_PER_CASE = 60
MEMORY_CAP = 4 << 30


def damage(content: bytes, chance: random.Random) -> bytes:
    data = bytearray(content)
    for _ in range(chance.choice([0, 1, 1, 2, 5, 20])):
        at, size = chance.randint(0, len(data)), chance.choice([1, 1, 3, 10, 100])
        donor = chance.choice([content, content, SAMPLES[chance.choice(sorted(SAMPLES))]])
        start = chance.randrange(len(donor))
        patch = chance.choice(
            [b"", chance.randbytes(size), chance.choice(TOKENS), donor[start : start + size]]
        )
        data[at : at + chance.choice([0, len(patch), size])] = patch
    return bytes(data[: chance.randint(0, len(data))] if chance.random() < 0.2 else data)


def as_table(chance: random.Random) -> bytes:
    """One of the CSV samples, as Parquet or as a workbook."""
    names, *rows = csv.reader(io.StringIO(SAMPLES[chance.choice(["table.csv", "rows.csv"])].decode()))
    buffer = io.BytesIO()
    if chance.random() < 0.7:
        table = pa.table(list(map(list, zip(*rows, strict=True))), names)
        pq.write_table(table, buffer, compression=chance.choice(["none", "snappy"]))
        return buffer.getvalue()
    book, parts = openpyxl.Workbook(), io.BytesIO()
    for row in [names, *rows]:
        book.active.append(row)
    book.save(parts)
    # Damage to the zip itself would only ever fail its checksums.
    with zipfile.ZipFile(parts) as saved, zipfile.ZipFile(buffer, "w") as damaged:
        for name in saved.namelist():
            if not name.startswith("docProps"):  # They hold the time of saving.
                part = saved.read(name)
                damaged.writestr(
                    zipfile.ZipInfo(name), damage(part, chance) if chance.random() < 0.2 else part
                )
    return buffer.getvalue()


def pack(content: bytes, chance: random.Random) -> bytes:
    buffer = io.BytesIO()
    match chance.choice(["zip", "tar", "compress", "table"]):
        case "zip":
            with zipfile.ZipFile(buffer, "w") as archive:
                method = chance.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
                archive.writestr(zipfile.ZipInfo("log"), content, method)
        case "tar":
            with tarfile.open(fileobj=buffer, mode="w") as archive:
                member = tarfile.TarInfo(chance.choice(["log", "é" * 80]))
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        case "table":
            return as_table(chance)
        case _:
            return chance.choice(
                [lambda data: gzip.compress(data, mtime=0), bz2.compress, lzma.compress, zstd.compress]
            )(content)
    return buffer.getvalue()


def calls_of(traces: Traces, trace: int) -> list[tuple[object, ...]]:
    calls, program = [], traces.process_table[trace].program if traces.process_table else ""
    for at in range(traces.offsets[trace], traces.offsets[trace + 1]):
        error = "" if traces.errors is None else traces.error_names[traces.errors[at]]
        found = traces.object_table[0 if traces.objects is None else traces.objects[at]]
        # Until a log names its first object, a stream cannot tell a hidden one from a log without any.
        shown = found if found.name else traces.object_table[0]
        time = "nan" if traces.times is None else str(traces.times[at])
        calls.append((traces.vocabulary[traces.calls[at]], error, traces.lines[at], time, shown, program))
        program = found.name if found.action == "run" and not error else program
    return calls


def check_stream(content: bytes, path: Path, expected: Traces, chance: random.Random) -> None:
    reader, pieces, at = StreamReader(str(path)), [], 0
    longest = chance.choice([8, 60, 600])
    while at < len(content):
        size = chance.randint(0, longest)
        pieces.append(reader.feed(content[at : at + size]))
        at += size
    pieces.append(reader.close())
    found, names, ended, vocabulary = {}, {}, set(), ()
    for piece in pieces:
        assert piece.traces.vocabulary[: len(vocabulary)] == vocabulary
        assert ended.isdisjoint(piece.ids.tolist())
        vocabulary = piece.traces.vocabulary
        for trace, serial in enumerate(piece.ids.tolist()):
            found.setdefault(serial, []).extend(calls_of(piece.traces, trace))
            names[serial] = piece.traces.processes[trace]
        ended.update(piece.ended.tolist())
    assert ended == set(found)
    assert [found[serial] for serial in sorted(found)] == [
        calls_of(expected, n) for n in range(len(expected))
    ]
    # A stream may not have learnt yet the PID of strace's first process.
    assert all(
        names[serial] in (name, "") for serial, name in zip(sorted(found), expected.processes, strict=True)
    )
    assert reader.skipped == expected.skipped


def try_case(name: str, seed: int, folder: Path) -> str:
    chance = random.Random(f"{name} {seed}")
    content, packed = SAMPLES[name] * chance.choice([1, 1, 3]), chance.random() < 0.25
    for _ in range(chance.randint(1, 2) if packed else 0):
        content = pack(content, chance)
    content = damage(content, chance)
    if not packed and chance.random() < 0.1:
        content = content.decode("latin-1").replace("\n", "\r\n").encode("utf-16")
    path = folder / "case"
    path.write_bytes(content)
    errors: list[TracecrfError] = []
    traces = read_traces(path, on_error=errors.append)
    assert errors or len(traces)
    assert not any(
        "SECRET" in text for text in [*map(str, errors), *(skip.reason for skip in traces.skipped)]
    )
    if errors:
        return "refused"
    if not packed:
        check_stream(content, path, traces, chance)
    return "read"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument(
        "--compiled", action="store_true", help="use machine code for scanners, and Arrow for columns"
    )
    arguments = parser.parse_args()
    Scanner.patience = 0 if arguments.compiled else math.inf
    warnings.simplefilter("error", RuntimeWarning)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    outcomes: Counter[str] = Counter()
    deadline = time.monotonic() + arguments.seconds
    with tempfile.TemporaryDirectory() as folder:
        for seed in count(arguments.seed):
            for name in sorted(SAMPLES):
                signal.alarm(SECONDS_PER_CASE)
                try:
                    outcomes[try_case(name, seed, Path(folder))] += 1
                except Exception as error:
                    error.add_note(f"while fuzzing {name}; repeat with --seed {seed}")
                    raise
            if time.monotonic() > deadline:
                break
    print(f"{outcomes.total():,} cases, no fault: {dict(outcomes)}")


if __name__ == "__main__":
    main()
