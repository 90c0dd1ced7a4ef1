"""Reading: each format beside the fastest Python reader for it, then scale, streams and start-up.

The peers are `stracetools` (from the `benchmark` extra) and `auparse`, audit's own C library (Debian's
python3-audit). A peer that is not installed is left out. `unm_stide` needs TRACECRF_DATA. A table's peer
is the library that reads its container, which only loads the cells.
"""

import csv
import gzip
import json
import sys
import tarfile
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq
from backports import zstd

from benchmarks.harness import TRACECRF, Row, best_time, data_folder, require, time_command, time_once
from tracecrf.datasets.loading import load_dataset
from tracecrf.readers.calls import TABLES
from tracecrf.readers.reading import read_traces
from tracecrf.readers.streaming import StreamReader

Calls = list[list[str]]
LINES = 1_000_000
STRACE_CALLS = [
    'openat(AT_FDCWD, "/usr/lib/x86_64-linux-gnu/libc.so.6", O_RDONLY|O_CLOEXEC) = 3',
    'read(3, "\\177ELF\\2\\1\\1\\3\\0\\0\\0\\0\\0\\0\\0\\0\\3\\0>\\0\\1\\0\\0\\0\\20t\\2\\0"..., 832) = 832',
    "mmap(NULL, 8192, PROT_READ|PROT_WRITE, MAP_PRIVATE|MAP_ANONYMOUS, -1, 0) = 0x7f1f9f10c000",
    'access("/etc/ld.so.preload", R_OK) = -1 ENOENT (No such file or directory)',
    "close(3)                          = 0",
]


def strace_lines() -> Iterator[str]:
    random = np.random.default_rng(0)
    for number, (pid, call) in enumerate(random.integers(0, [16, 5], (LINES, 2)).tolist()):
        yield f"{4000 + pid}  10:00:{number // 20_000:02}.{number % 20_000 * 50:06} {STRACE_CALLS[call]}\n"


def server_lines(pages: int | None) -> Iterator[str]:
    """A web server that opens a file in every fifth line: one of so many pages, or never the same."""
    numbers = np.random.default_rng(0).integers(0, pages, LINES // 5) if pages else np.arange(LINES // 5)
    for request, page in enumerate(numbers.tolist()):
        start = f"{4000 + request % 4} {1_700_000_000 + request / 1000:.6f}"
        yield f'{start} recvfrom(4, "GET /docs/page-{page}.html HTTP/1"..., 1024, 0, NULL, NULL) = 90\n'
        yield f'{start} openat(AT_FDCWD, "/var/www/html/docs/page-{page}.html", O_RDONLY|O_NONBLOCK) = 12\n'
        yield f'{start} newfstatat(12, "", {{st_mode=S_IFREG|0644, st_size=2460, ...}}, AT_EMPTY_PATH) = 0\n'
        yield f"{start} sendfile(4, 12, [0] => [2460], 2460) = 2460\n"
        yield f"{start} close(12)       = 0\n"


def audit_lines() -> Iterator[str]:
    random = np.random.default_rng(0)
    for serial, (pid, call) in enumerate(random.integers(0, [16, 12], (LINES // 2, 2)).tolist(), 1):
        stamp = f"msg=audit({1_700_000_000 + serial // 1000}.{serial % 1000:03}:{serial}):"
        yield (
            f"type=SYSCALL {stamp} arch=c000003e syscall={call} success=yes exit=0 a0=3 a1=7ffd42eb1590 a2=0 "
            f"a3=8 items=0 ppid=1 pid={4000 + pid} auid=1000 uid=0 gid=0 euid=0 suid=0 fsuid=0 egid=0 sgid=0 "
            'fsgid=0 tty=pts0 ses=1 comm="worker" exe="/usr/bin/worker" key="all"\n'
        )
        yield f"type=PROCTITLE {stamp} proctitle=2F7573722F62696E2F776F726B6572\n"


def write(path: Path, lines: Iterable[str]) -> Path:
    with path.open("w") as file:
        file.writelines(lines)
    return path


def by_process(calls: Iterable[tuple[object, str]]) -> Calls:
    traces = defaultdict(list)
    for process, call in calls:
        traces[process].append(call)
    return list(traces.values())


def plain_python(folder: Path) -> Calls:
    def parse(content: bytes) -> Calls:
        traces = defaultdict(list)
        for line in gzip.decompress(content).decode().splitlines():
            if fields := line.split():
                traces[fields[0]].append(fields[1])
        return list(traces.values())

    traces = parse((folder / "intrusion/stide-intrusion.gz").read_bytes())
    with tarfile.open(folder / "normal/stidetraces.tar.gz") as archive:
        for member in archive:
            if member.isfile():
                traces += parse(archive.extractfile(member).read())
    return traces


def with_stracetools(path: Path) -> Calls:
    from stracetools import StraceParser

    return by_process((event.pid, event.name) for event in StraceParser().parse_file(str(path)))


def with_auparse(path: Path) -> Calls:
    import auparse

    names = TABLES.load_reverse_arch_table("x86_64")
    parser, calls = auparse.AuParser(auparse.AUSOURCE_FILE, str(path)), []
    while parser.parse_next_event():
        if call := parser.find_field("syscall"):
            calls.append((parser.find_field("pid"), names[int(call)]))
    return by_process(calls)


def compare(work: str, path: Path, peer_name: str, peer: Callable[[Path], Calls] | None, unit: str) -> Row:
    with_lines = unit == "lines"  # The parsers of logs give times too; plain Python gives the calls alone.
    traces = read_traces(path, positions=with_lines)
    seconds = best_time(lambda: read_traces(path, positions=with_lines))
    count = sum(1 for _ in path.open("rb")) if with_lines else len(traces.calls)
    note = f"{count / seconds / 1e6:.1f}M {unit}/s"
    if peer is None:
        return Row(work, seconds, note=f"{note}; {peer_name} is not installed")
    peer_seconds, expected = time_once(lambda: peer(path))
    ours = Counter(tuple(traces[trace]) for trace in range(len(traces)))
    require(ours == Counter(map(tuple, expected)), f"{work}: {peer_name} read other traces")
    return Row(work, seconds, peer_name, peer_seconds, note)


def at_scale(work: str, path: Path, calls: int) -> Row:
    program = (
        "import sys, tracecrf\n"
        "sys.exit(len(tracecrf.read_traces(sys.argv[1], positions=False).calls) != int(sys.argv[2]))"
    )
    seconds, megabytes = time_command(sys.executable, "-c", program, path, str(calls))
    note = f"{calls:,} calls in {path.stat().st_size >> 20:,} MiB; peak {megabytes:,.0f} MB; with start-up"
    path.unlink()
    return Row(work, seconds, note=note)


def with_objects(work: str, path: Path, distinct: int) -> Row:
    require(len(read_traces(path).object_table) == 1 + distinct, f"{work}: other objects were read")
    seconds = best_time(partial(read_traces, path))
    without = best_time(partial(read_traces, path, arguments=False))
    _, megabytes = time_command(
        sys.executable, "-c", "import sys, tracecrf; tracecrf.read_traces(sys.argv[1])", path
    )
    note = f"{LINES / seconds / 1e6:.1f}M lines/s; {distinct:,} objects; peak {megabytes:,.0f} MB"
    return Row(work, seconds, "arguments=False", without, note)


def chain_of_forks(folder: Path) -> Row:
    def seconds(length: int) -> float:
        lines = (f"{pid} fork() = {pid + 1}\n{pid} +++ exited with 0 +++\n" for pid in range(1, length))
        return best_time(partial(read_traces, write(folder / "forks.strace", lines)))

    return Row("A chain of 50,000 forks", seconds(50_000), "a chain of 5,000", seconds(5_000))


def stream(path: Path) -> Row:
    def follow() -> None:
        reader, calls = StreamReader(path.name), 0
        with path.open("rb") as file:
            while block := file.read(1 << 16):
                calls += len(reader.feed(block).traces.calls)
        require(calls + len(reader.close().traces.calls) == LINES, "the stream lost calls")

    seconds = best_time(follow)
    return Row("strace as a stream, 64 KiB at a time", seconds, note=f"{LINES / seconds / 1e6:.1f}M calls/s")


def write_tables(folder: Path) -> Iterator[tuple[str, Path, str, Callable[[Path], object]]]:
    """Each table, and how the library that reads its container loads it, on one thread as we do."""
    random = np.random.default_rng(0)
    names = np.array(list(TABLES.load_reverse_arch_table("x86_64").values())[:40])
    pids = 4000 + random.integers(0, 16, LINES)
    calls = pa.table(
        {
            "timestamp": 1.7e9 + np.arange(LINES) / 1024,
            "pid": pids,
            "comm": np.full(LINES, "worker"),
            "syscall": names[random.integers(0, 40, LINES)],
            "args": np.char.add("fd=3 buf=0x7ffd", random.integers(0, 10**6, LINES).astype(str)),
            "label": np.where(pids == 4000, "attack", "normal"),
        }
    )
    sequences = [" ".join(map(str, row)) for row in random.integers(0, 300, (LINES // 100, 500)).tolist()]
    traces = pa.table({"sequence": sequences, "label": random.integers(0, 2, len(sequences))})

    def with_arrow(path: Path) -> object:
        return arrow_csv.read_csv(path, arrow_csv.ReadOptions(use_threads=False))

    def with_parquet(path: Path) -> object:
        return pq.read_table(path, use_threads=False)

    def with_openpyxl(path: Path) -> object:
        return list(openpyxl.load_workbook(path, read_only=True).active.values)

    arrow_csv.write_csv(calls, path := folder / "calls.csv", arrow_csv.WriteOptions(quoting_style="none"))
    yield "CSV, 1M calls", path, "pyarrow.csv", with_arrow
    (packed := folder / "calls.csv.zst").write_bytes(zstd.compress(path.read_bytes()))
    yield "CSV under zstd, 1M calls", packed, "pyarrow.csv", with_arrow
    pq.write_table(calls, path := folder / "calls.parquet")
    yield "Parquet, 1M calls", path, "pyarrow.parquet", with_parquet
    path = write(folder / "calls.jsonl", (f"{json.dumps(row)}\n" for row in calls[: LINES // 5].to_pylist()))
    yield "JSON Lines, 200,000 calls", path, "json", lambda path: list(map(json.loads, path.open()))
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in [calls.column_names, *(list(row.values()) for row in calls[: LINES // 50].to_pylist())]:
        sheet.append(row)
    book.save(path := folder / "calls.xlsx")
    yield "xlsx, 20,000 calls", path, "openpyxl", with_openpyxl
    arrow_csv.write_csv(traces, path := folder / "traces.csv")
    yield "CSV, 10,000 traces of 500 calls", path, "csv", lambda path: list(csv.reader(path.open()))
    pq.write_table(traces, path := folder / "traces.parquet")
    yield "Parquet, 10,000 traces of 500 calls", path, "pyarrow.parquet", with_parquet


def tables(folder: Path) -> Iterator[Row]:
    for work, path, library, load in write_tables(folder):
        calls = len(read_traces(path).calls)
        seconds = best_time(partial(read_traces, path, positions=False))
        yield Row(
            work, seconds, library, best_time(partial(load, path)), f"{calls / seconds / 1e6:.2f}M calls/s"
        )


def run(device: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        log, audit = write(folder / "a.strace", strace_lines()), write(folder / "audit.log", audit_lines())
        small = write(folder / "small.strace", islice(strace_lines(), 200))
        read_traces(log, audit, write(folder / "warm.int", ["1 2\n"] * 100_000))
        seconds, _ = time_command(TRACECRF, "inspect", small)
        yield Row("inspect, 200 lines", seconds, note="with start-up")

        tiny = (f"{pid} {pid % 7}\n{pid} {pid % 11}\n{pid} 1\n" for pid in range(1_000_000))
        yield at_scale("A million traces of three calls", write(folder / "tiny.int", tiny), 3_000_000)
        calls = np.random.default_rng(0).integers(0, 300, 10_000).tolist()
        row = " ".join(map(str, calls)) + " "
        read_traces(write(folder / "warm.txt", [row] * 10))
        yield at_scale("One trace of 10M calls", write(folder / "long.txt", [row] * 1000), 10_000_000)
        template = "".join(f"@ {call}\n" for call in calls)
        tenfold = (template.replace("@", str(pid)) for pid in range(15_800))
        yield at_scale("Ten times the paper's calls", write(folder / "tenfold.int", tenfold), 158_000_000)
        copies = (2 << 30) // log.stat().st_size + 1
        huge = write(folder / "huge.strace", (line for _ in range(copies) for line in log.open()))
        yield at_scale("A 2 GB strace log", huge, copies * LINES)

        for work, path, peer_name, peer in [
            ("strace -f -tt, 1M lines", log, "stracetools", with_stracetools),
            ("Audit log, 1M lines", audit, "auparse", with_auparse),
        ]:
            yield compare(work, path, peer_name, peer if find_spec(peer_name) else None, "lines")
        yield with_objects("strace's objects, 1M lines", log, 1)
        for work, pages in [("A web server's pages", 2000), ("Objects that never repeat", None)]:
            path = write(folder / "server.strace", server_lines(pages))
            yield with_objects(f"{work}, 1M lines", path, pages or LINES // 5)
        yield chain_of_forks(folder)
        yield stream(log)
        yield from tables(folder)
    cold = compare("unm_stide, uncached", data_folder() / "unm_stide", "plain Python", plain_python, "calls")
    yield cold
    load_dataset("unm_stide")
    from_disk = best_time(lambda: (load_dataset("sample"), load_dataset("unm_stide")))
    yield replace(cold, work="unm_stide, cached", seconds=from_disk, note="")
