"""What the tagger can learn from beside each trace's label: kinds, labelled calls, and another tagger."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from examples import ATTACK, fit, fitted, labelled, normal_calls, synthetic

import tracecrf
from tracecrf import Detector, TaggerModule, TracecrfError, TraceDataModule, Traces
from tracecrf.datasets.memory import from_memory

DEEDS = {"shell": ATTACK, "miner": ["clone", "mmap", "mprotect"] * 9, "wiper": ["getdents64", "unlink"] * 12}


def of_kinds(seed):
    generator, kinds = np.random.default_rng(seed), [""] * 60 + [*DEEDS] * 10
    runs = [normal_calls(generator, 25) + DEEDS.get(kind, []) + normal_calls(generator, 25) for kind in kinds]
    return from_memory(Traces.from_calls(runs), [int(bool(kind)) for kind in kinds], kinds=kinds)


def test_scans_name_each_kind_or_say_that_it_is_like_none(tmp_path):
    fit(of_kinds(0), options={"tags": "kinds"}).save(tmp_path / "detector")
    detector, test = Detector.load(tmp_path / "detector"), of_kinds(1)
    assert [finding["kind"] for finding in detector.scan(test.traces)[60:]] == [*DEEDS] * 10
    assert detector.score(test.traces).tolist() == fit(of_kinds(0)).score(test.traces).tolist()
    calls = normal_calls(np.random.default_rng(0), 200)
    two, new = detector.scan(
        Traces.from_calls([calls + DEEDS["miner"] + calls + DEEDS["wiper"] + calls, calls + ["ptrace"] * 9])
    )
    assert [span["kind"] for span in two["spans"]] == ["miner", "wiper"]
    assert (new["score"] > 0, new["kind"]) == (True, "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tags": "kinds"}, "2 to 50 kinds"),
        ({"labels": "calls"}, "labels the calls"),
        ({"tags": 3}, "binary or kinds"),
    ],
)
def test_labels_that_the_data_lacks_are_explained(options, message):
    with pytest.raises(TracecrfError, match=message):
        fit(synthetic(), options=options)


def test_labelled_calls_teach_the_whole_of_an_attack():
    """Its second half is usual in itself, and only ever follows the first."""

    def data(seed):
        generator, deed = np.random.default_rng(seed), ["socket", "connect"] * 4 + ["fstat", "fsync"] * 10
        parts = [(normal_calls(generator), normal_calls(generator)) for _ in range(80)]
        runs = [a + deed * (at >= 60) + b + ["fstat", "fsync"] * 2 for at, (a, b) in enumerate(parts)]
        tags = [
            [0] * len(a) + [1] * len(deed) * (at >= 60) + [0] * (len(b) + 4)
            for at, (a, b) in enumerate(parts)
        ]
        traces = replace(Traces.from_calls(runs), tags=np.concatenate(tags).astype(np.int8))
        return from_memory(traces, [0] * 60 + [1] * 20)

    test, errors = data(1).traces, {}
    for labels in ("traces", "calls"):
        chances = np.concatenate(fit(data(0), ngram=2, options={"labels": labels}).marginals(test))
        errors[labels] = np.sum((chances > 0.5) != test.tags)
    assert errors["calls"] <= 20 < errors["traces"]


def test_a_warm_start_matches_embeddings_by_name(tmp_path):
    source, generator = fitted("crf"), np.random.default_rng(0)
    source.save(tmp_path / "source")
    data = labelled(
        [["accept", *normal_calls(generator)] for _ in range(20)], [["bind", "read"] * n for n in range(1, 9)]
    )
    module = TaggerModule.for_data(
        TraceDataModule(data.traces, data.labels, ngram=4, init_from=tmp_path / "source")
    )
    ours, theirs = module.tagger, source.model
    tokens = [model.vocabulary.names.index("read") for model in (ours, theirs)]
    assert tokens[0] != tokens[1]
    assert torch.equal(
        ours.network.embedding.weight[tokens[0]].double(), theirs.network.embedding.weight[tokens[1]]
    )
    assert torch.equal(ours.network.encoder[1].weight.double(), theirs.network.encoder[1].weight)

    numbers = [[1, 2, 3] * n for n in range(1, 21)]
    with pytest.raises(TracecrfError, match="knows none of these calls"):
        tracecrf.train(numbers, [0] * 10 + [1] * 10, init_from=tmp_path / "source")
