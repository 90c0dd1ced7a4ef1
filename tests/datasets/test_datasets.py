import csv
import gzip
import shutil
from collections import defaultdict
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

from tracecrf.datasets.downloads import SAMPLE_FOLDER
from tracecrf.datasets.loading import load_dataset
from tracecrf.errors import TracecrfError


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def strace_log(*processes):
    return "".join(
        f"{pid} {call}() = 0\n" for pid, calls in enumerate(processes, 100) for call in calls.split()
    )


def test_the_sample_is_small_varied_and_marked():
    data = load_dataset("sample")
    assert np.bincount(data.labels).tolist() == [200, 90]
    assert len(set(data.groups)) == 290
    assert "ENOMEM" in data.traces.error_names
    assert "getpgrp" not in data.traces.vocabulary
    sample = SAMPLE_FOLDER / "sample.csv.gz"
    assert sample.stat().st_size < 1_000_000
    marks = defaultdict(list)
    with gzip.open(sample, "rt") as table:
        for row in csv.DictReader(table):
            marks[row["process"], row["label"]].append(row["foreign"])
    stretches = [(label, "".join(mark).count("01")) for (_, label), mark in marks.items() if "1" in mark]
    assert stretches == [("intrusion", 1)] * 60


def test_parts_share_one_vocabulary_and_keep_their_errors():
    write_files(
        {
            "a.txt": "read write close",
            "b.txt": "write read",
            "c.log": "close(3) = -1 EBADF (Bad)\nfork() = 2\n",
        }
    )
    data = load_dataset("files", normal=["a.txt", "b.txt"], intrusion="c.log")
    assert list(data.traces) == [["read", "write", "close"], ["write", "read"], ["close", "fork"]]
    assert [data.traces.error_names[error] for error in data.traces.errors] == [""] * 5 + ["EBADF", ""]
    assert data.labels.tolist() == [0, 0, 1]
    assert [name.split(":")[0] for name in data.traces.names] == ["a.txt", "b.txt", "c.log"]


def test_captures_are_one_group_only_if_all_their_traces_are_alike():
    logs = [("read", "write"), ("write", "close"), ("write", "read")]
    write_files({f"logs/{number}.log": strace_log(*log) for number, log in enumerate(logs)})
    data = load_dataset("files", normal="logs")
    assert data.captures.tolist() == [0, 0, 1, 1, 2, 2]
    assert data.groups.tolist() == [0, 0, 1, 1, 0, 0]


@pytest.mark.parametrize("role", ["intrusion", "test_normal"])
@pytest.mark.parametrize(
    "spelling", ["logs/later", "./logs/../logs", "~/logs", "symlink", "hard.log", "l*/*/*"]
)
def test_no_file_has_two_roles_however_it_is_spelled(monkeypatch, role, spelling):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    write_files({"logs/a.log": strace_log("read"), "logs/later/b.log": strace_log("write")})
    Path("symlink").symlink_to("logs/later")
    Path("hard.log").hardlink_to("logs/a.log")
    with pytest.raises(TracecrfError, match=f"is in both data.normal and data.{role}"):
        load_dataset("files", normal="logs", **{role: spelling})


def test_no_member_of_an_archive_has_two_roles():
    write_files({"set/ok": strace_log("read"), "set/bad": strace_log("kill")})
    paths = {"normal": "set.zip", "intrusion": shutil.make_archive("set", "zip", "set")}
    assert len(load_dataset("files", **paths, members={"normal": "ok$", "intrusion": "bad$"}).labels) == 2
    with pytest.raises(TracecrfError, match="is in both"):
        load_dataset("files", **paths, members={"normal": "ok$"})


def test_the_order_and_spelling_of_paths_change_nothing():
    calls = {"logs/a/1.log": "read kill", "logs/b.log": "write read", "logs/c/1.log": "close"}
    write_files({name: strace_log(text) for name, text in calls.items()})
    orders = [*permutations(calls), [Path("logs/c").absolute(), "./logs/b.log", "logs/a"]]
    assert len({load_dataset("files", normal=list(order)).digest for order in orders}) == 1
    assert list(load_dataset("files", normal="logs").traces) == [text.split() for text in calls.values()]


@pytest.mark.parametrize("columns", ["call=what", {"call": "what"}])
def test_columns_reach_the_reader(columns):
    write_files({"table.csv": "pid,call,what\n1,read,open\n1,read,close\n"})
    assert list(load_dataset("files", normal="table.csv").traces) == [["read", "read"]]
    data = load_dataset("files", normal="table.csv", format="table", columns=columns)
    assert list(data.traces) == [["open", "close"]]


def test_too_few_captures_fall_back_on_copies():
    write_files({"only.log": strace_log("read", "write", "read")})
    data = load_dataset("files", normal="only.log")
    assert data.groups.tolist() == [0, 1, 0]
    assert data.captures.tolist() == [0, 0, 0]


def test_patterns_choose_members_and_group_them():
    write_files(
        {
            "set/README": "This folder holds traces.\nSee the paper, please!",
            "set/ok/a": "1 2 3",
            "set/ok/b": "1 2 4",
            "set/run1/a": "5 5 5",
            "set/run1/b": "6 6 6",
            "set/run2/a": "7 7 7",
        }
    )
    members = {"normal": "/ok/", "intrusion": "/run"}
    data = load_dataset("files", normal="set", intrusion="set", members=members, group_pattern=r"run\d/")
    assert data.labels.tolist() == [0, 0, 1, 1, 1]
    assert data.groups.tolist() == [0, 1, 2, 2, 3]
    assert (len(data.traces.skipped), len(load_dataset("files", normal="set").traces.skipped)) == (0, 1)


def test_architecture_names_the_numbers():
    write_files({"numbers.txt": "3 4 6", "names.txt": "read write"})
    with pytest.raises(TracecrfError, match=r"set data\.architecture"):
        load_dataset("files", normal="numbers.txt", intrusion="names.txt")
    data = load_dataset("files", normal="numbers.txt", intrusion="names.txt", architecture="i386")
    assert data.traces[0] == ["read", "write", "close"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"set data\.normal=PATH"),
        ({"normal": "absent"}, "absent"),
        ({"normal": "plain.txt", "intrusion": "plain.txt"}, r"in both data\.normal and data\.intrusion"),
        ({"labelled": "plain.txt"}, "has no label"),
        ({"normal": "table.csv"}, r"as data\.labelled"),
        ({"normal": {"a": 1}}, "must be a path"),
        ({"normal": "plain.txt", "group_pattern": "("}, "must be a regular expression"),
        ({"normal": "plain.txt", "group_pattern": "run"}, "matches no file"),
        ({"normal": "plain.txt", "format": "tea"}, "unknown format"),
        ({"normal": "plain.txt", "columns": ["call"]}, "a map of roles"),
        ({"normal": "plain.txt", "members": {"normal": "other"}}, "matches no trace"),
    ],
)
def test_bad_configs_are_explained(options, message):
    write_files(
        {"plain.txt": "read write", "table.csv": "process,call,label\n1,read,normal\n2,fork,intrusion\n"}
    )
    with pytest.raises(TracecrfError, match=message):
        load_dataset("files", **options)


@pytest.mark.parametrize(
    ("name", "traces", "calls"),
    [
        ("unm_stide", [13_726, 105], 15_618_237 + 205_935),
        ("unm_lpr_mit", [2_703, 1_001], 2_926_304 + 165_248),
        ("unm_lpr", [567, 1_001], 187_102 + 164_232),
        ("unm_sendmail", [199, 25], 228_181 + 6_755),
        ("adfa_ld", [5_205, 746], 2_430_162 + 317_388),
    ],
)
def test_named_sets_have_their_published_sizes(real_data, name, traces, calls):
    if not (real_data / name).is_dir():
        pytest.skip(f"{name} is not in TRACECRF_DATA")
    data = load_dataset(name)
    assert (np.bincount(data.labels).tolist(), len(data.traces.calls)) == (traces, calls)
    if name == "adfa_ld":
        assert np.bincount(data.labels[~data.given_test]).tolist() == [833]
        runs = [Path(trace).parent.name for trace in np.array(data.traces.names)[data.labels == 1]]
        assert len(set(zip(runs, data.groups[data.labels == 1], strict=True))) == 60
        assert len(set(data.groups[data.labels == 1])) == 60
