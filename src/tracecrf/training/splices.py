"""Stand-ins for attacks, where there are none: normal frames with a foreign stretch spliced in."""

import numpy as np

from tracecrf.features.frames import Frames
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.traces import offsets_of
from tracecrf.training.examples import Examples
from tracecrf.training.settings import NormalOnly


def with_splices(normal: Examples, vocabulary: Vocabulary, rules: NormalOnly, seed: int) -> Examples:
    """Half of the stretches are the frame's own calls in another order, and half are any calls at all."""
    generator, frames = np.random.default_rng(seed), normal.frames
    tokens = frames.windows[:, -1].astype(np.uint16)[frames.ids]
    hosts = generator.integers(len(frames), size=max(round(rules.splices * len(normal)), rules.min_splices))
    spliced = []
    for host in hosts:
        own = tokens[frames.offsets[host] : frames.offsets[host + 1]]
        calls = own if generator.random() < 0.5 else np.arange(vocabulary.unknown + 1)
        stretch = generator.choice(calls, generator.integers(rules.shortest, rules.longest + 1))
        spliced.append(np.insert(own, generator.integers(len(own) + 1), stretch))
    lengths = np.append(frames.lengths, [len(frame) for frame in spliced])
    return Examples(
        Frames.of(np.concatenate([tokens, *spliced]), offsets_of(lengths), vocabulary),
        np.append(normal.offsets, len(frames) + 1 + np.arange(len(hosts))),
        np.append(normal.labels, np.ones(len(hosts), np.int8)),
        np.append(normal.weights, np.full(len(hosts), normal.weights.sum() * rules.splices / len(hosts))),
        np.append(normal.groups, normal.per_frame(normal.groups)[hosts]),
        all_from_normal=True,
    )
