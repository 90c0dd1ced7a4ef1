"""The Lightning module around the tagger."""

import math
from functools import partial
from typing import Any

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

    def forward(self, batch: Batch) -> tuple[dict[str, Tensor], Tagging]:
        """Each pooling's log-odds for each example, which are those of its worst frame."""
        tagging = self.tagger.network.tag(batch.inputs)
        by_frame = self.tagger.network.pool(tagging, batch.inputs)
        stacked = torch.stack([log_odds.to(batch.weights.dtype) for log_odds in by_frame.values()])
        return dict(zip(by_frame, stacked[:, batch.frames].amax(2), strict=True)), tagging

    def training_step(self, batch: Batch, *_: Any) -> Tensor:
        network, (log_odds, tagging) = self.tagger.network, self(batch)
        loss = self._losses(log_odds, batch).sum()
        self._log(f"{self.stage}/loss", loss, batch)
        # Unchecked, the encoder sinks familiar windows so low that a few of them cancel an attack.
        activity = network.emissions.linear(tagging.vectors).to(loss.dtype).square().mean()
        return loss + network.penalty() / self.total_weight + self.settings.activity_penalty * activity

    def validation_step(self, batch: Batch, *_: Any) -> None:
        log_odds, _tagging = self(batch)
        losses = self._losses(log_odds, batch)
        self._log("val/loss", losses.sum(), batch)
        for name, loss in zip(log_odds, losses, strict=True):
            self._log(f"val/loss_{name}", loss, batch)
        chain = log_odds.get(self.tagger.chain_name, torch.zeros_like(batch.weights))
        scores = self.tagger.mixed(chain, self.tagger.weighted_sum(log_odds))
        # torchmetrics would apply a sigmoid, under which large scores tie.
        self.metrics.update(0.5 + scores.double().atan() / math.pi, batch.labels)
        self.log_dict(self.metrics, on_step=False, on_epoch=True, batch_size=len(batch.labels))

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
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            raise TracecrfError("training diverged: set a lower model.lr")
        for place, name in enumerate(self.tagger.weights):
            self.validation_losses[place] = float(self.trainer.callback_metrics.get(f"val/loss_{name}", 1.0))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[FINGERPRINT_KEY] = self.fingerprint

    def _losses(self, log_odds: dict[str, Tensor], batch: Batch) -> Tensor:
        knee = self.settings.loss_knee
        losses = softplus(torch.stack(list(log_odds.values())) * (1 - 2 * batch.labels))
        return (torch.log1p(losses / knee) * batch.weights).sum(1) * (knee / batch.weights.sum())

    def _log(self, name: str, value: Tensor, batch: Batch) -> None:
        self.log(name, value, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch.labels))


def _warm_cosine(step: int, steps: float, warmup: float) -> float:
    if math.isinf(steps):
        return 1.0
    return min(
        (step + 1) / max(warmup * steps, 1), (1 + math.cos(math.pi * min(step / max(steps, 1), 1))) / 2
    )
