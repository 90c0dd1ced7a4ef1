"""The tagger under Lightning's Trainer, as a researcher drives it."""

import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tracecrf import Detector, read_traces


@pytest.fixture
def tagger(small):
    return [*small[1:], "model.min_batches=4", "model.validation.most_fits=1"]


def scalars(run, tag):
    events = EventAccumulator(str(run)).Reload().Scalars(tag)
    assert np.diff([event.step for event in events]).tolist() == [1] * (len(events) - 1)
    return [event.value for event in events]


def scores(run):
    return Detector.load(f"{run}/detector.safetensors").score(read_traces("normal.int", "attack.int"))


def f1(run):
    return json.loads(Path(run, "metrics.json").read_text())["f1"]


def test_the_default_run_shows_falling_losses_per_epoch(train):
    assert train("model=crf", "ngram=6", "hydra.run.dir=run").code == 0
    for tag in ("train/loss", "val/loss"):
        losses = scalars("run", tag)
        assert losses[-1] < losses[0]
    assert len(scalars("run", "val/auroc")) == len(losses) > 2
    assert f1("run") > 0.95


def test_each_option_changes_the_fit(train, tagger):
    options = [
        *("trainer.max_epochs=3", "trainer.precision=bf16-mixed", "trainer.precision=64-true"),
        *("trainer.gradient_clip_val=0.001", "+trainer.accumulate_grad_batches=2", "model.lr=3e-3"),
        *("model.batch_size=8", "model.embedding_size=8", "model/encoder=gru", "model/pooling=attention"),
        *("model.validation.refit=false", "model.priors.contrast=[0,0]"),
    ]
    for number, option in enumerate(["seed=0", *options]):
        result = train(*tagger, "trainer.max_epochs=2", option, f"hydra.run.dir={number}")
        assert result.code == 0, result.err
    assert [len(scalars(run, "val/loss")) for run in "01"] == [2, 3]
    models = [Detector.load(f"{number}/detector.safetensors").model for number in range(len(options) + 1)]
    traces = read_traces("normal.int", "attack.int")
    assert len({model.whole_log_odds(traces).tobytes() for model in models}) == len(models)


def test_early_stopping_and_loggers_come_from_their_groups(train, tagger):
    impatient = ["callbacks.early_stopping.patience=1", "callbacks.early_stopping.min_delta=100"]
    assert train(*tagger, *impatient, "hydra.run.dir=a").code == 0
    assert len(scalars("a", "val/loss")) == len(scalars("a", "refit/loss")) == 2
    assert (
        train(*tagger, *impatient, f"ckpt_path={next(Path('a').rglob('last.ckpt'))}", "hydra.run.dir=c").code
        == 0
    )
    assert scores("c").tolist() == scores("a").tolist()
    assert train(*tagger, "callbacks=none", "logger=csv", "trainer.max_epochs=2", "hydra.run.dir=b").code == 0
    assert not list(Path("b").rglob("*.ckpt"))
    assert "val/auroc" in min(Path("b").rglob("metrics.csv")).read_text()


def test_a_baseline_says_that_it_has_no_epochs(train, small):
    assert "has no use for trainer.max_epochs" in train(*small, "trainer.max_epochs=3").err


@pytest.mark.parametrize("split", ["holdout", "cv"])
def test_a_resumed_run_ends_as_an_unbroken_one(train, tagger, split):
    options = [
        *tagger,
        "trainer.max_epochs=4",
        f"split={split}",
        "split.folds=2",
        "model.validation.refit=false",
    ]
    assert train(*options, "callbacks.model_checkpoint.save_top_k=-1", "hydra.run.dir=a").code == 0
    [checkpoint] = Path("a").glob("*fold_0/checkpoints/epoch_001.ckpt")
    assert train(*options, f"ckpt_path={checkpoint}", "hydra.run.dir=b").code == 0
    tag = "per_fold/val/loss/0" if split == "cv" else "val/loss"
    assert scalars("b", tag) == scalars("a", tag)[2:]
    assert Path("a/predictions.csv").read_text() == Path("b/predictions.csv").read_text()
    assert train(*options, f"ckpt_path={checkpoint.with_name('last.ckpt')}", "hydra.run.dir=c").code == 0
    assert Path("a/predictions.csv").read_text() == Path("c/predictions.csv").read_text()
    assert "other data, or with other options" in train(*options, "seed=1", f"ckpt_path={checkpoint}").err


def test_a_checkpoint_runs_no_code_and_a_strangers_is_kept(train, tagger):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    options = [*tagger, "trainer.max_epochs=1", "hydra.run.dir=run"]
    train(*options)
    [last] = Path("run").rglob("last.ckpt")
    train(*options)
    assert sorted(path.name for path in last.parent.iterdir()) == ["epoch_000.ckpt", "last.ckpt"]
    torch.save(torch.load(last) | {"extra": Payload()}, last)
    content = last.read_bytes()
    assert "holds code" in train(*options, f"ckpt_path={last}").err
    assert train(*options).code == 0
    assert (last.read_bytes(), Path("ran").exists()) == (content, False)


def test_sigterm_stops_a_fit_and_leaves_a_checkpoint(tagger, start_training):
    process = start_training(
        *tagger, "trainer.max_epochs=100000", "callbacks=model_checkpoint", "hydra.run.dir=run"
    )
    while not list(Path("run").glob("*/checkpoints/last.ckpt")):
        assert process.poll() is None
        time.sleep(0.1)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 130
    assert not Path("run/metrics.json").exists()
    assert torch.load(next(Path("run").rglob("last.ckpt")))["global_step"] > 0


def test_two_processes_share_each_epoch(tagger, start_training, train):
    options = [*tagger, "trainer.accelerator=cpu", "trainer.max_epochs=6", "model.new_call=0"]
    options += ["model.priors.contrast=[0,1]", "model.validation.refit=false", "callbacks=model_checkpoint"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    process = start_training(*options, "trainer.devices=2", "hydra.run.dir=two", env=loopback)
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    assert "pytorch_lightning" not in errors
    train(*options, "hydra.run.dir=one")
    one, two = (torch.load(next(Path(run).rglob("last.ckpt")))["global_step"] for run in ("one", "two"))
    assert (one, two, f1("two")) == (24, 12, 1.0)
    assert scalars("two", "val/loss")[-1] < scalars("two", "val/loss")[0]
    assert np.corrcoef(scores("one"), scores("two"))[0, 1] > 0.9


def test_a_sweep_of_parts_names_them_in_its_report(train, tagger):
    parts = ["model/encoder=conv,none", "model/pooling=stretch,tfidf", "trainer.max_epochs=1"]
    assert train("-m", *tagger, *parts, "hydra/launcher=basic", "hydra.sweep.dir=sweep").code == 0
    report = Path("sweep/report.csv").read_text()
    assert report.count("finished") == 4
    assert "encoder=none pooling=tfidf" in report
    assert "tracecrf.models" not in report


def test_a_fit_that_stops_within_its_first_epoch_gives_a_detector(train, tagger):
    assert train(*tagger, "model.min_batches=8", "trainer.max_steps=5", "hydra.run.dir=run").code == 0
    assert np.isfinite(scores("run")).all()
    result = train(*tagger, "callbacks.early_stopping.monitor=val/absent")
    assert (result.code, "val/absent" in result.err) == (2, True)


def test_without_a_refit_the_epoch_that_a_checkpoint_finds_best_is_kept(train, tagger):
    worst_is_best = ["callbacks.model_checkpoint.monitor=val/loss", "callbacks.model_checkpoint.mode=max"]
    options = [*tagger, "trainer.max_epochs=4", "model.validation.refit=false", *worst_is_best]
    assert train(*options, "hydra.run.dir=run").code == 0
    [best] = Path("run").rglob("epoch_000.ckpt")
    kept = Detector.load("run/detector.safetensors").model.network.embedding.weight
    assert torch.equal(kept.float(), torch.load(best)["state_dict"]["tagger.network.embedding.weight"])


def test_a_users_trainer_class_is_used(train, tagger, monkeypatch):
    Path("own_trainer.py").write_text(
        "import pathlib, pytorch_lightning\n"
        "class Marking(pytorch_lightning.Trainer):\n"
        "    def fit(self, *arguments, **options):\n"
        "        pathlib.Path('marked').touch()\n"
        "        super().fit(*arguments, **options)\n"
    )
    monkeypatch.syspath_prepend(".")
    assert train(*tagger, "trainer.max_epochs=1", "+trainer._target_=own_trainer.Marking").code == 0
    assert Path("marked").exists()
    assert "or a subclass" in train(*tagger, "+trainer._target_=pathlib.Path").err
