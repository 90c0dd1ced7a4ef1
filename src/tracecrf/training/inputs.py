"""What a tagger needs of its examples: before the first step, and for each batch."""

from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from tracecrf.models.tagger.contexts import STRIDE
from tracecrf.models.tagger.model import SPANS, Tagger
from tracecrf.models.tagger.options import NormalOnly
from tracecrf.models.tagger.poolings import Tagging
from tracecrf.training.datamodule import Batch
from tracecrf.training.examples import Examples
from tracecrf.training.splices import joined_spans, with_foreign_stretches

_SPANS_PER_EXAMPLE, _MOST_SPANS = 16, 24_000
_FEWEST_SPLICES = 8


def start(tagger: Tagger, examples: Examples, seed: int) -> None:
    """Shows the poolings the training frames, and solves the `counts` context."""
    frames = examples.frames(tagger)
    for name in tagger.weights:
        labels, groups = examples.per_frame(examples.labels), examples.per_frame(examples.groups)
        tagger.network.pooling(name).start(frames, labels, groups)
    if counts := tagger.counts:
        corpus = examples.corpus.suspects
        _, first, copies = np.unique(
            2 * corpus.sequence_ids + corpus.labels, return_index=True, return_counts=True
        )
        whole = counts.count(corpus.sequences.frames(tagger.vocabulary))[corpus.sequence_ids[first]]
        counts.fit_processes(whole, corpus.labels[first], 1 + np.log(copies), corpus.groups[first])
    if counts and SPANS in tagger.paths:
        count = min(_SPANS_PER_EXAMPLE * len(examples), _MOST_SPANS)
        generator = np.random.default_rng(seed)
        spans, owners = joined_spans(examples, frames, generator.choice(counts.lengths, count), generator)
        counts.fit_spans(spans, examples.labels[owners], np.full(count, examples.weights.sum() / count))


class Prepared:
    """A batch on a tagger's device. With no attacks to learn from, stand-ins for them follow its examples.

    Row `i` of `frames` lists the frames of example `i`, the last one repeated to fill it. `signs` are 1 for
    normal and -1 for intrusive, and `weights` add up to 1.
    """

    def __init__(self, batch: Batch, tagger: Tagger, rules: NormalOnly) -> None:
        self.tagger, self.examples = tagger, (examples := batch.examples)
        frames, offsets, labels, weights = (
            examples.frames(tagger),
            examples.offsets,
            examples.labels,
            examples.weights,
        )
        recorded, groups = examples.per_frame(labels), examples.per_frame(examples.groups)
        if not tagger.statistics.intrusive.any():
            count = max(round(rules.splices * len(examples)), _FEWEST_SPLICES)
            generator = np.random.default_rng(examples.ranges.ravel())
            frames, hosts = with_foreign_stretches(frames, count, tagger.vocabulary, rules, generator)
            recorded, groups = np.append(recorded, recorded[hosts]), np.append(groups, groups[hosts])
            offsets, labels = (
                np.append(offsets, offsets[-1] + 1 + np.arange(count)),
                np.append(labels, [1] * count),
            )
            weights = np.append(weights, np.full(count, weights.sum() * rules.splices / count))
        network, self.offsets = tagger.network, offsets
        self.inputs = network.prepare(
            frames, list(tagger.weights), *((recorded, groups) if batch.training else ())
        )
        listed = np.minimum(offsets[:-1, None] + np.arange(np.diff(offsets).max()), offsets[1:, None] - 1)
        arrays = [listed, labels, 1.0 - 2 * labels, weights / weights.sum()]
        self.frames, self.labels, self.signs, self.weights = network.tensors(arrays)

    def worst(self, by_frame: Tensor) -> Tensor:
        """Each example's highest value, along the last dimension."""
        if self.frames.size(1) == 1:
            return by_frame
        return by_frame.gather(-1, self.frames[:, 0] + by_frame.detach()[..., self.frames].argmax(-1))

    def of_context(self, tagging: Tagging) -> list[Tensor]:
        """Each example's log-odds by the paths that go through the context."""
        return self._of_counts if self.tagger.counts else self._of_spans(tagging)

    @cached_property
    def _of_counts(self) -> list[Tensor]:
        """No step changes them."""
        counts, frames = self.tagger.counts, self.inputs.frames
        assert counts is not None
        members = csr_array((np.ones(len(frames)), np.arange(len(frames)), self.offsets))
        whole = counts.of_processes(members @ counts.count(frames, self.inputs.rows), np.zeros(1), None)
        return [*self._of_spans(None), *self.tagger.network.tensors([whole])]

    def _of_spans(self, tagging: Tagging | None) -> list[Tensor]:
        context, frames = self.tagger.network.context, self.inputs.frames
        if context is None or SPANS not in self.tagger.paths:
            return []
        stops, owners = frames.range_stops(STRIDE, context.edge)
        vectors = tagging.vectors if tagging else torch.empty(0)
        emissions = context.emissions(
            frames, self.inputs.rows, frames.offsets[owners], stops, lambda: vectors
        )
        places = torch.from_numpy(np.searchsorted(self.offsets, owners, "right") - 1).to(emissions.device)
        return [
            emissions.new_zeros(len(self.labels)).scatter_reduce(
                0, places, emissions, "amax", include_self=False
            )
        ]
