"""What a tagger needs of its examples: before the first step, and for each batch."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import softplus

from tracecrf.features.frames import Frames
from tracecrf.models.tagger.contexts import STRIDE
from tracecrf.models.tagger.counts import Counts
from tracecrf.models.tagger.kernel import full_precision
from tracecrf.models.tagger.model import Tagger
from tracecrf.models.tagger.poolings import Tagging
from tracecrf.models.tagger.scoring import SPANS
from tracecrf.models.tagger.settings import Settings
from tracecrf.models.tagger.sums import row_sums
from tracecrf.traces import offsets_of
from tracecrf.training.datamodule import Batch
from tracecrf.training.examples import Examples
from tracecrf.training.splices import joined_spans, with_foreign_stretches
from tracecrf.training.warm_start import warm_start

_SPANS_PER_EXAMPLE, _MOST_SPANS = 16, 24_000
_FEWEST_SPLICES = 8


def start(tagger: Tagger, examples: Examples, seed: int) -> None:
    """Takes a warm start, shows the poolings the training frames, and solves what needs no gradient."""
    settings, frames, corpus = Settings.of(tagger.options), examples.frames(tagger), examples.corpus.suspects
    if settings.init_from:
        warm_start(tagger, settings.init_from)
    for name in tagger.weights:
        labels, groups = examples.per_frame(examples.labels), examples.per_frame(examples.groups)
        tagger.network.pooling(name).start(frames, labels, groups)
    if not (tagger.counts or tagger.kind_tags):
        return

    first = np.unique(2 * corpus.sequence_ids + corpus.labels, return_index=True)[1]
    whole = corpus.sequences.frames(tagger.vocabulary, tagger.objects)
    generator, tags = np.random.default_rng(seed), examples.tags() if settings.labels == "calls" else None

    def draw_spans(counts: Counts, shares: NDArray[np.float64]) -> tuple[Frames, NDArray, NDArray]:
        """With each one's example and weight."""
        count = min(_SPANS_PER_EXAMPLE * int(np.count_nonzero(shares)), _MOST_SPANS)
        lengths = generator.choice(counts.lengths, count)
        spans, owners = joined_spans(replace(examples, weights=shares), frames, lengths, generator, tags)
        return spans, owners, np.full(count, shares.sum() / count)

    if counts := tagger.counts:
        totals = counts.count(whole)[corpus.sequence_ids[first]]
        counts.fit_processes(totals, corpus.labels[first], np.ones(len(first)), corpus.groups[first])
        if SPANS in tagger.paths:
            spans, owners, span_weights = draw_spans(counts, examples.weights)
            counts.fit_spans(counts.count(spans), examples.labels[owners], span_weights)
    if tagger.kind_tags and corpus.kinds is not None:
        counts, is_named = tagger.kind_tags.machines[0], corpus.kinds[first] != ""
        first, kinds = first[is_named], examples.corpus.kinds[examples.traces]  # type: ignore[index]
        totals = counts.count(whole)[corpus.sequence_ids[first]]
        spans, owners, span_weights = draw_spans(counts, _balanced(kinds) * (kinds != ""))
        in_spans = counts.count(spans)
        for kind, machine in zip(tagger.kind_tags.names, tagger.kind_tags.machines, strict=True):
            own = corpus.kinds[first]
            machine.fit_processes(totals, (own == kind).astype(np.int8), _balanced(own), corpus.groups[first])
            machine.fit_spans(in_spans, (kinds[owners] == kind).astype(np.int8), span_weights)


def _balanced(kinds: NDArray[np.object_]) -> NDArray[np.float64]:
    """Weights by which each named kind counts alike."""
    names, numbers, counts = np.unique(kinds, return_inverse=True, return_counts=True)
    return counts[names != ""].mean() / counts[numbers]


class Prepared:
    """A batch on a tagger's device. With no attacks to learn from, stand-ins for them follow its examples.

    Row `i` of `frames` lists the frames of example `i`, the last one repeated to fill it. `signs` are 1 for
    normal and -1 for intrusive, and `weights` add up to 1.
    """

    def __init__(self, batch: Batch, tagger: Tagger, settings: Settings) -> None:
        normal_only = settings.normal_only
        self.tags = batch.examples.tags() if settings.labels == "calls" else None
        self.tagger, self.examples = tagger, (examples := batch.examples)
        frames, offsets = examples.frames(tagger), examples.offsets
        labels, weights = examples.labels, examples.weights
        recorded, groups = examples.per_frame(labels), examples.per_frame(examples.groups)
        if not tagger.statistics.intrusive.any():
            count = max(round(normal_only.splices * len(examples)), _FEWEST_SPLICES)
            generator = np.random.default_rng(examples.ranges.ravel())
            frames, hosts = with_foreign_stretches(frames, count, tagger.vocabulary, normal_only, generator)
            recorded, groups = np.append(recorded, recorded[hosts]), np.append(groups, groups[hosts])
            offsets = np.append(offsets, offsets[-1] + 1 + np.arange(count))
            labels = np.append(labels, [1] * count)
            weights = np.append(weights, np.full(count, weights.sum() * normal_only.splices / count))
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

    def tag_losses(self, tagging: Tagging) -> Tensor:
        """Each example's negative log-likelihood of its labelled calls, under the CRF; 0 if it has none."""
        windows, starts, entered, stayed, is_labelled, owners = self._tagged
        enter, stay = tagging.crf.scores()[1][:, 1]
        labelled = row_sums(tagging.emissions, windows, starts) + entered * enter + stayed * stay
        log_z = softplus(tagging.crf.any_stretch(tagging.emissions, tagging.chains))
        by_frame = ((log_z - labelled) * is_labelled).to(self.weights.dtype)
        return torch.zeros_like(self.weights).index_add(0, owners, by_frame)

    @cached_property
    def _tagged(self) -> list[Tensor]:
        assert self.tags is not None
        frames, is_tagged = self.inputs.frames, self.tags == 1
        is_entry, firsts = np.diff(is_tagged, prepend=False) & is_tagged, frames.offsets[:-1]
        is_entry[firsts] = is_tagged[firsts]
        tagged, entered = (
            np.add.reduceat(marks, firsts, dtype=np.float64) for marks in (is_tagged, is_entry)
        )
        is_labelled = (self.tags[firsts] >= 0) * self.examples.per_frame(self.examples.labels) * 1.0
        starts = offsets_of(tagged).astype(np.int32)
        owners = self.examples.per_frame(np.arange(len(self.examples)))
        return self.tagger.network.tensors(
            [frames.ids[is_tagged], starts, entered, tagged - entered, is_labelled, owners]
        )

    def of_context(self, tagging: Tagging) -> list[Tensor]:
        """Each example's log-odds by the paths that go through the context."""
        return self._of_counts if self.tagger.counts else self._of_spans(tagging)

    @cached_property
    def _of_counts(self) -> list[Tensor]:
        """No step changes them."""
        counts, frames = self.tagger.counts, self.inputs.frames
        assert counts is not None
        members = csr_array((np.ones(len(frames)), np.arange(len(frames)), self.offsets))
        with full_precision(self.weights):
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
