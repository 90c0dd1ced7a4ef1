import bz2
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from backports import zstd

from tracecrf import TracecrfError, read_traces
from tracecrf.readers.files.finding import list_files
from tracecrf.readers.summary import describe_skipped, inspect

PAIRS = b"1000 5\n1000 6\n"


def tar_of(members, format=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def zip_of(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def test_folders_globs_and_odd_names_read_each_file_once(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "é a=b,[c]"
    fill(folder, {"b.int": PAIRS, "a.int": PAIRS, "deep/c.int": PAIRS})
    (folder / "deep/loop").symlink_to(folder)
    paths = ["~/é a=b,[c]", folder / "a.int", tmp_path / "*/b.*"]
    files = [folder / "a.int", folder / "b.int", folder / "deep/c.int"]
    assert list_files(*paths) == files
    assert read_traces(*paths).names == [f"{file}:1000" for file in files]


def test_nested_archives(tmp_path):
    inner = zip_of({"x/b.bz2": bz2.compress(PAIRS), "x/a.xz": lzma.compress(PAIRS), "__MACOSX/x/a": b"\0"})
    twice = gzip.compress(PAIRS[:9]) + gzip.compress(PAIRS[9:]) + bytes(10)
    fill(
        tmp_path,
        {
            "all.tgz": gzip.compress(
                tar_of(
                    {
                        "./in.zip": inner,
                        "c.gz": twice,
                        "d": zstd.compress(PAIRS[:9]) + zstd.compress(PAIRS[9:]),
                    }
                )
            )
        },
    )
    traces = read_traces(tmp_path / "all.tgz")
    members = ["in.zip/x/a.xz", "in.zip/x/b.bz2", "c.gz", "d"]
    assert traces.names == [f"{tmp_path}/all.tgz/{member}:1000" for member in members]
    assert traces.lengths.tolist() == [2, 2, 2, 2]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_in_each_kind_of_tar(format, read):
    members = {f"{'ü' * 40}/{'n' * 90}": PAIRS * 100, "short": PAIRS}
    traces = read(tar_of(members, format))
    assert [source.path.partition("/capture/")[2] for source in traces.sources] == list(members)
    assert traces.lengths.tolist() == [200, 2]


TAR = tar_of({"a": PAIRS, "b": PAIRS})


@pytest.mark.parametrize(
    ("content", "calls_saved"),
    [
        (gzip.compress(PAIRS)[:-4], 2),
        (gzip.compress(PAIRS)[:12], 0),
        (gzip.compress(TAR)[:-2], 4),
        (zstd.compress(PAIRS)[:7], 0),
        (TAR[:1024], 2),
        (TAR[:1549], 3),
        (TAR[:1030] + b"x" + TAR[1031:], 2),
        (zip_of({"a": PAIRS})[:-30], 0),
    ],
    ids=["gzip trailer", "gzip data", "tgz trailer", "zstd", "tar end", "tar member", "tar header", "zip"],
)
def test_a_broken_archive_is_an_error_and_keeps_what_came_before(content, calls_saved, read):
    with pytest.raises(TracecrfError, match="damaged or cut off"):
        read(content)
    errors = []
    assert len(read(content, on_error=errors.append).calls) == calls_saved
    assert errors


def test_limits(read, near_the_limit):
    nested = PAIRS
    for _ in range(8):
        nested = gzip.compress(nested)
    assert len(read(nested)) == 1
    with pytest.raises(TracecrfError, match="nested more than 8"):
        read(gzip.compress(nested))
    with pytest.raises(TracecrfError, match="different calls"):
        read(" ".join(map(str, range(70_000))))
    assert len(read(near_the_limit(PAIRS))) == 1
    with pytest.raises(TracecrfError, match="unpacks to more than the limit of 1,024 MiB"):
        read(near_the_limit(bz2.compress(PAIRS * 100_000)))
    for start in (PAIRS * 4, b'{"call": "'):
        with pytest.raises(TracecrfError, match="line is longer than the limit of 64 MiB"):
            read(start + b"1" * (65 << 20))


def test_clutter_is_harmless_and_other_files_are_not(tmp_path, logs):
    clutter = {"README.md": PAIRS, ".DS_Store": b"\0\0\0\1Bud1", "run.json": b"{}", "run.res": b"a,b\n"}
    fill(tmp_path, {**clutter, "run.sc": (logs / "lid.sc").read_bytes(), "other.log": b"Server started.\n"})
    traces = read_traces(tmp_path)
    assert len(traces) == 2
    assert [Path(skip.path).name for skip in traces.skipped if skip.lost_calls] == ["other.log"]
    assert len(read_traces(tmp_path / ".DS_Store", tmp_path / "run.sc")) == 2
    with pytest.raises(TracecrfError, match="not a capture"):
        read_traces(tmp_path / ".DS_Store")


@pytest.mark.parametrize("name", ["notes.txt", "README", "attack.md", "._log"])
def test_a_capture_is_read_whatever_it_is_called(name, tmp_path):
    fill(tmp_path, {"good": PAIRS, f"log/{name}": b"7 getpid() = 7\n", f"pairs/{name}": PAIRS})
    for path in (f"log/{name}", "log", f"pairs/{name}"):
        assert len(read_traces(tmp_path / "good", tmp_path / path)) == 2


def test_a_readme_that_quotes_a_log_is_no_capture(tmp_path):
    fill(
        tmp_path,
        {"good": PAIRS, "README.md": b"It prints:\n7 getpid() = 7\nand stops.\n", "notes": b"Ask the lab.\n"},
    )
    for traces in (read_traces(tmp_path), read_traces(*tmp_path.iterdir())):
        assert (len(traces), [skip.lost_calls for skip in traces.skipped]) == (1, [False, False])


def test_the_order_of_files_is_not_that_of_the_disk(tmp_path, monkeypatch):
    fill(tmp_path, dict.fromkeys(["b", "B", "a10", "a9", "d/x", "c/y"], PAIRS))
    listings = [list_files(tmp_path), list_files(tmp_path / "**/*")]
    scandir = os.scandir

    class Backwards(list):
        __enter__, __exit__ = (lambda self: self), (lambda *_: None)

    monkeypatch.setattr(os, "scandir", lambda path: Backwards(reversed(list(scandir(path)))))
    assert [list_files(tmp_path), list_files(tmp_path / "**/*")] == listings
    assert [path.name for path in listings[0]] == ["B", "a10", "a9", "b", "y", "x"]


def test_each_bad_path_goes_to_the_handler_once(tmp_path):
    fill(tmp_path, {"good": PAIRS, "empty": b"", "prose": b"Hello there.\n", "hollow/README": b"Hi"})
    bad = [tmp_path / name for name in ["missing", "*.none", "empty", "prose", "hollow"]]
    errors = []
    assert len(read_traces(*bad, tmp_path / "good", on_error=errors.append)) == 1
    assert [str(error).partition(": ")[0] for error in errors] == list(map(str, bad))
    assert len(read_traces(*bad, on_error=errors.append)) == 0
    for path in bad:
        with pytest.raises(TracecrfError):
            read_traces(tmp_path / "good", path)


def test_a_process_runs_on_through_rotated_audit_logs(tmp_path, logs, spell):
    lines = (logs / "raw.audit").read_bytes().splitlines(keepends=True)
    parts = {"audit.log.10.gz": gzip.compress(lines[0]), "audit.log.2": b"".join(lines[1:5])}
    fill(tmp_path, {**parts, "audit.log": b"".join(lines[5:])})
    traces = read_traces(tmp_path)
    assert spell(traces) == spell(read_traces(logs / "raw.audit"))
    assert {source.capture for source in traces.sources} == {f"{tmp_path}/audit.log"}


def test_numbered_runs_are_not_one_capture(tmp_path):
    fill(tmp_path, dict.fromkeys(["run.1", "run.2", "ff.300", "ff.301"], b"getpid() = 1\n"))
    traces = read_traces(tmp_path)
    assert [Path(source.capture).name for source in traces.sources] == ["ff", "ff", "run.1", "run.2"]
    assert traces.processes == ["300", "301", "", ""]


def test_inspect(tmp_path, capsys):
    fill(tmp_path, {"a\x1b[2J": PAIRS + b"?\n" * 7 + PAIRS.replace(b"1000", b"7")})
    inspect([str(tmp_path)], architecture=None, as_json=True)
    facts = json.loads(capsys.readouterr().out)
    assert [facts[key] for key in ("traces", "calls", "distinct_traces", "skipped_lines")] == [2, 4, 1, 7]
    inspect([str(tmp_path)], architecture="i386", as_json=False)
    shown = capsys.readouterr().out
    [skipped] = describe_skipped(read_traces(tmp_path).skipped)
    assert skipped.endswith("a\\x1b[2J: skipped lines 3, 4, 5, 6, 7 and 2 more: damaged")
    assert all(part in shown for part in ["unm (1 file)", "2 (1 distinct)", "close", skipped])


def test_small_input_loads_no_large_library(logs):
    program = "import sys, tracecrf; tracecrf.read_traces(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program, logs], text=True).split()
    assert {"numpy", "torch", "numba", "pyarrow", "openpyxl"} & set(modules) == {"numpy"}


@pytest.mark.skipif("TRACECRF_DATA" not in os.environ, reason="needs the public data sets")
@pytest.mark.parametrize(
    ("path", "traces", "calls"),
    [
        ("unm_stide/normal", 13_726, 15_618_237),
        ("unm_stide/intrusion", 105, 205_935),
        ("unm_lpr_mit", 3_704, 3_091_552),
        ("unm_lpr", 1_568, 351_334),
        ("unm_sendmail", 224, 234_936),
        ("adfa_ld", 5_951, 2_747_550),
        ("lid_ds", 7, 11_734),
    ],
)
def test_public_data_sets(path, traces, calls):
    folder = Path(os.environ["TRACECRF_DATA"], path)
    if not folder.exists():
        pytest.skip(f"{path} is not there")
    found = read_traces(folder, positions=False)
    assert (len(found), len(found.calls)) == (traces, calls)
    assert not any(skip.lost_calls for skip in found.skipped)


def test_a_long_line_of_calls_may_have_any_separator(read):
    assert read("5 3 4\n" + "5'3'" * 400_000, format="lines").lengths.tolist() == [3, 800_000]
