"""What a model is given beside the calls: objects, kinds and labelled calls."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tracecrf
from tracecrf import TracecrfError, load_dataset
from tracecrf.models.corpus import Corpus

EPOCH = 1_700_000_000


def opening(path, *names, start=EPOCH + 100):
    Path(path).parent.mkdir(exist_ok=True)
    lines = (
        f'7 {start + at}.000000 openat(AT_FDCWD, "{name}", O_RDONLY) = 3\n' for at, name in enumerate(names)
    )
    Path(path).write_text("".join(lines))


def corpus_of(data):
    return Corpus.of(data.traces, 2, (), data.labels, data.groups, data.captures)


def test_traces_that_differ_only_in_their_objects_are_not_copies():
    for run in range(3):
        opening(f"ok/{run}.log", "/etc/hosts", f"/tmp/job{run}/{'xyz'[run]}")
        opening(f"bad/{run}.log", "/etc/shadow", "/etc/hosts")
    data = load_dataset(normal="ok", intrusion="bad")
    assert data.sequence_ids.tolist() == [0, 0, 0, 1, 1, 1]
    corpus = corpus_of(data).take(np.array([5, 1]))
    own = corpus.traces.take(corpus.sequence_ids)
    names = [own.object_table[number].name for number in own.objects]
    assert names == ["/etc/shadow", "/etc/hosts", "/etc/hosts", "/tmp/job1/y"]
    assert not load_dataset(normal="ok", intrusion="bad", arguments=False).sequence_ids.any()


def test_the_folds_are_those_of_a_run():
    data = load_dataset("sample", folds=3, seed=4)
    rows = tracecrf.train(model="nb", split={"name": "cv", "folds": 3}, seed=4).predictions
    assert [test.tolist() for _, test in data.folds] == [
        rows["index"][rows.fold == n].tolist() for n in range(3)
    ]
    assert not any(set(data.groups[train]) & set(data.groups[test]) for train, test in data.folds)


@pytest.mark.parametrize(
    ("name", "options"), [("adfa", {}), ("sample", {"lables": 1}), ("sample", {"folds": 1})]
)
def test_a_wrong_name_is_refused(name, options):
    with pytest.raises(TracecrfError, match=r"adfa|lables|folds must"):
        len(load_dataset(name, **options).folds)


def tags_of(**options):
    opening("ok.log", "/a", "/b")
    return load_dataset(normal="ok.log", **options).traces.tags.tolist()


def test_times_beside_a_recording_label_its_calls():
    opening("bad.strace", "/a", "/b", "/c", "/d")
    for start, expected in ((101, [0, 1, 1, 0]), (102, [0, 0, 1, 0])):
        Path("bad.times.json").write_text(
            json.dumps([{"start": EPOCH + start, "end": EPOCH + 102.5}]), "utf-8-sig"
        )
        assert tags_of(intrusion="bad.strace") == tags_of(intrusion="bad*") == [0, 0, *expected]
    tags = corpus_of(load_dataset(normal="ok.log", intrusion="bad.strace")).tags
    assert (tags[0], tags[1].tolist()) == (None, [False, False, True, False])

    Path("bad.times.json").write_text('[{"start": 1, "end": 2}]')
    traces = load_dataset(normal="ok.log", intrusion="bad.strace").traces
    assert (traces.tags, "within these times" in traces.skipped[0].reason) == (None, True)
    Path("bad.times.json").write_text('[{"start": 1, "stop": 2}]')
    with pytest.raises(TracecrfError, match=r"must list the attacks.*/0/end"):
        tags_of(intrusion="bad.strace")


def test_an_exploit_of_lid_ds_lasts_to_the_end_of_its_recording():
    opening("run.log", "/a", "/b", "/c")
    times = {
        "warmup_end": {"absolute": EPOCH + 100},
        "exploit": [{"absolute": EPOCH + 100.5, "name": "attack"}],
    }
    with zipfile.ZipFile("run.zip", "w") as archive:
        archive.write("run.log")
        archive.writestr("run.json", json.dumps({"exploit": True, "time": times}))
    assert tags_of(intrusion="run.zip") == [0, 0, 0, 1, 1]


def test_a_path_that_is_no_utf8_is_cached():
    opening(name := "caf\udce9.log", "/a")
    assert load_dataset(normal=name).traces.sources[0].path.startswith("caf")
    assert list(Path("cache/parsed").iterdir())
