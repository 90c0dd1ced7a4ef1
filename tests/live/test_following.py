"""A log is rotated in every way while `watch` is not looking."""

import bz2
import gzip
import lzma
import os
import shutil
import sys
from itertools import count
from pathlib import Path

import pytest
from backports import zstd

from tracecrf.capture.chunks import IDLE, NEW_FILE, Gap
from tracecrf.live.feeds import from_file


class Log:
    """A log that has been read up to its end, beside an old part that is none of our business."""

    def __init__(self, folder, text):
        self.path = folder / "app.log"
        self.part(".1").write_text("old\n")
        os.utime(self.part(".1"), (1e9, 1e9))
        self.path.write_text(text)
        os.utime(self.path, (1.1e9, 1.1e9))  # The clock of files may tick too slowly for a test.
        feed = from_file(str(self.path))
        self.chunks, self.stop = feed.chunks, feed.stop
        assert self.read() == text

    def part(self, suffix):
        return Path(f"{self.path}{suffix}")

    def write(self, text):
        with self.path.open("a") as file:
            file.write(text)

    def rotate(self, copy=False, pack=False):
        for number in range(5, 0, -1):
            for packing in ("", ".gz"):
                if (part := self.part(f".{number}{packing}")).exists():
                    part.rename(self.part(f".{number + 1}{packing}"))
        (shutil.copy if copy else os.rename)(self.path, self.part(".1"))
        self.path.write_text("")
        if pack:
            self.part(".1.gz").write_bytes(gzip.compress(self.part(".1").read_bytes()))
            shutil.copystat(self.part(".1"), self.part(".1.gz"))
            self.part(".1").unlink()

    def read(self):
        """Until nothing is waiting, with | where a file starts and ? for a gap."""
        return "".join(
            "|" if chunk is NEW_FILE else "?" if isinstance(chunk, Gap) else chunk.decode()
            for chunk in iter(lambda: next(self.chunks, IDLE), IDLE)
        )


@pytest.fixture
def log(tmp_path):
    log = Log(tmp_path, "one\n")
    yield log
    log.chunks.close()


def test_a_renamed_log_is_read_until_its_writer_moves_on(log):
    with log.path.open("a") as old:
        log.rotate()
        assert log.read() == ""
        old.write("late\n")
    log.write("two\n")
    assert log.read() == "late\n|two\n"
    log.write("last\n")
    log.stop.set()
    assert log.read() == "last\n"


@pytest.mark.parametrize("stopped", [False, True])
@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("last", ["", "five\n"])
def test_every_part_is_read_once_and_in_order(log, copy, pack, stopped, last):
    for text in ("two\n", "three\n", "four\n"):
        log.write(text)
        log.rotate(copy, pack)
    log.write(last)
    if stopped:
        log.stop.set()
    assert log.read().rstrip("|") == f"two\n|three\n|four\n|{last}".rstrip("|")
    log.write("six\n")
    assert log.read().lstrip("|") == ("" if stopped else "six\n")


@pytest.mark.parametrize("names", ["app.log-2024013{}", "app.2024-01-3{}.log", "app.log.1{}"])
def test_parts_may_be_dated_or_count_upwards(log, names):
    for day, text in enumerate(["two\n", "three\n"]):
        log.write(text)
        os.utime(log.path, (4e9 + day, 4e9 + day))
        log.path.rename(log.path.with_name(names.format(day)))
    log.write("four\n")
    assert log.read().replace("?", "") == "two\n|three\n|four\n"


def test_an_empty_log_that_is_filled_copied_and_truncated_is_read(tmp_path):
    log = Log(tmp_path, "")
    log.write("two\n")
    log.rotate(copy=True)
    log.write("three\n")
    assert log.read() == "|two\n|three\n"


def test_parts_may_lie_in_another_folder(log):
    (old := log.path.with_name("old")).mkdir()
    for number, text in [(2, "two\n"), (1, "three\n")]:
        log.write(text)
        log.path.rename(old / f"app.log.{number}")
    log.write("four\n")
    assert log.read() == "two\n|three\n|four\n"


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("listing", range(2))
def test_a_log_may_be_rotated_again_while_its_parts_are_listed(log, monkeypatch, copy, listing):
    listings, iterdir = count(), Path.iterdir

    def list_folder(folder):
        yield from iterdir(folder)
        if next(listings) == listing:
            log.rotate(copy)
            log.write("four\n")

    monkeypatch.setattr(Path, "iterdir", list_folder)
    log.write("two\n")
    log.rotate(copy)
    log.write("three\n")
    assert log.read().replace("||", "|") == "two\n|three\n|four\n"


def test_a_truncation_with_no_copy_is_a_gap(log):
    log.path.write_text("cut and longer\n")
    assert log.read() == "?|cut and longer\n"


@pytest.mark.parametrize(("gone", "rest"), [(".1", "two\n?|"), (".2", "two\n?|three\n|")])
def test_a_part_that_is_gone_is_a_gap(log, gone, rest):
    for text in ("two\n", "three\n"):
        log.write(text)
        os.utime(log.path, (4e9 + len(text), 4e9 + len(text)))
        log.rotate()
    log.part(gone).unlink()
    log.stop.set()
    assert log.read() == rest


@pytest.mark.parametrize(("suffix", "module"), [(".zst", zstd), (".xz", lzma), (".bz2", bz2)])
def test_a_part_is_unpacked_however_it_was_compressed(log, suffix, module):
    log.rotate()
    log.write("two\n")
    log.rotate()
    log.part(f".1{suffix}").write_bytes(module.compress(b"two\n"))
    log.part(".1").unlink()
    assert log.read() == "|two\n|"


def test_a_damaged_part_is_a_gap(log):
    log.rotate()
    log.write("two\n")
    log.rotate(pack=True)
    log.part(".1.gz").write_bytes(b"\x1f\x8b\x08")
    assert log.read() == "|?|"


@pytest.mark.parametrize(("seconds_per_look", "text"), [(0, "|two\n"), (60, "?|two\n")])
def test_a_log_that_was_moved_away_is_a_gap_only_if_we_lagged(log, monkeypatch, seconds_per_look, text):
    clock = count(0, seconds_per_look)
    monkeypatch.setattr("time.monotonic", lambda: next(clock))
    assert log.read() == ""
    log.path.unlink()
    log.write("two\n")
    assert log.read() == text


def test_a_successor_that_cannot_be_read_is_a_gap(log):
    log.rotate()
    log.path.unlink()
    log.path.symlink_to(log.path)
    log.stop.set()
    assert log.read() == "?"


def test_what_waits_in_a_pipe_is_read_after_a_stop(monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "wb", 0) as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)
        pipe.write(b"waiting\n")
        (feed := from_file("-")).stop.set()
        assert b"".join(feed.chunks) == b"waiting\n"


def test_a_stop_in_a_file_on_standard_input_is_a_gap(tmp_path, monkeypatch):
    (tmp_path / "log").write_bytes(b"\n" * 3_000_000)
    with (tmp_path / "log").open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        (feed := from_file("-")).stop.set()
        assert isinstance(list(feed.chunks)[-1], Gap)
