import csv
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from examples import (
    ATTACK,
    CONTEXTS,
    ENCODERS,
    POOLINGS,
    attacked_calls,
    data_for,
    fit,
    fitted,
    foreign_marks,
    labelled,
    normal_calls,
    part,
    sample_holdout,
    shifted_mix,
    synthetic,
)
from pytorch_lightning.loggers import CSVLogger

from tracecrf import Detector, Traces
from tracecrf.features.frames import Frames
from tracecrf.features.history import tokenise
from tracecrf.models.tagger.poolings import Pooling
from tracecrf.packaged import packaged_config
from tracecrf.training.examples import Examples
from tracecrf.training.fitting import Fitter
from tracecrf.training.setup import FitSetup


@pytest.mark.parametrize("model", ["crf", "stide"])
def test_length_neither_raises_an_alarm_nor_hides_a_late_attack(model):
    short = Traces.from_calls([normal_calls(np.random.default_rng(1), 250), ATTACK])
    body, attack = np.split(short.calls, short.offsets[1:2])
    long = np.tile(body, 10_000_000 // len(body))
    calls = np.concatenate([long, long, attack])
    traces = replace(short, calls=calls, offsets=np.array([0, len(long), len(calls)]))
    assert (fitted(model).score(traces) > 0).tolist() == [False, True]


def test_calls_that_training_never_saw_count_as_evidence():
    assert fitted("crf").score(Traces.from_calls([["ptrace"] * 30])) > 0


def test_a_heap_layout_that_only_the_attacks_had_is_no_evidence():
    generator = np.random.default_rng(0)
    usual, shifted = (
        ["mmap", "brk", "lseek", "ioctl", "mmap"],
        ["mmap", "lseek", "brk", "ioctl", "brk", "mmap"],
    )
    normal = [usual + normal_calls(generator) for _ in range(30)]
    detector = fit(labelled(normal, [shifted + attacked_calls(generator) for _ in range(30)]))
    calls = shifted + normal_calls(generator)
    assert (detector.score(Traces.from_calls([calls, calls + ["brk"] * 60])) > 0).tolist() == [False, True]


@pytest.mark.parametrize("model", ["crf", "svm", "nb", "markov"])
def test_innocent_processes_of_an_intrusive_capture_teach_nothing(model):
    generator = np.random.default_rng(0)
    captured = [attacked_calls(generator) if at % 10 == 0 else normal_calls(generator) for at in range(100)]
    data = labelled([normal_calls(generator) for _ in range(100)], captured)
    captures = np.arange(200) // 10
    detector = fit(replace(data, groups=captures, captures=captures), model, 3)
    test = synthetic(seed=9)
    assert (detector.score(test.traces) > 0).tolist() == (test.labels == 1).tolist()


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_spans_find_the_foreign_stretch_of_held_out_sample_runs(seed):
    data, train, test = sample_holdout(seed)
    held_out, marks = data.traces.take(test), foreign_marks()
    found = []
    for process, finding in zip(held_out.processes, fit(data, "crf", 6, train).scan(held_out), strict=True):
        if any(foreign := marks[process]):
            spanned = [
                at for span in finding["spans"] for at in range(span["first_call"], span["last_call"] + 1)
            ]
            found.append(any(foreign[at] for at in spanned) and len(spanned) <= 2 * sum(foreign))
    assert len(found) >= 5
    assert np.mean(found) >= 0.9


def test_the_score_is_above_zero_just_where_the_crf_tags_an_intrusion():
    detector, generator = fit(synthetic(), options=part("context/none")), np.random.default_rng(5)
    traces = Traces.from_calls([normal_calls(generator, 9) + ATTACK[:length] for length in range(7)])
    tagger = detector.model
    tagger.network.crf.enter.mean -= float(tagger.threshold)
    tagger.threshold.zero_()
    inputs = tagger.network.prepare(
        Frames.of(*tokenise(traces, tagger.vocabulary)[:2], tagger.vocabulary), []
    )
    emissions = torch.nn.functional.pad(
        tagger.network.tag(inputs).emissions[inputs.chains.rows, None], (1, 0)
    )
    tags = tagger.network.crf.decode(emissions, offsets=torch.from_numpy(traces.offsets)).numpy()
    flagged = np.add.reduceat(tags, traces.offsets[:-1]) > 0
    assert 0 < flagged.sum() < len(traces)
    assert flagged.tolist() == (detector.score(traces) > 0).tolist()
    assert tagger.tags(traces, 0.0).tolist() == tags.astype(bool).tolist()
    marginals = tagger.network.crf.marginals(emissions, offsets=torch.from_numpy(traces.offsets))
    np.testing.assert_allclose(tagger.marginals(traces), marginals[:, 1], rtol=1e-9)


@pytest.mark.parametrize("model", ["crf", "ensemble"])
def test_marginals_cover_an_unknown_call_and_the_calls_that_are_passed_over(model):
    tagger, calls = fitted(model).model, normal_calls(np.random.default_rng(3))
    attacked = [*calls, *ATTACK[:-1], "futex", ATTACK[-1]]
    traces = Traces.from_calls([attacked, ["brk"], [], ["brk", *calls], ["brk", "setuid", *calls]])
    attack, lone, _, normal, stray = np.split(tagger.marginals(traces), traces.offsets[1:-1])
    assert attack[-2] == attack[-3] > 0.5 > attack[0]
    assert lone.tolist() == [0]
    assert 0 < normal[0] == normal[1] <= normal.max() < 0.01
    assert stray[:2].min() > 0.95
    assert stray[-1] < 0.01
    assert tagger.marginals(Traces.from_calls([[]])).size == 0


def test_one_unknown_call_is_an_intrusion_unless_normal_traces_have_calls_of_their_own():
    generator = np.random.default_rng(3)
    calls = normal_calls(generator)
    stray = Traces.from_calls([[*calls, "setuid", *calls]])
    [finding] = fitted("crf").scan(stray)
    assert finding["spans"][0]["first_call"] == len(calls)
    varied = [[*normal_calls(generator), f"rare{run}"] for run in range(40)]
    assert fit(labelled(varied, [attacked_calls(generator) for _ in range(12)])).score(stray) < 0


def test_the_ensemble_is_the_weighted_sum_that_its_config_gives():
    weights = {name: each["weight"] for name, each in packaged_config("model", "ensemble")["pooling"].items()}
    assert fitted("mix").model.describe()["pooling"] == weights
    test = shifted_mix(seed=1)
    assert ((fitted("mix").score(test.traces) > 0) == test.labels).mean() > 0.98


def test_a_part_that_nothing_reads_changes_nothing_and_is_noted():
    data, scores = synthetic(), []
    for options in (part("conv"), part("transformer") | part("context/gru") | {"embedding_size": 4}):
        fitter = Fitter(data, model={"name": "crf", "min_batches": 1, **part("kernel"), **options}, ngram=2)
        detector = fitter.fit(np.arange(len(data.labels)))
        scores.append(detector.score(data.traces).tolist())
    assert scores[0] == scores[1]
    assert "The encoder, transformer, is unused" in fitter.notes[0]
    assert detector.model.describe()["unused"] == ["encoder", "context"]


class Largest(Pooling):
    def __init__(self, statistics, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, 1)

    def forward(self, tagging):
        values = self.linear(tagging.vectors)[tagging.chains.rows, 0]
        return torch.stack([own.max() for own in values.split(np.diff(tagging.chains.offsets).tolist())])


def test_a_users_pooling_finds_each_positions_vector_by_the_chains_rows():
    detector = fit(synthetic(), options={"pooling": {"largest": {"_target_": Largest, "weight": 1}}})
    test = synthetic(seed=1)
    assert (detector.score(test.traces) > 0).tolist() == (test.labels == 1).tolist()


@pytest.mark.parametrize(("limit", "epochs"), [({"max_steps": 5}, 2), ({"limit_train_batches": 2}, 3)])
def test_an_epoch_that_is_cut_short_logs_its_loss(limit, epochs, tmp_path):
    data, logger = synthetic(), CSVLogger(tmp_path)
    fitter = Fitter(
        data,
        model={"name": "crf", "min_batches": 3, "batch_size": 64, "validation": {"refit": False}},
        ngram=4,
    )
    trainer = packaged_config("trainer", "default") | {"max_epochs": 3} | limit
    fitter.fit(np.arange(len(data.labels)), FitSetup(trainer=trainer, loggers=[logger]))
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert sum(bool(row["train/loss"]) for row in rows) == epochs


@pytest.mark.parametrize("normal_only", [False, True])
def test_frozen_weights_give_the_emissions_that_training_gives(normal_only):
    tagger = fit(
        synthetic(), options={"priors": {"ngram": [0.3, 3]}, "min_batches": 1}, normal_only=normal_only
    ).model
    windows = np.random.default_rng(0).integers(
        tagger.vocabulary.padding, size=(999, tagger.index.n), dtype=np.int32
    )
    windows = np.vstack([windows, tagger.index.windows_of(np.arange(tagger.index.size))])
    frozen = tagger.gains(windows, tagger.index.rows_of(windows))
    network = tagger.network.requires_grad_(True)
    inputs = network.prepare(Frames(windows, np.zeros(1, np.int32), np.arange(2)), [])
    np.testing.assert_allclose(
        frozen, (network.tag(inputs).emissions + network.crf.stay()).detach(), atol=1e-12
    )


def test_every_frame_of_a_long_trace_is_judged():
    detector = fit(shifted_mix(), "ensemble", 1, options={"frame": 200})
    usual, odd = shifted_mix(1, 1, 1).traces
    traces = [usual * 9 + usual[:9], usual * 9 + odd + usual * 9, usual * 9 + usual[:99] + odd]
    assert (detector.score(Traces.from_calls(traces)) > 0).tolist() == [False, True, True]


@pytest.mark.parametrize("variant", ENCODERS + CONTEXTS + POOLINGS)
def test_each_encoder_and_pooling_learns_and_is_saved(variant, tmp_path):
    test, detector = data_for(variant, 1), fitted(variant)
    assert ((detector.score(test.traces) > 0) == test.labels).mean() > 0.98
    detector.save(tmp_path / "detector")
    assert b"tracecrf.models" not in (tmp_path / "detector").read_bytes()
    assert Detector.load(tmp_path / "detector").scan(test.traces) == detector.scan(test.traces)


@pytest.mark.parametrize("variant", [*ENCODERS, *CONTEXTS[:3], "marginals", "attention", "mix"])
def test_gradient_descent_moves_every_part(variant):
    short, long = (
        fit(data_for(variant), options=part(variant) | {"lr": lr, "min_batches": 1, "weight_decay": 0}).model
        for lr in (1e-12, 1e-2)
    )
    before, after = (dict(model.named_parameters()) for model in (short, long))
    unmoved = {
        name for name in before.keys() & after.keys() if torch.allclose(before[name], after[name], 0, 1e-7)
    }
    assert len(after) > 5
    # Novelty learns from unfamiliar windows in normal traces, and these have none. Attention needs no chain.
    idle = "crf|emissions" if variant == "attention" else "novelty|unknown_call"
    assert not [name for name in unmoved if not re.search(idle, name)]


@pytest.mark.parametrize("variant", [*ENCODERS, *CONTEXTS, *POOLINGS, "mix"])
def test_a_score_does_not_depend_on_how_the_calls_arrive(variant):
    generator, tagger = np.random.default_rng(0), fitted(variant).model
    names = [*tagger.vocabulary.names, "-1", "ptrace", *["futex"] * 30]
    processes = [generator.choice(names, length).tolist() for length in (0, 1, 3, 500, 9000)]
    processes += [normal_calls(generator, 80_000)] * (
        variant in ("conv", "mix")
    )  # More than is scored at once.
    processes += [calls * 25 for calls in data_for(variant, 2, 1, 1).traces]
    whole = np.zeros(len(processes), tagger.state_type)
    levels = tagger.advance(whole, Traces.from_calls(processes))
    states, pieces = np.zeros_like(whole), []
    cuts = [[0, *np.sort(generator.integers(len(calls) + 1, size=7)), len(calls)] for calls in processes]
    for step in range(8):
        piece = Traces.from_calls(
            [calls[at[step] : at[step + 1]] for calls, at in zip(processes, cuts, strict=True)]
        )
        pieces.append(np.split(tagger.advance(states, piece), piece.offsets[1:-1]))
    np.testing.assert_allclose(tagger.score(states), tagger.score(whole), atol=1e-8)
    in_order = [piece for process in zip(*pieces, strict=True) for piece in process]
    np.testing.assert_allclose(np.concatenate(in_order), levels, atol=1e-8)
    ends = np.cumsum([len(calls) for calls in processes])
    assert (np.maximum.reduceat(levels, ends[:-1]) <= tagger.score(whole)[1:] + 1e-8).all()


@pytest.mark.parametrize("normal_only", [False, True])
def test_deeds_that_no_attack_example_showed_are_flagged(normal_only):
    data, train, test = sample_holdout(0)
    detector = fit(data, "crf", 6, train, normal_only=normal_only)
    normal = list(data.traces.take(test[data.labels[test] == 0]))
    deeds = [["setuid"], ["vfork", "wait4"], ["socket", "setsockopt", "bind", "listen", "close"]]
    odd = [[*normal[0][:-100], *deed, *normal[0][-100:]] for deed in deeds]
    assert (detector.score(Traces.from_calls(normal + odd)) > 0).tolist() == [False] * len(normal) + [
        True
    ] * 3


def test_a_large_class_is_sampled_and_keeps_its_weight():
    corpus = Fitter(synthetic(), model={"name": "crf"}, ngram=4).corpus
    examples = Examples.of(corpus, corpus.statistics, 2048, 4)
    sample = examples.at_most(30, 0)
    assert np.bincount(sample.labels).tolist() == [30, 12]
    np.testing.assert_allclose(*(np.bincount(part.labels, part.weights) for part in (sample, examples)))


@pytest.mark.parametrize(
    ("kinds", "encoder", "repays"),
    [(3, "gru", False), (5, "conv", False), (5, "gru", True), (99, "conv", True)],
)
def test_only_heavy_steps_repay_a_gpu(kinds, encoder, repays):
    calls = np.random.default_rng(0).integers(kinds, size=(80, 500)).tolist()
    fitter = Fitter(
        labelled(calls[:70], calls[70:]), model={"name": "crf", "batch_size": 64, **part(encoder)}, ngram=5
    )
    assert fitter.learner.repays_a_gpu(fitter.corpus) == repays
