"""The Lightning module around the tagger."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.nn.functional import softplus
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAUROC, BinaryAveragePrecision

from tracecrf.errors import TracecrfError
from tracecrf.models.tagger.model import Tagger
from tracecrf.models.tagger.poolings import Tagging
from tracecrf.training.checkpoints import FINGERPRINT_KEY
from tracecrf.training.datamodule import Batch
from tracecrf.training.settings import Settings


class TaggerModule(LightningModule):
    """Each pooling has a loss of its own, so that none can leave the others with nothing to learn."""

    epochs_done: Tensor
    validation_losses: Tensor
    """Of each pooling, at the last validation."""

    def __init__(
        self, tagger: Tagger, settings: Settings, total_weight: float, seed: int, fingerprint: str, stage: str
    ) -> None:
        super().__init__()
        self.tagger, self.settings, self.total_weight = tagger, settings, total_weight
        self.seed, self.fingerprint, self.stage = seed, fingerprint, stage
        metrics = {"auroc": BinaryAUROC, "average_precision": BinaryAveragePrecision}
        self.metrics = MetricCollection(
            {name: metric(validate_args=False) for name, metric in metrics.items()}, prefix="val/"
        )
        # Buffers, since only the state dict comes back from the processes of DDP.
        self.register_buffer("epochs_done", torch.zeros((), dtype=torch.long))
        self.register_buffer("validation_losses", torch.ones(len(tagger.weights)))
        self._unlogged: dict[str, list[tuple[Tensor, int]]] = {stage: [], "val": []}

    def forward(self, batch: Batch) -> tuple[Tensor, Tagging]:
        """Poolings by examples: the log-odds of each example's worst frame."""
        network = self.tagger.network
        tagging = network.tag(batch.inputs)
        by_frame = [odds.to(batch.weights.dtype) for odds in network.pool(tagging, batch.inputs).values()]
        log_odds = torch.stack(by_frame)
        if batch.frames.size(1) > 1:
            worst = batch.frames[:, 0] + log_odds.detach()[:, batch.frames].argmax(2)
            log_odds = log_odds.gather(1, worst)
        return log_odds, tagging

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        log_odds, tagging = self(batch)
        loss = self._losses(log_odds, batch).sum()
        self._unlogged[self.stage].append((loss.detach(), len(batch)))
        if self.trainer.is_last_batch:  # Callbacks end an epoch before the module does.
            self._log_means(self.stage, ["loss"])
        deviations, encoded = self.tagger.network.deviations(), tagging.encoded.to(loss.dtype)
        loss = loss.add(deviations.dot(deviations), alpha=0.5 / self.total_weight)
        # Unchecked, the encoder sinks familiar windows so low that a few of them cancel an attack.
        return loss.add(encoded.dot(encoded), alpha=self.settings.activity_penalty / len(encoded))

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        stacked, _ = self(batch)
        losses = self._losses(stacked, batch).sum(1)
        self._unlogged["val"].append((torch.cat([losses.sum(0, keepdim=True), losses]), len(batch)))
        log_odds = dict(zip(self.tagger.weights, stacked, strict=True))
        chain = log_odds.get(self.tagger.chain_name or "", torch.zeros_like(batch.weights))
        scores = self.tagger.mixed(chain, self.tagger.weighted_sum(log_odds))
        # torchmetrics would apply a sigmoid, under which large scores tie.
        self.metrics.update(0.5 + scores.double().atan() / math.pi, batch.labels.long())

    def on_validation_epoch_end(self) -> None:
        self._log_means("val", ["loss", *(f"loss_{name}" for name in self.tagger.weights)])
        self.log_dict(self.metrics.compute())
        self.metrics.reset()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        settings = self.settings
        # Fused steps are the fastest, but Lightning cannot clip their gradients under mixed precision.
        fused = self.device.type in ("cpu", "cuda") and not self.trainer.gradient_clip_val
        optimizer = torch.optim.AdamW(
            self.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=fused
        )
        rate = partial(_warm_cosine, steps=self.trainer.estimated_stepping_batches, warmup=settings.warmup)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate(step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_epoch_start(self) -> None:
        torch.manual_seed(hash((self.seed, self.current_epoch, self.global_rank)) % 2**32)
        self.epochs_done.fill_(self.current_epoch + 1)

    def on_train_epoch_end(self) -> None:
        self._log_means(self.stage, ["loss"])  # Of an epoch that was cut short.
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            raise TracecrfError("training diverged: set a lower model.lr")
        for place, name in enumerate(self.tagger.weights):
            self.validation_losses[place] = float(self.trainer.callback_metrics.get(f"val/loss_{name}", 1.0))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[FINGERPRINT_KEY] = self.fingerprint

    def _losses(self, log_odds: Tensor, batch: Batch) -> Tensor:
        knee = self.settings.loss_knee
        return (softplus(log_odds * batch.signs) / knee).log1p() * (knee * batch.weights)

    def _log_means(self, stage: str, names: list[str]) -> None:
        """Once an epoch, since a call of `log` costs a third as much as a small step."""
        if steps := self._unlogged[stage]:
            values, sizes = zip(*steps, strict=True)
            means = np.average(torch.stack(values).numpy(force=True), axis=0, weights=sizes)
            named = {
                f"{stage}/{name}": mean for name, mean in zip(names, np.ravel(means).tolist(), strict=True)
            }
            self.log_dict(named, on_step=False, on_epoch=True, sync_dist=True, batch_size=sum(sizes))
            steps.clear()


def _warm_cosine(step: int, steps: float, warmup: float) -> float:
    if math.isinf(steps):
        return 1.0
    return min(
        (step + 1) / max(warmup * steps, 1), (1 + math.cos(math.pi * min(step / max(steps, 1), 1))) / 2
    )
