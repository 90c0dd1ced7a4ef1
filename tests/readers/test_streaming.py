import runpy
import tracemalloc
from pathlib import Path

import pytest

from tracecrf.readers.streaming import StreamReader

FUZZER = runpy.run_path(str(Path(__file__).parents[2] / "scripts/fuzz_readers.py"))


@pytest.mark.parametrize("name", sorted(FUZZER["SAMPLES"]))
def test_any_cuts_give_the_files_traces_and_damage_gives_no_traceback(name, engine, tmp_path):
    outcomes = [FUZZER["try_case"](name, seed, tmp_path) for seed in range(10)]
    assert "read" in outcomes


def test_calls_come_out_as_their_lines_do(spell):
    reader = StreamReader("live")
    first = reader.feed(b"7 1700000000.1 getpid() = 7\n8 1700000000.2 read(0, <unfinished ...>\n7 17000")
    assert (spell(first.traces), first.ids.tolist()) == (["7: getpid"], [0])
    assert first.traces.sources[0].kind == "strace"
    assert len(reader.flush().traces) == 0
    second = reader.feed(b"00000.3 exit_group(0) = ?\n8 1700000000.4 <... read resumed>) = -1 EINTR (x)\n")
    assert dict(zip(second.ids.tolist(), spell(second.traces), strict=True)) == {
        0: "7: exit_group",
        1: "8: read!EINTR",
    }
    assert second.ended.tolist() == [0]
    assert reader.close().ended.tolist() == [1]


def test_flush_releases_what_waits_for_order_or_for_a_format(logs, spell):
    audit = StreamReader("audit")
    assert len(audit.feed((logs / "interpreted.audit").read_bytes()).traces) == 0
    assert len(audit.flush().traces.calls) == 3
    pairs = StreamReader("pairs")
    pairs.feed(b"12 5\n")
    assert spell(pairs.flush().traces) == ["12: 5"]


def test_a_process_runs_on_in_a_new_file(spell):
    reader = StreamReader("live")
    reader.feed(b"7 getpid() = 7\n7 read(3, ")
    reader.restart()
    piece = reader.feed(b"\0\0\0\0\x007 close(3) = 0\n")
    assert (spell(piece.traces), piece.ids.tolist(), piece.traces.lines.tolist()) == (["7: close"], [0], [1])
    assert [(skip.reason, skip.lines) for skip in reader.skipped] == [("cut off", (2,))]


def test_a_forgotten_process_starts_a_new_trace():
    reader = StreamReader("live", format="unm")
    assert reader.feed(b"7 1\n8 1\n").ids.tolist() == [0, 1]
    reader.forget([0])
    assert reader.feed(b"7 2\n8 2\n").ids.tolist() == [2, 1]


@pytest.mark.parametrize("pid", ["{} ", "[pid {}] "])
def test_ended_processes_leave_nothing_behind(pid):
    reader = StreamReader("live")
    life = '@openat(AT_FDCWD, "/tmp/#", O_RDWR) = 3\n@exit_group(0) = ?\n@+++ exited with 0 +++\n'

    def memory_after(first):
        lives = (life.replace("@", pid.format(n)).replace("#", str(n)) for n in range(first, first + 500))
        reader.feed("".join(lives).encode())
        return tracemalloc.get_traced_memory()[0]

    for first in range(2, 5002, 500):
        memory_after(first)
    tracemalloc.start()
    try:
        sizes = [memory_after(first) for first in range(10_000, 20_000, 500)]
    finally:
        tracemalloc.stop()
    # Python's own caches add up to 60 kB. A leak would add 50 bytes or more for each of 6,000 processes.
    assert max(sizes[-4:]) - max(sizes[:8]) < 150_000
