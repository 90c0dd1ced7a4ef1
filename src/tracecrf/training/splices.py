"""Examples that are made by splicing frames, so that it is known which of their calls are foreign."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tracecrf.features.frames import Frames, gather
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.models.tagger.settings import NormalOnly
from tracecrf.traces import offsets_of
from tracecrf.training.examples import Examples

_SHORTENED, _LEAST_SHARE = 0.7, 0.25
"""This share of the spans keeps only some of its own calls, but at least the second share of them."""
_UNFILLED = 0.1
"""This share is not filled up, as a process that is shorter than a span is not."""


def with_foreign_stretches(
    normal: Frames,
    count: int,
    vocabulary: Vocabulary,
    normal_only: NormalOnly,
    generator: np.random.Generator,
) -> tuple[Frames, NDArray[np.int64]]:
    """The frames, and then stand-ins for attacks: copies of some, which it names, with a stretch added.

    Half of the stretches are the frame's own calls in another order, and half are any calls at all.
    """
    tokens = normal.windows[:, -1].astype(np.uint16)[normal.ids]
    hosts, spliced = generator.integers(len(normal), size=count), []
    for host in hosts:
        own = tokens[normal.offsets[host] : normal.offsets[host + 1]]
        calls = own if generator.random() < 0.5 else np.arange(vocabulary.unknown + 1)
        stretch = generator.choice(calls, generator.integers(normal_only.shortest, normal_only.longest + 1))
        spliced.append(np.insert(own, generator.integers(len(own) + 1), stretch))
    lengths = np.append(normal.lengths, [len(frame) for frame in spliced])
    return Frames.of(np.concatenate([tokens, *spliced]), offsets_of(lengths), vocabulary), hosts


def joined_spans(
    examples: Examples,
    frames: Frames,
    spans: NDArray[np.int64],
    generator: np.random.Generator,
    tags: NDArray | None = None,
) -> tuple[Frames, NDArray[np.int64]]:
    """Spans of these lengths for a context to learn from, and the example that each is from.

    Each is a stretch of its example, of either class, amid calls of normal ones. So a context learns to find
    an attack that fills only a part of its span, and that a seam is no evidence. Where `tags` mark some
    of an example's positions as intrusive, its spans have one of those.
    """
    count, shares = len(spans), np.cumsum(examples.weights) / examples.weights.sum()
    owners = np.searchsorted(shares, (np.arange(count) + generator.random()) / count).clip(
        max=len(shares) - 1
    )
    # A frame is drawn as often as it is long.
    bounds = frames.offsets[examples.offsets]
    anchors, is_tagged = generator.integers(bounds[owners], bounds[owners + 1]), np.zeros(count, bool)
    if tags is not None:
        tagged = np.flatnonzero(tags == 1)
        low, high = np.searchsorted(tagged, [bounds[owners], bounds[owners + 1]])
        is_tagged = high > low
        anchors[is_tagged] = tagged[generator.integers(low[is_tagged], high[is_tagged])]
    chosen = np.searchsorted(frames.offsets, anchors, "right") - 1
    whole = frames.lengths[chosen]
    kept = np.where(generator.random(count) < _SHORTENED, generator.uniform(_LEAST_SHARE, 1, count), 1)
    own = np.ceil(np.minimum(whole, spans) * kept).astype(np.int64)
    starts = frames.offsets[chosen] + generator.integers(whole - own + 1)
    around = np.clip(
        anchors - generator.integers(own), frames.offsets[chosen], frames.offsets[chosen + 1] - own
    )
    starts = np.where(is_tagged, around, starts)

    # The filling comes from the normal frames, joined into a ring that follows the frames themselves.
    normal = np.flatnonzero(examples.per_frame(examples.labels) == 0)
    ring = gather(frames.ids, frames.offsets[normal], frames.offsets[normal + 1])
    source = np.concatenate([frames.ids, ring, np.resize(ring[: spans.max()], spans.max())])
    filling = (spans - own) * (generator.random(count) >= _UNFILLED) * bool(len(ring))
    before = generator.integers(filling + 1)
    left, right = len(frames.ids) + generator.integers(max(len(ring), 1), size=(2, count))
    firsts, lengths = np.c_[left, starts, right].ravel(), np.c_[before, own, filling - before].ravel()
    ids = gather(source, firsts, firsts + lengths)
    return replace(frames, ids=ids, offsets=offsets_of(own + filling)), owners
