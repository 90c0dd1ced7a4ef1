"""Packed mini-batches for the tagger."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, DistributedSampler

from tracecrf.errors import TracecrfError
from tracecrf.models.corpus import Corpus
from tracecrf.models.tagger.settings import Settings
from tracecrf.training.examples import Examples
from tracecrf.training.graphs import Step


class Batch:
    """Some traces, with their `labels`. It holds no padding, and belongs to no model.

    The processes of an intrusive capture count as one trace, and a very long normal trace as several.
    """

    def __init__(self, examples: Examples, training: bool, total_weight: float) -> None:
        self.examples, self.training, self.total_weight = examples, training, total_weight
        self.labels = torch.from_numpy(examples.labels.astype(np.float32))
        self.prepared: tuple[Any, Any] = None, None
        """The module that met it last, and its inputs. They cost more to make than a step does."""
        self.graph: Step | None = None
        """That module's step, as a CUDA graph."""

    def __len__(self) -> int:
        return len(self.examples)

    def to(self, device: torch.device | str, **_: Any) -> Self:
        """The module makes its inputs on its own device."""
        self.labels = self.labels.to(device)
        return self


class EpochSampler(DistributedSampler[int]):
    """Its order follows from the seed and the epoch, so a resumed run takes the same steps."""

    def __iter__(self) -> Iterator[int]:
        """A generator, since on resuming Lightning asks for the iterator before it sets the epoch."""
        yield from super().__iter__()
        self.set_epoch(self.epoch + 1)  # For a loop that does not.


class CorpusDataModule(LightningDataModule):
    """The examples are dealt into batches once, and each epoch takes those in a new order."""

    def __init__(
        self, train: Corpus, validation: Corpus | None, options: Mapping[str, Any], seed: int
    ) -> None:
        super().__init__()
        self.train, self.validation, self.seed = train, validation, seed
        self.use(options)

    def use(self, options: Mapping[str, Any]) -> None:
        """Takes the sizes of frames and batches from a tagger's options."""
        self.frame, self.settings = options["frame"], Settings.of(options)
        for made in ("examples", "_training_batches", "_validation_batches"):
            vars(self).pop(made, None)

    @cached_property
    def examples(self) -> Examples:
        """Those to train on."""
        examples = self._examples_of(self.train)
        if set(examples.labels) != set(self.train.labels):
            passed_over = ", ".join(self.train.index.vocabulary.incidental)
            raise TracecrfError(f"a class has no calls but {passed_over}, which windows pass over")
        if self.settings.labels == "calls" and not (examples.tags() == 1).any():
            raise TracecrfError("model.labels=calls needs data that labels the calls of its intrusions")
        return examples

    def release(self) -> None:
        """Frees the data, which a Trainer's cycles would keep until a collection."""
        for batch in [*self._training_batches, *self._validation_batches]:
            vars(batch).clear()
        self._training_batches.clear()
        self._validation_batches.clear()
        vars(self).clear()

    def train_dataloader(self) -> DataLoader[Batch]:
        return self._loader(self._training_batches, shuffle=True)

    def val_dataloader(self) -> DataLoader[Batch] | list[DataLoader[Batch]]:
        return self._loader(self._validation_batches) if self._validation_batches else []

    @cached_property
    def _training_batches(self) -> list[Batch]:
        # Repeats spread the rare intrusions over the batches, and weights make up the rest.
        examples, repeats = self.examples, max(round(self._importance), 1)
        total_weight = float(_reweighted(examples, self._importance).weights.sum())
        one_pass = np.repeat(np.arange(len(examples)), np.where(examples.labels, repeats, 1))
        count = math.ceil(len(one_pass) / self.settings.batch_size)
        generator = np.random.default_rng(self.seed)
        examples = _reweighted(examples, self._importance / repeats)
        return [
            Batch(examples.take(members), True, total_weight)
            for _ in range(math.ceil(self.settings.min_batches / count))
            for members in np.array_split(generator.permutation(one_pass), count)
        ]

    @cached_property
    def _validation_batches(self) -> list[Batch]:
        return self._held_out_batches(self.validation) if self.validation else []

    @property
    def _importance(self) -> float:
        normal, intrusive = np.bincount(self.examples.labels, self.examples.weights, 2)
        return (normal / intrusive) ** self.settings.balance if intrusive else 1.0

    def _held_out_batches(self, corpus: Corpus) -> list[Batch]:
        examples = _reweighted(self._examples_of(corpus), self._importance)
        parts = np.array_split(
            np.arange(len(examples)), max(len(examples) // (4 * self.settings.batch_size), 1)
        )
        return [Batch(examples.take(members), False, 0.0) for members in parts if len(members)]

    def _examples_of(self, corpus: Corpus) -> Examples:
        examples = Examples.of(
            corpus,
            self.train.statistics,
            self.frame,
            self.settings.max_frames,
            self.settings.labels == "calls",
        )
        return examples.at_most(self.settings.max_examples, self.seed)

    def _loader(self, batches: Any, shuffle: bool = False) -> DataLoader[Batch]:
        ranks, rank = (self.trainer.world_size, self.trainer.global_rank) if self.trainer else (1, 0)
        sampler = EpochSampler(batches, ranks, rank, shuffle, self.seed)
        # With a generator of its own, the loader draws nothing from the one that dropout uses.
        return DataLoader(batches, batch_size=None, sampler=sampler, generator=torch.Generator())


def _reweighted(examples: Examples, factor: float) -> Examples:
    return replace(examples, weights=examples.weights * np.where(examples.labels, factor, 1))
