"""Packed mini-batches for the tagger."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from tracecrf.models.tagger.network import Network
from tracecrf.training.devices import threads
from tracecrf.training.examples import Examples
from tracecrf.training.settings import Settings


class Batch:
    """Row `i` of `frames` lists the frames of example `i`, the last one repeated to fill it.

    `signs` are 1 for normal and -1 for intrusive, and `weights` add up to 1.
    """

    def __init__(self, examples: Examples, network: Network, training: bool) -> None:
        recorded = examples.labels * (not examples.all_from_normal)
        own = (examples.per_frame(recorded), examples.per_frame(examples.groups)) if training else ()
        self.inputs = network.prepare(examples.frames, list(network.poolings), *own)
        starts, stops = examples.offsets[:-1, None], examples.offsets[1:, None]
        frames = np.minimum(starts + np.arange((stops - starts).max()), stops - 1)
        arrays = [
            frames,
            examples.labels,
            1.0 - 2 * examples.labels,
            examples.weights / examples.weights.sum(),
        ]
        self.frames, self.labels, self.signs, self.weights = network.tensors(arrays)

    def __len__(self) -> int:
        return len(self.labels)


class Batches(Dataset[Batch]):
    """Each is built on first use and stays on the device, since building one costs more than a step."""

    def __init__(self, examples: Examples, members: list[NDArray[np.int64]], training: bool) -> None:
        self.examples, self.members, self.training = examples, members, training
        self.network: Network | None = None
        self._built: dict[int, Batch] = {}
        self._threads = torch.get_num_threads()  # Steps may have fewer.

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, number: int) -> Batch:
        if number not in self._built:
            assert self.network is not None
            with threads(self._threads):
                self._built[number] = Batch(
                    self.examples.take(self.members[number]), self.network, self.training
                )
        return self._built[number]


class EpochSampler(DistributedSampler[int]):
    """Its order follows from the seed and the epoch, so a resumed run takes the same steps."""

    def __iter__(self) -> Iterator[int]:
        """A generator, since on resuming Lightning asks for the iterator before it sets the epoch."""
        yield from super().__iter__()


class TraceDataModule(LightningDataModule):
    """The examples are dealt into batches once, and each epoch takes those in a new order."""

    def __init__(self, train: Examples, validation: Examples | None, settings: Settings, seed: int) -> None:
        super().__init__()
        self.seed = seed
        normal, intrusive = np.bincount(train.labels, train.weights, 2)
        importance = (normal / intrusive) ** settings.balance
        # Repeats spread the rare intrusions over the batches, and weights make up the rest.
        repeats = max(round(importance), 1)
        self.total_weight = float(normal + importance * intrusive)

        one_pass = np.repeat(np.arange(len(train)), np.where(train.labels, repeats, 1))
        count, generator = math.ceil(len(one_pass) / settings.batch_size), np.random.default_rng(seed)
        dealt = [
            members
            for _ in range(math.ceil(settings.min_batches / count))
            for members in np.array_split(generator.permutation(one_pass), count)
        ]
        self.train = Batches(_reweighted(train, importance / repeats), dealt, training=True)
        self.validation = None
        if validation:
            parts = np.array_split(
                np.arange(len(validation)), max(len(validation) // (4 * settings.batch_size), 1)
            )
            self.validation = Batches(_reweighted(validation, importance), parts, training=False)

    def train_dataloader(self) -> DataLoader[Batch]:
        return self._loader(self.train)

    def val_dataloader(self) -> DataLoader[Batch] | list[DataLoader[Batch]]:
        return self._loader(self.validation) if self.validation else []

    def release(self) -> None:
        for batches in filter(None, (self.train, self.validation)):
            vars(batches).clear()

    def transfer_batch_to_device(self, batch: Any, *_: Any, **__: Any) -> Any:
        return batch

    def _loader(self, batches: Batches) -> DataLoader[Batch]:
        assert self.trainer is not None
        batches.network = cast(Network, self.trainer.lightning_module.get_submodule("tagger.network"))
        ranks, rank = self.trainer.world_size, self.trainer.global_rank
        sampler = EpochSampler(batches, ranks, rank, batches.training, self.seed)
        # With a generator of its own, the loader draws nothing from the one that dropout uses.
        return DataLoader(batches, batch_size=None, sampler=sampler, generator=torch.Generator())


def _reweighted(examples: Examples, factor: float) -> Examples:
    return replace(examples, weights=examples.weights * np.where(examples.labels, factor, 1))
