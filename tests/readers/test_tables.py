import csv
import io
import json
import random
import subprocess
import sys
from datetime import datetime

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tracecrf import TracecrfError, read_traces
from tracecrf.readers.streaming import StreamReader
from tracecrf.readers.summary import inspect

NAMES = ["openat", "read", "write", "close", "fstat", "mmap", "brk", "socket", "connect", "getpid"]
NUMBERS = [257, 2, 8, 3, 5, 9, 12, 41, 42, 39]


def as_csv(names, rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([names, *rows] if names else rows)
    return text.getvalue().encode()


def as_parquet(names, rows):
    buffer = io.BytesIO()
    pq.write_table(pa.table(list(map(list, zip(*rows, strict=True))), names), buffer, row_group_size=70)
    return buffer.getvalue()


def as_xlsx(names, rows, **other_sheets):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    for row in [names, *rows]:
        book.active.append(row)
    for title, others in other_sheets.items():
        sheet = book.create_sheet(title)
        for row in others:
            sheet.append(row)
    book.save(buffer)
    return buffer.getvalue()


def as_objects(names, rows):
    return [dict(zip(names, row, strict=True)) for row in rows]


CONTAINERS = {
    "csv": as_csv,
    "tsv": lambda names, rows: as_csv(names, rows, "\t"),
    "semicolons": lambda names, rows: as_csv(names, rows, ";"),
    "jsonl": lambda names, rows: "".join(f"{json.dumps(row)}\n" for row in as_objects(names, rows)),
    "array": lambda names, rows: json.dumps(as_objects(names, rows)),
    "indented": lambda names, rows: json.dumps(as_objects(names, rows), indent=2),
    "parquet": as_parquet,
    "xlsx": as_xlsx,
}


def call_per_row(traces, kinds, chance):
    owners = [trace for trace, calls in enumerate(traces) for _ in calls]
    calls = list(map(iter, traces))
    rows = [[4100 + trace, 1.7e9 + at, next(calls[trace]), kinds[trace]] for at, trace in enumerate(owners)]
    return ["PID", "Timestamp", "System Call", "Label"], rows


def one_cell(traces, kinds, chance):
    join = chance.choice([" ".join, ",".join, "|".join, lambda calls: str(list(calls))])
    return ["", "sequence", "label"], [
        [at, join(map(str, calls)), kinds[at]] for at, calls in enumerate(traces)
    ]


def wide(traces, kinds, chance):
    width = max(map(len, traces))
    rows = [[*calls, *[None] * (width - len(calls)), kind] for calls, kind in zip(traces, kinds, strict=True)]
    return [*map(str, range(width)), "class"], rows


def random_traces(seed):
    chance = random.Random(seed)
    vocabulary = [NAMES, NUMBERS][seed % 2]
    traces = [chance.choices(vocabulary, k=chance.randint(6, 30)) for _ in range(chance.randint(4, 12))]
    return traces, ["normal", *chance.choices(["normal", "Hydra_FTP", "Adduser"], k=len(traces) - 1)], chance


def calls_of(traces):
    return [traces[trace] for trace in range(len(traces))]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("shape", [call_per_row, one_cell, wide])
def test_every_shape_in_every_container_gives_the_same_traces(shape, container, engine, read):
    for seed in range(4):
        traces, kinds, chance = random_traces(seed)
        found = read(CONTAINERS[container](*shape(traces, kinds, chance)))
        assert calls_of(found) == [list(map(str, calls)) for calls in traces]
        assert found.labels.tolist() == [kind != "normal" for kind in kinds]
        assert (found.kinds or [""] * len(kinds)) == [kind.replace("normal", "") for kind in kinds]
        assert found.skipped == ()


@pytest.mark.parametrize(
    "line",
    [
        "{commas}",
        "{list}",
        "{index},{commas}",
        "{index} {blanks}",
        "job {index},{blanks}",
        "job-{index} {commas}",
        "{pid}\t{blanks}",
        "{blanks},{flag}",
        "{flag},{blanks}",
        '{index},"{commas}",{flag}',
        "{commas},{flag}",
        "{kind} {blanks}",
        "job-{index};{blanks};{kind}",
        "job-{index}, {list}, {kind}",
    ],
)
def test_a_trace_per_line_with_no_header(line, read):
    for seed in range(6):
        traces, kinds, _ = random_traces(seed)
        flags = [int(kind != "normal") for kind in kinds]
        flags[1], kinds[1] = 1, "attack"
        lines = [
            line.format(
                commas=",".join(map(str, calls)),
                blanks=" ".join(map(str, calls)),
                list=calls,
                index=at,
                pid=4100 + 7 * at,
                flag=flags[at],
                kind=kinds[at],
            )
            for at, calls in enumerate(traces)
        ]
        found = read("\n".join(lines))
        assert calls_of(found) == [list(map(str, calls)) for calls in traces]
        is_labelled = "{flag}" in line or "{kind}" in line
        assert (found.labels.tolist() == flags) if is_labelled else (found.labels is None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (",0\n0,read\n1,write\n2,read\n", [": read write read"]),
        ("0\nread\nwrite\nread\n", [": read write read"]),
        ("0,read\n1,write\n2,read\n", [": read write read"]),
        ("Unnamed: 0,name\n0,open\n1,read\n", [": open read"]),
        ("pid,what\n1,openat\n1,mmap\n1,brk\n1,fstat\n", ["1: openat mmap brk fstat"]),
        ("id,call\n1,read\n2,write\n3,read\n", [": read write read"]),
        ("id,call\n0,read\n1,write\n0,read\n", [": read write read"]),
        ("id,call\n1,read\n2,read\n1,open\n", ["1: read open", "2: read"]),
        ("file,call\n/a,open\n/a,read\n/a,close\n", [": open read close"]),
        ("file,call,label\na,open,0\na,read,0\na,close,0\n", ["a: open read close"]),
        ("job-a,read\njob-b,open\njob-a,close\n", ["job-a: read close", "job-b: open"]),
        ("label,sequence\n0,5,3,4\n1,6,6,63,6\n", ["2: 5 3 4", "3: 6 6 63 6"]),
        ("sequence,label\n5,3,4,0\n6,6,63,6,1\n", ["2: 5 3 4", "3: 6 6 63 6"]),
        ("sequence\n5,3,4\n6,6,63,6\n", ["2: 5 3 4", "3: 6 6 63 6"]),
        ("call_1,call_2,call_3\n5.0,3.0,NaN\n6.0,4.0,6.0\n", ["2: 5 3", "3: 6 4 6"]),
        ("5.0,3.0,4.0,,,\n6.0,4.0,6.0,7.0,8.0,9.0\n", ["1: 5 3 4", "2: 6 4 6 7 8 9"]),
        ("Lab export,,\nMade by hand, in March\n,,\npid,call,note\n,,\n1,read,x\n", ["1: read"]),
        ("System calls\n\npid;call\n1;read\n", ["1: read"]),
        ("# pid,time,call\n7,1.5,read\n7,1.6,open\n", ["7: read open"]),
        ("| pid | call |\n|---|---|\n| 1 | read |\n| 1 | open |\n", ["1: read open"]),
        (
            "TIME PID EVENT ARGS\n1.5 7 openat a: b, c: d\n1.6 7 security_file_open x\n1.7 7 read e\n",
            ["7: openat read"],
        ),
        ("sys_enter_read\nTIMESTAMP\nsys_enter_newfstat\nsys_enter_mseal2\n", [": read fstat mseal2"]),
        ("call,ret\nsys_enter_read,\nsys_exit_read,-11\nsys_exit_group,\n", [": read!EAGAIN exit_group"]),
        ("call\n__x64_sys_read\n--- SIGCHLD ---\nopen(3)\nsched_switch\nmy_call\n", [": read open my_call"]),
        ("tid,dir,syscall\n1,>,read\n1,<,read\n1,<,open\n", ["1: read open"]),
        ("call,ret\nopen,-1\nopen,-2\nread,2\nopen,-1 EACCES\n", [": open open!ENOENT read open!EACCES"]),
        ("```csv\npid,call\n1,read\n```\n", ["1: read"]),
        ("time,pid,call\n#DIV/0!,1,read\n#1.5,1,open\n", ["1: read"]),
        ("pid,call\n1,read\n\uff11,open\n", ["1: read open"]),
        ("pid,call,args,ret\n1,open,a,b,c,-2\n1,read,,3\n", ["1: open!ENOENT read"]),
        ("sequence,label\n5 3 4,0\n6 6,1\nTotal,1\n", ["2: 5 3 4", "3: 6 6"]),
        (",0,2,3,7\n0,open,read,read,close\n", ["0: open read read close"]),
        ("my_call read read write close new\n", [": my_call read read write close new"]),
        ('trace,verdict_of_lab\n"(5, 3, 4)",Normal\n', ["2: 5 3 4"]),
        ("NtOpenFile NtReadFile NtClose\n", [": ntopenfile ntreadfile ntclose"]),
        (b"process;call\npr\xfcfen;open\npr\xe4fen;read\n", ["pr\\xfcfen: open", "pr\\xe4fen: read"]),
        ('{"process":{"pid":7},"syscall":{"name":"read"}}\n', ["7: read"]),
    ],
)
def test_tables_as_people_export_them(text, expected, engine, read, spell, losses):
    traces = read(text)
    assert (spell(traces), losses(traces)) == (expected, [])


@pytest.mark.parametrize(
    ("text", "advice", "options", "expected"),
    [
        ("0,5\n1,3\n2,4\n3,5\n", "--columns call=2", {"columns": "call=2"}, [": 5 3 4 5"]),
        ("1 5\n2 3\n3 4\n", "--format unm", {"format": "unm"}, ["1: 5", "2: 3", "3: 4"]),
        ("1.5,7,read\n1.6,7,open\n", "no header", {"columns": "process=2,call=3"}, ["7: read open"]),
        (
            "7 7 5\n7 7 3\n7 8 4\n",
            "--format lines",
            {"format": "lines"},
            ["1: 7 7 5", "2: 7 7 3", "3: 7 8 4"],
        ),
        ("a,b\n7,5\n7,3\n", "--columns call=NAME", {"columns": {"call": "B", "process": "a"}}, ["7: 5 3"]),
        (
            "name,event\nread,open\nread,close\n",
            "call=1 or call=2",
            {"columns": "call=event"},
            [": open close"],
        ),
        ("f1,f2,f3\n5,3,4\n", "no call column", {"columns": "call=f1..f3"}, ["2: 5 3 4"]),
        ("foo bar foo\nbar foo\n", "--format sequence", {"format": "sequence"}, [": foo bar foo bar foo"]),
        (
            "5 3 4 6 6 7 0\n6 6 63 8 9 0\n4 4 5 9 9 9 0\n",
            "label=-1,call=1..-2",
            {"columns": "label=-1,call=1..-2"},
            ["1: 5 3 4 6 6 7", "2: 6 6 63 8 9", "3: 4 4 5 9 9 9"],
        ),
        (
            "09:00:00.1 job 7 > open\n09:00:00.2 job 7 < open\n",
            "sysdig's text in a format of your own",
            {"columns": "time=1,process=3,direction=4,call=5"},
            ["7: open"],
        ),
    ],
)
def test_what_is_ambiguous_is_refused_and_the_advice_settles_it(text, advice, options, expected, read, spell):
    with pytest.raises(TracecrfError, match=advice):
        read(text)
    assert spell(read(text, **options)) == expected
    reader = StreamReader("live", **options)
    pieces = reader.feed(text.encode()), reader.close()
    assert sum(len(piece.traces.calls) for piece in pieces) == sum(line.count(" ") for line in expected)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("pid,syscall,count\n7,read,5\n7,open,2\n8,read,1\n", "counts of calls"),
        ("read 57\nwrite 12\nopen 3\n", "counts"),
        ("read,write,close,label\n5,0,2,0\n1,7,0,1\n", "counts of calls"),
        ('{"read": 5, "write": 1, "close": 2}\n', "counts of calls"),
        ("process,calls\nweb,500\ndb,20\njob,7\n", "counts of calls"),
        ("ngram,count\nopen read close,5\nread read close,2\nmmap brk brk,1\n", "counts of calls"),
        ("0,7,0,0,2,0,0,0,1,0\n" * 3, "counts of calls, or traces padded"),
        (",read,write,close\na,1,0,1\nb,0,0,1\n", "0/1 matrix"),
        ("1,0,1,1,0,1,1\n0,1,1,0,1,1,0\n" * 2, "0/1 matrix"),
        ("0\n1\n1\n0\n" * 6, "0/1 matrix"),
        ("1 0.25\n2 0.5\n3 0.75\n", "plot's points"),
        ("".join(f"{number}\n" for number in range(60)), "no call comes twice"),
        ("latency\n12\n15\n12\n40\n", "no call column"),
        ("user,job\nann,read\nann,write\n", "no call column"),
        ("malloc strlen free\nmalloc puts free\n", "library calls"),
        ("pid,call\n1,malloc\n1,read\n1,free\n", "library calls"),
        ('{"rule":"Shell","priority":"Notice","output_fields":{"evt.type":"execve"}}\n', "Falco"),
        ("10:00:00.000000001: Notice A shell was spawned\n", "Falco"),
        ('{"events": [{"call": "read"}, {"call": "open"}]}', "jq -c"),
        ('{"pid": [7, 8], "call": ["read", "open"]}', "a list for each column"),
        (
            "".join(f"{n},{150 + n},{n % 2},{900 + n},{n % 5},{300 + n}\n" for n in range(40, 0, -1)),
            "columns of figures",
        ),
        ("2.570E+02,3,42,42,9,5\n5E+00,3,1,5,5,9,0\n", "exponents"),
        ("[[5,3,4],[6,6,63]]", "list of lists"),
        ('close(3) = 0\nmalloc(8) = 0x10\nstrlen("a") = 1\nfree(0x10) = <void>\n', "ltrace"),
        ("70 SYS_brk(0) = 0x5565\n", "ltrace"),
        ("close(3)\t = 0 (0x0)\n", "truss"),
        ("  ls  5420 [001]   888.370451: raw_syscalls:sys_enter: NR 12 (0, 7f)\n", "perf script"),
        ("[09:00:00.000000000] (+0.1) box syscall_entry_close: { cpu_id = 0 }\n", "LTTng"),
        ("".join(f'{{"evt.type":"{call}","thread.tid":7}}\n' * 2 for call in NAMES), "%evt.dir"),
    ],
)
def test_what_holds_no_sequence_of_calls_is_refused_by_name(text, name, read):
    with pytest.raises(TracecrfError, match=name):
        read(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "xml"}, "unknown format 'xml'"),
        ({"format": "strace"}, "no system calls in a format"),
        ({"columns": "call"}, "call=NAME"),
        ({"columns": "colour=call"}, "unknown role"),
        ({"columns": "call=syscall"}, "no column 'syscall'"),
        ({"columns": "label=9"}, "no column '9'"),
    ],
)
def test_bad_options(options, message, read):
    with pytest.raises(TracecrfError, match=message):
        read("pid,call\n1,read\n", **options)


def test_names_of_columns_leave_files_with_no_header_alone(logs):
    traces = read_traces(logs / "rows.csv", logs / "pairs.int", columns="call=sequence,label=label")
    assert [source.kind for source in traces.sources] == ["table", "unm"]
    with pytest.raises(TracecrfError, match="call=NUMBER"):
        read_traces(logs / "lines.txt", columns="label=-1")


def test_a_role_can_be_left_without_a_column(read, spell):
    assert spell(read("pid,call\n1,read\n2,open\n", columns="process=")) == [": read open"]


@pytest.mark.parametrize(
    "times",
    [
        ["1700000000", "1700000001", "1700000002", "1700000003"],
        ["0,1", "0,2", "0,3", "0,4"],
        ["2023-11-14T22:13:20Z", "2023-11-14T22:13:21Z", "2023-11-15T01:00:00Z", "2023-11-16T00:00:00Z"],
        ["11/14/2023 11:59:59 AM", "11/14/2023 12:00:00 PM", "11/14/2023 1:00:00 PM", "12/1/2023 12:30 AM"],
        ["30.11.2023 23:00", "01.12.2023 09:00", "02.12.2023 08:00", "03.12.2023 07:00"],
        ["14-Nov-23 23:00:00", "15-Nov-23 22:00:00", "Nov 16, 2023 21:00", "2023/11/17 20:00"],
        ["23:59:58", "23:59:59", "00:00:00", "00:00:01"],
        ["45244.926", "45244.927", "45244.928", "45244.929"],
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_rows_may_be_listed_newest_first(times, step, engine, read, spell):
    rows = [
        [time, 7, call] for time, call in zip(times, ["open", "read", "close", "exit_group"], strict=True)
    ]
    traces = read(as_csv(["time", "pid", "call"], rows[::step], ";"))
    assert spell(traces) == ["7: open read close exit_group"]
    assert ("newest first" in traces.sources[0].form) == (step < 0)


def test_shuffled_rows_are_sorted_by_their_dates_but_not_by_durations(read):
    chance = random.Random(0)
    calls = chance.choices(NAMES, k=200)
    shuffled = chance.sample(list(enumerate(calls)), len(calls))
    assert read(as_csv(["time", "call"], [[1.7e9 + at, call] for at, call in shuffled]))[0] == calls
    durations = [[at / 1e6, call] for at, call in shuffled]
    assert read(as_csv(["time", "call"], durations))[0] == [call for _, call in shuffled]


def test_labels_and_kinds(read):
    labels = [
        "Benign",
        "Malware",
        "1",
        "normal_web",
        "Non-Malicious",
        "unknown",
        "Training_Data",
        "2",
        "/etc/x",
    ]
    traces = read(as_csv(["pid", "call", "target"], [[at, "read", label] for at, label in enumerate(labels)]))
    assert traces.labels.tolist() == [0, 1, 1, 0, 0, -1, -1, -1, -1]
    assert traces.kinds == ["", "Malware", *[""] * 7]
    beside = read("sequence,label,attack_type\n5 3,0,none\n6 6,1,Adduser\n6 5,1,\n")
    assert (beside.labels.tolist(), beside.kinds) == ([0, 1, 1], ["", "Adduser", ""])


@pytest.mark.parametrize(
    "text", ["call,target\nopen,/SECRET\nread,3\n", "call,class\nopen,file\nbind,network\n"]
)
def test_a_column_about_the_call_is_no_label(text, read):
    assert read(text).labels is None


def test_a_trace_that_was_cut_short_is_a_loss(read, losses):
    rows = [["5 3 4 6"], ["[5 3 4 ... 6 6 1]"], [("12 " * 11_000)[:32_767]]]
    assert losses(read(as_csv(["sequence"], rows))) == [(3,), (4,)]


def test_a_shuffled_index_is_no_call(read):
    chance = random.Random(0)
    traces = [list(map(str, chance.choices(NUMBERS, k=9))) for _ in range(12)]
    rows = [[index, *calls] for index, calls in zip(chance.sample(range(400), 12), traces, strict=True)]
    assert calls_of(read(as_csv(None, rows))) == traces


def test_a_table_with_no_error_column_does_not_say_that_no_call_failed(logs):
    traces = read_traces(*(logs / name for name in ("table.csv", "rows.csv", "lines.txt", "tracee.jsonl")))
    assert [source.has_errors for source in traces.sources] == [True, False, False, True]
    assert read_traces(logs / "indented.json").errors is None


def test_typed_columns(read, spell):
    times = [datetime(2023, 11, 14, 22, 13, second) for second in (21, 20)]
    for container in (as_parquet, as_xlsx):
        traces = read(
            container(["time", "pid", "call", "evil"], [[times[0], 7.0, 3, True], [times[1], 7.0, 5, False]])
        )
        assert (spell(traces), traces.labels.tolist(), traces.times[0]) == (["7: 5 3"], [1], 1_700_000_000)
    assert spell(read(as_parquet(["calls"], [[[5, 3]], [None], [[4]]]))) == ["1: 5 3", "3: 4"]
    assert spell(read(as_parquet(["process", "call"], [[{"pid": 7}, "read"]]))) == ["7: read"]


def test_each_sheet_is_a_file(read, losses):
    traces = read(
        as_xlsx(
            ["call"],
            [["read"]],
            Empty=[],
            About=[["Made by", "the lab"], ["Host", "web"]],
            More=[["call"], ["open"]],
        )
    )
    assert [name.partition("capture/")[2] for name in traces.names] == ["Sheet", "More"]
    assert (traces.sources[0].form, losses(traces)) == ("xlsx, a call per row", [])


def test_packed_tables_have_a_limit_and_cannot_be_followed(read, near_the_limit):
    def parquet_of(column):
        buffer = io.BytesIO()
        pq.write_table(pa.table({"calls": column}), buffer, compression="zstd")
        return buffer.getvalue()

    long_rows = as_xlsx(["sequence"], [["5 3 " * 8000]] * 20)
    for content in (parquet_of(pa.repeat(5, 10**6)), parquet_of(["5 3 " * 300] * 300), long_rows):
        with pytest.raises(TracecrfError, match="unpacks to more than"):
            read(near_the_limit(content))
        with pytest.raises(TracecrfError, match="cannot be followed"):
            StreamReader("live").feed(content)
    with pytest.raises(TracecrfError, match="Parquet file is damaged"):
        read(parquet_of([5, 3])[:-9])


def test_a_live_table_comes_out_when_it_falls_idle(spell):
    reader = StreamReader("live")
    reader.feed(b"time,pid,call\n")
    reader.flush()
    reader.feed(b"1.5,7,read\n")
    assert spell(reader.flush().traces) == ["7: read"]
    assert spell(reader.feed(b"1.6,7,open\n").traces) == ["7: open"]


def test_inspect_says_how_each_file_was_understood(logs, capsys):
    paths = [str(logs / name) for name in ("rows.csv", "lines.txt")]
    inspect(paths, architecture=None, as_json=False)
    shown = capsys.readouterr().out
    assert "rows.csv: table, CSV, a trace per row; columns call=sequence,label=label,process=id" in shown
    assert "lines.txt: sequence, a trace per line" in shown
    assert "Hydra_FTP (1)" in shown
    inspect(paths[1:], architecture=None, as_json=True, format="sequence")
    facts = json.loads(capsys.readouterr().out)
    assert facts["forms"] == [{"format": "sequence", "form": "one trace", "columns": {}, "files": paths[1:]}]
    assert read_traces(paths[1], format="sequence").lengths.tolist() == [17]


@pytest.mark.parametrize(
    ("text", "tags", "labels"),
    [
        ("pid,call,foreign\n1,read,0\n1,open,1\n2,read,0\n2,read,\n", [0, 1, 0, -1], [1, 0]),
        ("pid,call,label,foreign\n1,read,1,0\n2,read,0,0\n1,open,1,1\n", [0, 1, 0], [1, 0]),
        ("pid,call,label\n1,read,normal\n1,open,Adduser\n2,read,normal\n", [0, 1, 0], [1, 0]),
        ("pid,call,label,tag\n1,read,1,web\n1,open,1,web\n2,read,0,db\n", None, [1, 0]),
    ],
)
def test_a_label_for_each_call(text, tags, labels, engine, read):
    traces = read(text, positions=False)
    assert (traces.tags if tags is None else traces.tags.tolist(), traces.labels.tolist()) == (tags, labels)


def test_tables_of_growing_size_are_read_while_the_scanners_are_compiled_one_by_one(tmp_path):
    for number, rows in enumerate([800, 13_000, 800, 20_000]):
        (tmp_path / f"{number}.csv").write_text("pid,call\n" + "7,read\n" * rows)
    program = "import sys, tracecrf; print(tracecrf.read_traces(sys.argv[1]).lengths.tolist())"
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert output == "[800, 13000, 800, 20000]\n"
