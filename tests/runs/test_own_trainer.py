"""The tagger as a plain LightningModule, under a Trainer or a loop of the user's own."""

from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning
import torch
from examples import busy, synthetic

import tracecrf
from tracecrf import Detector, TaggerModule, TraceDataModule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def in_memory(data, **options):
    return TraceDataModule(data.traces, data.labels, **options)


def test_the_lines_of_the_manual():
    data = tracecrf.TraceDataModule(data="sample")
    data.setup("fit")
    batch = next(iter(data.train_dataloader()))
    module = tracecrf.TaggerModule.for_data(data)
    trainer = pytorch_lightning.Trainer(max_epochs=2)
    trainer.fit(module, data)
    assert trainer.test(module, data)[0]["test/auroc"] > 0.99
    loaded = tracecrf.TaggerModule.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert ((loaded(batch) > 0) == batch.labels).float().mean() > 0.95
    scores = module.to_detector().score(data.test_traces)
    assert ((scores > 0) == data.test_labels).mean() > 0.95
    np.testing.assert_allclose(loaded.to_detector().score(data.test_traces), scores, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [{"model": "ensemble"}, {"context": "gru", "ngram": 2}, {"model": {"encoder": "lstm", "lr": 0.01}}],
)
@pytest.mark.parametrize("attacks", [12, 0])
def test_a_checkpoint_holds_all_of_a_module(options, attacks):
    data = in_memory(synthetic(attacks=attacks))
    module, trainer = (
        TaggerModule.for_data(data, min_batches=2, **options),
        pytorch_lightning.Trainer(max_epochs=1),
    )
    trainer.fit(module, data)
    trainer.save_checkpoint("last.ckpt")
    TaggerModule.load_from_checkpoint("last.ckpt").to_detector().save("detector.safetensors")
    scores = Detector.load("detector.safetensors").score(data.test_traces)
    np.testing.assert_allclose(scores, module.to_detector().score(data.test_traces), atol=1e-4)


class Mean(torch.nn.Module):
    def __init__(self, width, steps):
        super().__init__()

    def forward(self, steps):
        return steps.mean(1)


def test_a_loop_with_no_trainer_learns_through_forward():
    data = in_memory(busy(), ngram=2)
    module = TaggerModule.for_data(data, context=Mean)
    optimizer, losses = torch.optim.Adam(module.parameters(), 0.02), []
    for _ in range(3):
        for batch in data.train_dataloader():
            loss = torch.nn.functional.binary_cross_entropy_with_logits(module(batch), batch.labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[-1] < losses[0] / 4
    assert ((module.to_detector().score(data.test_traces) > 0) == data.test_labels).mean() > 0.9


def test_the_checkpoint_of_a_run_opens_as_a_module(train, small):
    assert train(*small[1:], "trainer.max_epochs=2", "hydra.run.dir=run").code == 0
    [path] = Path("run").rglob("last.ckpt")
    data = TraceDataModule(overrides=small[1:])
    batch = next(iter(data.test_dataloader()))
    log_odds = TaggerModule.load_from_checkpoint(path)(batch)
    assert log_odds[batch.labels == 1].min() > log_odds[batch.labels == 0].max()


def test_a_model_without_epochs_is_refused():
    with pytest.raises(tracecrf.TracecrfError, match="not trained by Lightning"):
        TaggerModule.for_data(in_memory(synthetic()), model="svm")
