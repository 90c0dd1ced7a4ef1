"""The Lightning module around the tagger."""

import copy
import math
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.nn.functional import softplus
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAUROC, BinaryAveragePrecision

from tracecrf.errors import TracecrfError
from tracecrf.evaluation.detector import Detector
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.models.registry import find_model
from tracecrf.models.tagger.contexts import NeuralContext, Spans
from tracecrf.models.tagger.kernel import full_precision
from tracecrf.models.tagger.model import Tagger
from tracecrf.models.tagger.poolings import Tagging
from tracecrf.models.tagger.scoring import SPANS, support
from tracecrf.models.tagger.settings import Settings
from tracecrf.training import calibration
from tracecrf.training.checkpoints import FINGERPRINT_KEY
from tracecrf.training.datamodule import Batch, CorpusDataModule
from tracecrf.training.graphs import Step, captured
from tracecrf.training.inputs import Prepared, start
from tracecrf.training.splices import joined_spans

SPANS_PER_EXAMPLE = 8
"""For a neural context, drawn anew at each step."""


class TaggerModule(LightningModule):
    """The context and each pooling have their own loss, so that none leaves the others nothing to learn."""

    epochs_done: Tensor

    def __init__(
        self,
        tagger: Tagger | Mapping[str, Any],
        seed: int = 0,
        stage: str = "train",
        fingerprint: str = "",
        error_names: bool = False,
        **parts: Any,
    ) -> None:
        """`load_from_checkpoint` gives a description of the tagger, and takes the class of an `encoder` or
        `context` that no package registers."""
        super().__init__()
        self.tagger = tagger if isinstance(tagger, Tagger) else _described(tagger, parts)
        self.settings = Settings.of(self.tagger.options)
        self.seed, self.stage, self.fingerprint, self.error_names = seed, stage, fingerprint, error_names
        self._data: CorpusDataModule | None = None
        """What sets the thresholds, where the Trainer is the user's."""
        metrics = {"auroc": BinaryAUROC, "average_precision": BinaryAveragePrecision}
        self.metrics = MetricCollection(
            {name: metric(validate_args=False) for name, metric in metrics.items()}
        )
        # A buffer, since only the state dict comes back from the processes of DDP.
        self.register_buffer("epochs_done", torch.zeros((), dtype=torch.long))
        self._unlogged: dict[str, list[tuple[Tensor, int]]] = {}

    @classmethod
    def for_data(cls, data: Any, **options: Any) -> Self:
        """An untrained module for a `TraceDataModule`. The options are `tracecrf.train`'s for the model."""
        module = cls(data.new_tagger(**options), data.seed, error_names=data.error_names)
        start(module.tagger, data.examples, data.seed)
        module._data = data
        return module

    def to_detector(self) -> Detector:
        """A copy of the tagger as it is now, with its thresholds set on the validation traces."""
        tagger = copy.deepcopy(self.tagger)
        tagger.finish()
        if data := self._data:
            held_out = (
                [calibration.held_out_scores(tagger, data.validation, data.seed)] if data.validation else []
            )
            calibration.calibrate(tagger, data.train, held_out)
        return Detector(
            tagger, tagger.config, options=tagger.saved_options(tagger.options), error_names=self.error_names
        )

    def forward(self, batch: Batch) -> Tensor:
        """The log-odds that each trace is intrusive."""
        prepared = self._prepared(batch)
        return self._log_odds(prepared, *self._by_pooling(prepared))[: len(batch)]

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        prepared = self._prepared(batch)
        step: Step = partial(self._training_losses, prepared, batch.total_weight)
        if self.settings.cuda_graphs:
            step = batch.graph = batch.graph or captured(step, self.tagger.network)
        loss, penalty, *vectors = step()
        if vectors:
            loss = loss + self._context_loss(prepared, vectors[0], int(torch.randint(2**62, ())))
        if self._trainer:
            self._unlogged.setdefault(self.stage, []).append((loss.detach(), len(batch)))
            if self.trainer.is_last_batch:  # Callbacks end an epoch before the module does.
                self._log_mean(self.stage)
        return loss + penalty

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        prepared = self._prepared(batch)
        log_odds, tagging = self._by_pooling(prepared)
        losses = self._losses(log_odds, prepared.signs, prepared.weights).sum(1)
        total = losses.sum(0, keepdim=True) + self._context_loss(prepared, tagging.vectors, batch_idx)
        self._unlogged.setdefault("val", []).append((torch.cat([total, losses]), len(batch)))
        self._measure(self._log_odds(prepared, log_odds, tagging), prepared.labels)

    def on_validation_epoch_end(self) -> None:
        self._log_mean("val", *(f"loss_{name}" for name in self.tagger.weights))
        self._log_metrics("val")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._measure(self(batch), batch.labels)

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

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
        self._log_mean(self.stage)  # Of an epoch that was cut short.
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            raise TracecrfError("training diverged: set a lower model.lr")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        tagger = self.tagger
        description = {
            "model": tagger.config,
            "options": tagger.saved_options(tagger.options),
            "settings": self.settings.model_dump(),
            "vocabulary": asdict(tagger.vocabulary),
            "features": {name: torch.tensor(array) for name, array in tagger.saved_features().items()},
        }
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = {
            "tagger": description,
            "seed": self.seed,
            "error_names": self.error_names,
        }
        checkpoint[FINGERPRINT_KEY] = self.fingerprint
        if self._data:
            checkpoint["state_dict"]["tagger.threshold"] = self.to_detector().model.threshold

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.load_state_dict(checkpoint["state_dict"])
        for name in self.tagger.weights:
            self.tagger.network.pooling(name).resume()

    def _prepared(self, batch: Batch) -> Prepared:
        like = self.tagger.network.embedding.weight
        key = self.tagger, like.device, like.dtype
        if batch.prepared[0] != key:
            # Lightning validates in inference mode, whose tensors no later gradient could use.
            with torch.inference_mode(False), torch.no_grad(), full_precision(like):
                batch.prepared, batch.graph = (key, Prepared(batch, self.tagger, self.settings)), None
        return batch.prepared[1]

    def _training_losses(self, prepared: Prepared, total_weight: float) -> tuple[Tensor, ...]:
        """The part of a step that is alike in each epoch: the poolings' loss, the penalty on the weights
        and, for a neural context, the encoder's vectors."""
        network, (log_odds, tagging) = self.tagger.network, self._by_pooling(prepared)
        loss = self._losses(log_odds, prepared.signs, prepared.weights).sum()
        if prepared.tags is not None:
            loss = loss + self._bent(prepared.tag_losses(tagging)) @ prepared.weights
        deviations, encoded = network.deviations(), tagging.encoded.to(loss.dtype)
        # Unchecked, the encoder sinks familiar windows so low that a few of them cancel an attack.
        activity = encoded.dot(encoded) * (self.settings.activity_penalty / len(encoded))
        penalty = activity.add(deviations.dot(deviations), alpha=0.5 / total_weight)
        return (
            (loss, penalty, tagging.vectors)
            if isinstance(network.context, NeuralContext)
            else (loss, penalty)
        )

    def _by_pooling(self, prepared: Prepared) -> tuple[Tensor, Tagging]:
        """Poolings by examples: the log-odds of each example's worst frame."""
        network = self.tagger.network
        tagging = network.tag(prepared.inputs)
        by_frame = [
            odds.to(prepared.weights.dtype) for odds in network.pool(tagging, prepared.inputs).values()
        ]
        return prepared.worst(torch.stack(by_frame)), tagging

    def _log_odds(self, prepared: Prepared, by_pooling: Tensor, tagging: Tagging) -> Tensor:
        """That any path finds an intrusion."""
        tagger = self.tagger
        named = dict(zip(tagger.weights, by_pooling, strict=True))
        chain = named.get(tagger.chain_name or "", torch.zeros_like(prepared.weights))
        paths = [tagger.pooled(chain, tagger.weighted_sum(named)), *prepared.of_context(tagging)]
        if SPANS in tagger.paths:
            paths[1] = paths[1] + support(chain - tagger.network.crf.enter())
        return (torch.stack(paths) - tagger.threshold.to(chain).view(-1, 1)).logsumexp(0)

    def _context_loss(self, prepared: Prepared, vectors: Tensor, seed: int) -> Tensor | float:
        context, examples, inputs = self.tagger.network.context, prepared.examples, prepared.inputs
        if not isinstance(context, NeuralContext):
            return 0.0
        count, generator = SPANS_PER_EXAMPLE * len(examples), np.random.default_rng(seed)
        joined, owners = joined_spans(
            examples, inputs.frames, np.full(count, context.span), generator, prepared.tags
        )
        log_odds = context(
            Spans(joined, inputs.rows, joined.offsets[:-1], joined.offsets[1:]), lambda: vectors
        )
        signs = prepared.signs[torch.from_numpy(owners).to(log_odds.device)]
        return self._losses(log_odds.to(signs.dtype), signs, 1 / count).sum()

    def _losses(self, log_odds: Tensor, signs: Tensor, weights: Tensor | float) -> Tensor:
        return self._bent(softplus(log_odds * signs)) * weights

    def _bent(self, losses: Tensor) -> Tensor:
        return (losses / self.settings.loss_knee).log1p() * self.settings.loss_knee

    def _measure(self, log_odds: Tensor, labels: Tensor) -> None:
        # torchmetrics would apply a sigmoid, under which large scores tie.
        self.metrics.update(0.5 + log_odds.double().atan() / math.pi, labels.long())

    def _log_metrics(self, stage: str) -> None:
        self.log_dict({f"{stage}/{name}": value for name, value in self.metrics.compute().items()})
        self.metrics.reset()

    def _log_mean(self, stage: str, *other_names: str) -> None:
        """Once an epoch, since a call of `log` costs a third as much as a small step."""
        if steps := self._unlogged.pop(stage, None):
            values, sizes = zip(*steps, strict=True)
            means = np.average(torch.stack(values).numpy(force=True), axis=0, weights=sizes)
            names = (f"{stage}/{name}" for name in ("loss", *other_names))
            named = dict(zip(names, np.ravel(means).tolist(), strict=True))
            self.log_dict(named, on_step=False, on_epoch=True, sync_dist=True, batch_size=sum(sizes))


def _described(description: Mapping[str, Any], parts: Mapping[str, Any]) -> Tagger:
    features = {name: tensor.numpy(force=True) for name, tensor in description["features"].items()}
    options = description["options"] | {
        name: description["options"][name] | {"_target_": part} for name, part in parts.items()
    }
    tagger = find_model(description["model"]).for_saved(
        Vocabulary(**description["vocabulary"]), features, **options
    )
    assert isinstance(tagger, Tagger)
    tagger.options = options | description["settings"]
    return tagger.float()


def _warm_cosine(step: int, steps: float, warmup: float) -> float:
    if math.isinf(steps):
        return 1.0
    return min(
        (step + 1) / max(warmup * steps, 1), (1 + math.cos(math.pi * min(step / max(steps, 1), 1))) / 2
    )
