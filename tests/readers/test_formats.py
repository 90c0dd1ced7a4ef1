from pathlib import Path

import numpy as np
import pytest

from tracecrf import TracecrfError, read_traces
from tracecrf.readers.formats import recognition

EXPECTED = {
    "file.strace": [
        "700: execve openat!ENOENT clone wait4 vfork kill read",
        "701: read!EAGAIN exit_group",
        "701: pause",
    ],
    "stderr.strace": ["40: execve write clone wait4 exit_group", "41: chdir!EACCES exit_group"],
    "raw.audit": ["web/50: openat!ENOENT pread64 close exit_group", "db/50: read!EAGAIN", "web/50: execve"],
    "interpreted.audit": ["50: openat!ENOENT pread64!EAGAIN fchmodat2"],
    "text.sysdig": ["6: openat!ENOENT exit_group", "71: pread64", "6: close"],
    "json.sysdig": ["6: openat!ENOENT close"],
    "lid.sc": ["81: open!ENOTDIR close", "82: poll"],
    "perf.trace": ["70: openat!ENOENT vfork wait4 exit_group", "71: execve read!EAGAIN exit_group"],
    "journal.audit": ["50: openat!ENOENT read exit_group futex!EINTR", "50: execve"],
    "journal.jsonl": ["50: openat!ENOENT read"],
    "laurel.jsonl": ["web/50: openat!ENOENT pread64 exit_group", "web/50: execve"],
    "tracee.jsonl": ["web/901: openat!ENOENT exit", "web/902: read!EPERM", "web/901: close"],
    "nested.tracee": ["901: openat!ENOENT close"],
    "current.sysdig": ["6: openat!ENOENT clone read", "7: <unknown>"],
    "indented.json": ["a: open read", "b: close"],
    "lines.txt": ["1: 6 6 63 6 42 120", "2: 5 197 192 6", "3: 3 3 4 4 6 91 252"],
    "rows.csv": ["job-1: open read close", "job-2: socket connect dup2 execve"],
    "pairs.int": ["552: 5 0 -1 3", "553: 90 6"],
    "sequence.txt": [": 6 6 63 6 42 120 6 195 0"],
    "table.csv": ["10: openat!ENOENT pread64!EAGAIN", "11: read exit_group", "11: close"],
}
UNTIDY = {
    "as written": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "colours": lambda text: ("\x1b[1;32m" + text.replace("\n", "\x1b[0m\n")).encode(),
    "title": lambda text: f"Exported from the lab machine\n\n{text}".encode(),
    "no last line end": lambda text: text[:-1].encode(),
}


def unnumbered(name, traces):
    """A trace on a line of its own is named after the line."""
    return [trace.partition(":")[2] for trace in traces] if name == "lines.txt" else traces


@pytest.mark.parametrize("untidy", UNTIDY)
@pytest.mark.parametrize("name", EXPECTED)
def test_each_format_is_read_however_it_was_saved(name, untidy, engine, logs, read, spell):
    traces = read(UNTIDY[untidy]((logs / name).read_text()))
    assert unnumbered(name, spell(traces)) == unnumbered(name, EXPECTED[name])
    assert not any(skip.lost_calls for skip in traces.skipped)


@pytest.mark.parametrize("name", sorted(set(EXPECTED) - {"table.csv", "indented.json"}))
def test_a_damaged_line_is_reported_and_the_rest_is_read(name, logs, read, spell):
    lines = (logs / name).read_bytes().split(b"\n")
    lines.insert(1, b"\x00\xfe%% SECRET?")
    traces = read(b"\n".join(lines))
    assert unnumbered(name, spell(traces)) == unnumbered(name, EXPECTED[name])
    assert [(skip.count, skip.lines) for skip in traces.skipped if skip.lost_calls] == [(1, (2,))]
    assert "secret" not in repr(traces).lower()


@pytest.mark.parametrize(
    ("name", "stump"),
    [
        ("file.strace", '700   00:00:02.000000 read(3, "SEC'),
        ("stderr.strace", "ope"),
        ("raw.audit", "type=SYSCALL msg=audit(1700000010.000:5): arch=c000003e syscall=0 ppid=1 pid=5"),
        ("text.sysdig", "10 10:00:01.000000000 0 job (6) > ope"),
        ("json.sysdig", '{"evt.cpu":0,"evt.dir":">"'),
        ("pairs.int", "552"),
        ("perf.trace", "  9.100 ( 0.004 ms): job/70 read(fd: 3, SEC"),
        ("laurel.jsonl", '{"ID":"1700000010.000:5","SYSC'),
        ("indented.json", "{"),
        ("table.csv", "3,11,,clo"),
    ],
)
def test_a_cut_off_last_line_is_reported(name, stump, logs, read, spell):
    text = (logs / name).read_text()
    traces = read(text + stump)
    assert spell(traces) == EXPECTED[name]
    losses = [(skip.reason, skip.lines) for skip in traces.skipped if skip.lost_calls]
    assert losses == [("cut off", (text.count("\n") + 1,))]


def test_calls_keep_their_lines_and_times(logs):
    traces = read_traces(logs / "file.strace")
    assert traces.lines.tolist() == [1, 2, 3, 4, 11, 13, 16, 5, 7, 12]
    np.testing.assert_allclose(traces.times[[0, 4]], [86_399.0001, 86_400.5], rtol=1e-12)
    assert read_traces(logs / "table.csv").lines.tolist() == [2, 5, 4, 6, 7]
    assert read_traces(logs / "lid.sc").times[0] == 1_700_000_000.25
    assert read_traces(logs / "json.sysdig").times[0] == 1_700_000_000.25
    lean = read_traces(logs / "file.strace", positions=False)
    assert (lean.lines, lean.times, lean.errors.tolist()) == (None, None, traces.errors.tolist())


def test_formats_mix_under_one_vocabulary(logs, spell):
    traces = read_traces(logs)
    assert spell(traces) == [trace for name in sorted(EXPECTED) for trace in EXPECTED[name]]
    assert len(set(traces.vocabulary)) == len(traces.vocabulary)
    assert {source.kind for source in traces.sources if source.capture} == {
        "strace",
        "audit",
        "sysdig",
        "perf",
        "tracee",
    }


def test_numbers_are_named_only_under_a_given_architecture(logs, spell):
    traces = read_traces(logs / "pairs.int", architecture="i686")
    assert spell(traces) == ["552: open restart_syscall -1 read", "553: mmap close"]
    assert traces.sources[0].architectures == ("i386",)
    assert read_traces(logs / "raw.audit", architecture="arm").sources[0].architectures == ("i386", "x86_64")
    with pytest.raises(TracecrfError, match="unknown architecture 'vax'"):
        read_traces(logs / "pairs.int", architecture="vax")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Open\nREAD\nclose\n", ": open read close"),
        ("open, read, my_call, close", ": open read my_call close"),
        ("3 4", ": 3 4"),
        ("7\n", ": 7"),
        ("9000 4\n", "9000: 4"),
        ("12;open\n12;007\n", "12: open 7"),
        ("PID CALL\n12 5\n12 6\n", "12: 5 6"),
        ("System Call\tProcess\nopen\tjob a\n", "job a: open"),
        ("call;time\n5.0;0,5\n", ": 5"),
        ("host,pid,tid,call\nweb,1,2,read\n", "web/2: read"),
        ("pid,call\n1,read\npid,call\n1,open\n", "1: read open"),
        ("1 1.0 0 a (6) < open fd=-13\n2 1.1 0 a (6) < close res=0\n", "6: open!EACCES close"),
        ("1 10:00:00.1 0 33 web 81 > read fd=3\n", "81: read"),
        (
            "May 1 web kernel: audit: type=1300 audit(1.5:7): arch=c00000b7 syscall=63 ppid=1 pid=4 \n",
            "4: read",
        ),
    ],
)
def test_other_spellings(text, expected, read, spell):
    assert spell(read(text)) == [expected]


@pytest.mark.parametrize(
    ("time", "seconds"),
    [
        ("1,5", 1.5),
        ("1.7e9", 1_700_000_000),
        ("1700000000250", 1_700_000_000.25),
        ("2023-11-14T23:13:20+01:00", 1_700_000_000),
        ("01/02/2023 00:01:02.5", 62.5),
        ("soon", np.nan),
    ],
)
def test_table_times(time, seconds, read):
    np.testing.assert_array_equal(read(f"call;time\nread;{time}\n").times, [seconds])


def test_table_labels(logs, read):
    assert read_traces(logs / "table.csv").labels.tolist() == [0, 1, -1]
    traces = read("pid,call,label\n1,read,unsure\n2,read,Attack\n")
    assert traces.labels.tolist() == [-1, 1]
    assert [(skip.lines, skip.lost_calls) for skip in traces.skipped] == [((2,), False)]


def test_a_stray_quote_damages_one_row(read, spell):
    traces = read('pid,call\n1,"read\n1,open\n1,"close"\n1,kill,9\n')
    assert spell(traces) == ["1: open close"]
    assert traces.skipped[0].lines == (2, 5)


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("% time  seconds  usecs/call  calls  errors syscall\n 50.00 0.01 2 5 read\n", "strace -f -o"),
        (b"\x0a\x0d\x0d\x0a\x1c\0\0\0", "sysdig -r"),
        (b"\x28\xb5\x2f\xfd\0\0", "damaged or cut off"),
        ("1700000000,12,read\n1700000001,12,open\n", "no header"),
        ("pid,what\n1,read\n", "no call column"),
        ("event,serial\nSYSCALL,58\nSYSCALL,59\n", "no call column"),
        pytest.param("\n" * 2000 + "7 1\n7 2\n", "no system calls", id="too far down"),
        ("Please read this file first.\n", "no system calls"),
        ("type=LOGIN msg=audit(1.0:1): pid=1\n", "no system calls"),
        ("pid,call\n", "no system calls"),
        (" \n", "empty"),
    ],
)
def test_refusals_say_what_to_do(content, advice, read):
    with pytest.raises(TracecrfError, match=advice):
        read(content)


def test_the_manuals_new_format_works(read, spell, losses, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/captures.md").read_text()
    example = {}
    exec(manual.partition("```python\n")[2].partition("```")[0], example)
    monkeypatch.setattr(recognition, "FORMATS", [recognition.Format("probe", example["Probe"])])
    traces = read("probe: 7 open\nprobe: 8 read\nprobe: 7\nprobe: 7 close\n")
    assert (spell(traces), losses(traces)) == (["7: open close", "8: read"], [(3,)])
