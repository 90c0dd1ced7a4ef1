import os
import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from behaviour import LOGS, STEPS

from tracecrf import read_traces
from tracecrf.datasets import cache, labelling
from tracecrf.datasets.loading import load_dataset
from tracecrf.datasets.memory import from_memory


@pytest.fixture
def parses(monkeypatch):
    Path("a.log").write_text('1 read(3, "hunter2") = 7\n2 close(9) = -1 EBADF (Bad)\n1 wri\n2 fork() = 3\n')
    Path("b.log").write_text("5 pipe() = 0\n")
    requests, parse = [], cache.read_labelled
    monkeypatch.setattr(cache, "read_labelled", lambda *request: requests.append(request) or parse(*request))
    return requests


def forget():
    """Another data set takes the place of the last one in memory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRACECRF_CACHE", "other")
        patch.setattr(cache, "read_labelled", lambda *request: from_memory([["read"]], [0]))
        load_dataset("sample")


def load_afresh(**options):
    forget()
    data = load_dataset("files", normal="a.log", intrusion="b.log", **options)
    fields = vars(data) | vars(data.traces) | {"traces": None, "processes": list(data.traces.processes)}
    return {
        name: (value.dtype, np.nan_to_num(value).tolist()) if isinstance(value, np.ndarray) else value
        for name, value in fields.items()
        if name not in ("names", "_split")
    }


def entry():
    [path] = Path("cache/parsed").iterdir()
    return path


def test_cached_data_equals_parsed_data_and_holds_no_arguments(parses):
    assert load_afresh() == load_afresh()
    assert len(parses) == 1
    assert b"hunter2" not in entry().read_bytes()


def test_jobs_of_one_process_share_the_data(parses):
    assert load_dataset("files", normal="a.log").traces is load_dataset("files", normal="a.log").traces


def test_a_change_that_keeps_size_and_time_is_seen(parses):
    load_afresh()
    before = Path("b.log").stat()
    Path("b.log").write_text("5 kill() = 0\n")
    os.utime("b.log", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_dataset("files", normal="a.log", intrusion="b.log").traces[-1] == ["kill"]
    assert entry().is_file()


def test_other_options_or_reader_code_parse_again(parses, monkeypatch):
    load_afresh()
    load_afresh(architecture="x86_64")
    monkeypatch.setattr(cache, "hash_code", lambda *patterns: "another")
    load_afresh()
    assert len(parses) == 3


def test_damage_never_changes_the_result(parses):
    expected, whole, chance = load_afresh(), entry().read_bytes(), random.Random(0)
    for attempt in range(20):
        place = chance.randrange(len(whole))
        flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        entry().write_bytes(flipped if attempt % 2 else whole[:place])
        assert load_afresh() == expected
    assert len(parses) == 21


def test_a_cache_that_cannot_be_written_is_done_without(parses):
    Path("cache").write_text("a file, so that not even root can make a folder here")
    assert load_afresh() == load_afresh()
    assert len(parses) == 2


def test_a_log_that_grows_while_read_is_not_cached(parses, monkeypatch):
    parse = cache.read_labelled

    def grow_then_parse(*request):
        Path("b.log").write_text("5 pipe() = 0\n5 kill() = 0\n")
        return parse(*request)

    monkeypatch.setattr(cache, "read_labelled", grow_then_parse)
    load_afresh()
    assert not Path("cache").exists()


def test_kinds_of_attack_are_joined_and_cached(write_unm, monkeypatch):
    def read_with_kinds(path, **options):
        traces = read_traces(path, **options)
        return replace(traces, kinds=["Hydra_FTP", ""]) if "attack" in path else traces

    monkeypatch.setattr(labelling, "read_traces", read_with_kinds)
    paths = {"normal": write_unm("normal.int", 2), "intrusion": write_unm("attack.int", 2, intrusive=True)}
    for _ in range(2):
        assert load_dataset("files", **paths).traces.kinds == ["", "", "Hydra_FTP", ""]
        forget()
        monkeypatch.setattr(labelling, "read_traces", None)


@pytest.mark.parametrize("name", ["strace", "audit", "sysdig", "tracee"])
def test_objects_and_processes_are_joined_and_cached_in_private(name, parses):
    Path("a.log").write_text('5 unlink("/first") = 0\n')
    Path("b.log").write_text(LOGS[name])
    parsed = load_afresh()
    assert parsed == load_afresh()
    assert len(parses) == 1
    found = [parsed["object_table"][number] for number in parsed["objects"][1]]
    assert [tuple(filter(None, each)) for each in found] == [
        ("remove", "/first"),
        *(step.found for step in STEPS),
    ]
    assert parsed["process_table"][2].parent.program == "/usr/bin/server"
    assert b"SECRET" not in entry().read_bytes()
    assert [path.stat().st_mode & 0o777 for path in (entry(), *entry().parents[:2])] == [0o600, 0o700, 0o700]


def test_without_arguments_no_object_stays_in_the_cache(parses):
    Path("b.log").write_text(LOGS["audit"])
    digest = load_dataset("files", normal="a.log", intrusion="b.log").digest
    assert b"/srv" in entry().read_bytes()
    data = load_dataset("files", arguments=False, normal="a.log", intrusion="b.log")
    assert (data.traces.objects, data.traces.process_table) == (None, None)
    assert data.digest != digest
    assert not re.search(rb"/srv|/usr/bin", entry().read_bytes())


def test_an_entry_that_others_could_read_is_replaced_by_a_private_one(parses):
    load_afresh()
    entry().chmod(0o644)
    entry().parent.chmod(0o755)
    Path("b.log").write_text("5 kill() = 0\n")
    load_afresh()
    assert [path.stat().st_mode & 0o777 for path in (entry(), entry().parent)] == [0o600, 0o700]
