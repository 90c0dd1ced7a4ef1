"""What holds for every model."""

import gc
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from examples import (
    ATTACK,
    ENCODERS,
    MODELS,
    fit,
    fitted,
    labelled,
    normal_calls,
    part,
    shifted_mix,
    synthetic,
)

from tracecrf import Detector, TracecrfError, Traces
from tracecrf.datasets.memory import from_memory
from tracecrf.features.frames import Frames
from tracecrf.models.corpus import Sequences
from tracecrf.models.tagger.model import Tagger
from tracecrf.traces import Source
from tracecrf.training.datamodule import Batch
from tracecrf.training.fitting import Fitter


@pytest.mark.parametrize("model", MODELS)
def test_life_cycle(model, tmp_path):
    test = synthetic(seed=1)
    scores = fitted(model).score(test.traces)
    assert scores.dtype == np.float64
    assert (scores[test.labels == 1] > 0).all()
    # Normal traces' counts vary, and knn's threshold passes over the five highest of 120.
    assert (scores[test.labels == 0] > 0).mean() <= (5 / 120 if model == "knn" else 0)
    fitted(model).save(tmp_path / "detector.safetensors")
    assert Detector.load(tmp_path / "detector.safetensors").scan(test.traces) == fitted(model).scan(
        test.traces
    )


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("n", [1, 8, 20])
def test_short_traces_and_unknown_calls_get_a_score(model, n):
    data = labelled([["read"], ["read", "close"], ["poll"] * 9 + ["read"]], [["execve"], ["execve", "dup2"]])
    odd = Traces.from_calls([["read"], ["ptrace"], ["read", "-1", "ptrace"] * 9, []])
    assert np.isfinite(fit(data, model, n).score(odd)).all()


@pytest.mark.parametrize("model", MODELS)
def test_a_fit_frees_its_training_data_at_once(model):
    def alive():
        return sum(type(thing) in (Sequences, Frames, Batch, Tagger) for thing in gc.get_objects())

    fitted(model)  # Compiling a kernel leaves frames behind.
    gc.collect()
    gc.disable()
    try:
        before = alive()
        fit(synthetic(), model)
        assert alive() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("model", [*MODELS, "mix"])
def test_held_out_traces_and_labels_change_nothing(model):
    data, name = (shifted_mix(), "ensemble") if model == "mix" else (synthetic(), model)
    count = len(data.labels)
    train = np.flatnonzero(np.arange(count) % 5 != 0)
    sequences = list(data.traces)
    for trace in range(0, count, 5):
        sequences[trace] = (
            sequences[trace + 1] if trace % 2 else ["accept", *reversed(sequences[trace]), *ATTACK]
        )
    flipped = np.where(np.arange(count) % 5, data.labels, 1 - data.labels)
    changed = from_memory(Traces.from_calls(sequences), flipped)
    first, second = (
        fit(version, name, 1 if model == "mix" else 3, train, alarm_budget=0.05)
        for version in (data, changed)
    )
    assert first.model.vocabulary == second.model.vocabulary
    assert (first.threshold, first.alert_margin) == (second.threshold, second.alert_margin)
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("model", ["nb", "markov", "stide", "crf"])
def test_an_alarm_budget_is_met_on_new_normal_traces(model):
    generator = np.random.default_rng(0)

    def traces(count, calls):
        shares = 0.7 ** np.arange(calls)
        return generator.choice(calls, (count, 150), p=shares / shares.sum()).tolist()

    detector = fit(labelled(traces(600, 12), traces(30, 20)), model, 3, alarm_budget=0.1)
    assert (
        0.04 < (detector.score(Traces.from_calls(traces(2000, 12))) > 0).mean() < 0.17
    )  # It is set by 120 traces.


def test_a_budget_that_the_data_cannot_support_is_noted():
    fitter = Fitter(synthetic(attacks=1), model={"name": "svm"}, ngram=3, alarm_budget=0.001)
    fitter.fit(np.arange(121))
    assert "too few normal traces to support an alarm budget of 0.001, which takes 999" in fitter.notes[0]


def test_a_supervised_model_without_intrusions_names_those_that_need_none():
    with pytest.raises(TracecrfError, match="model=stide"):
        fit(synthetic(attacks=0), "svm")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("nb", {"alpha": 0}, "above 0"),
        ("stide", {"frame": 1.5}, "whole number"),
        ("nb", {"alfa": 1}, "the nearest is model.alpha"),
        ("crf", {"embeding": 1}, "the nearest is model.embedding_size"),
        ("crf", {"priors": {"enter": 3}}, "mean, standard deviation"),
        ("crf", {"lr": -1}, "above 0"),
        ("crf", {"frame": 1 << 20}, "model.frame must be a whole number from 1 to 32768"),
        ("crf", part("gru") | {"embedding_size": 0}, "model.embedding_size must be"),
        ("crf", {"encoder": part("gru")["encoder"] | {"layers": "two"}}, "encoder.layers must be a whole"),
        ("ensemble", {"guard": {"fade": 0}}, "model.guard.fade must be a number above 0"),
        ("crf", {"cuda_graphs": True}, "needs trainer=gpu"),
        ("crf", {"lr": 1e30}, "lower model.lr"),
        ("crf", {"encoder": {"_target_": "absent.Encoder"}}, "cannot import"),
        ("crf_format1", {}, "no way to be fitted"),
        ("os.system", {}, "no installed"),
    ],
)
def test_wrong_options_are_explained(model, options, message):
    with pytest.raises(TracecrfError, match=message):
        fit(synthetic(), model, options=options)


def test_error_names_tell_apart_what_bare_calls_cannot(tmp_path):
    generator = np.random.default_rng(0)
    runs = [normal_calls(generator) for _ in range(30)]
    data = labelled(runs, runs[:10])
    failing = np.repeat(data.labels, data.traces.lengths) * (
        data.traces.calls == data.traces.vocabulary.index("openat")
    )
    errors = {"errors": failing.astype(np.uint16), "error_names": ("", "EACCES")}
    data = replace(data, traces=replace(data.traces, sources=(Source("log", "strace"),), **errors))
    fit(data, error_names=True).save(tmp_path / "detector.safetensors")
    detector = Detector.load(tmp_path / "detector.safetensors")
    assert (detector.score(data.traces) > 0).tolist() == (data.labels == 1).tolist()
    with pytest.raises(TracecrfError, match="no error names"):
        detector.score(Traces.from_calls(runs))
    with pytest.raises(TracecrfError, match="error_names=true, but <memory> has no error names"):
        fit(synthetic(), error_names=True)


def test_every_life_cycle_runs_on_a_device_that_refuses_mixed_tensors():
    parts = [*ENCODERS[1:], "marginals", "attention", "mix", "context/tcn"]
    script = Path(__file__).parents[1] / "support/on_stand_in.py"
    process = subprocess.run([sys.executable, script, *MODELS, *parts], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout)
    assert {name for name, result in results.items() if not result["fitted there"]} == {"stide"}
    assert {name for name, result in results.items() if result["scored there"]} == {"crf", "ensemble", *parts}
    assert min(result["ranked"] for result in results.values()) > 0.8


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model", [*MODELS, "mix"])
def test_cuda_gives_the_verdicts_of_the_cpu(model):
    make, name, n = (shifted_mix, "ensemble", 1) if model == "mix" else (synthetic, model, 4)
    test = make(seed=1).traces
    verdicts = fit(make(), name, n, device="cuda").score(test) > 0
    assert verdicts.tolist() == (fitted(model).score(test) > 0).tolist()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("variant", ["conv", "gru", "context/tcn"])
def test_cuda_graphs_train_the_same_tagger(variant):
    data, options = synthetic(), part(variant) | {"min_batches": 3, "validation": {"most_fits": 1}}
    plain, graphed = (
        fit(data, options=options | {"cuda_graphs": graphs}, device="cuda").model.whole_log_odds(data.traces)
        for graphs in (False, True)
    )
    np.testing.assert_allclose(graphed, plain, rtol=0.01, atol=0.05)


def test_more_kinds_of_call_than_tokens_are_refused():
    with pytest.raises(TracecrfError, match="more than 65,534 different calls"):
        fit(labelled([[f"c{call}" for call in range(65_534)]], [["execve"]]), "nb", 1)
