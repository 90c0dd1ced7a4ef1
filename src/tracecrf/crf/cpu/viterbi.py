"""The best path on the CPU, for any number of tags."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tracecrf.crf.cpu.passes import as_scores, over_sequences, stack_parameters
from tracecrf.crf.cpu.scaled import Chain
from tracecrf.crf.tensors import as_array
from tracecrf.jit import kernel


def decode(emissions: Tensor, offsets: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    scores, bounds = as_scores(emissions), as_array(offsets)
    stacked, count = stack_parameters(parameters), scores.shape[1]
    sources, tags = np.empty(scores.shape, np.int32), np.empty(len(scores), np.int64)

    over_sequences(lambda own, _: _decode((own, scores, stacked), sources, tags), bounds, count)
    return torch.from_numpy(tags)


@kernel
def _decode(chain: Chain, sources: NDArray[np.int32], tags: NDArray[np.int64]) -> None:
    """Ties go to the lowest tag, as in pytorch-crf."""
    offsets, emissions, parameters = chain
    count = emissions.shape[1]
    best, reach = np.empty(count), np.empty(count)
    for sequence in range(len(offsets) - 1):
        head, stop = max(offsets[sequence], 0), offsets[sequence + 1]
        for tag in range(count):
            best[tag] = parameters[0, tag] + emissions[head, tag]
        # best[t, j] = max over i of (best[t - 1, i] + transitions[i, j]) + emissions[t, j]
        for position in range(head + 1, stop):
            for tag in range(count):
                reach[tag], sources[position, tag] = best[0] + parameters[1, tag], 0
            for source in range(1, count):
                for tag in range(count):
                    score = best[source] + parameters[1 + source, tag]
                    sources[position, tag] = max(sources[position, tag], source * (score > reach[tag]))
                    reach[tag] = max(reach[tag], score)
            for tag in range(count):
                best[tag] = reach[tag] + emissions[position, tag]
        chosen = 0
        for tag in range(1, count):
            if best[tag] + parameters[-1, tag] > best[chosen] + parameters[-1, chosen]:
                chosen = tag
        for position in range(stop - 1, head, -1):
            tags[position], chosen = chosen, sources[position, chosen]
        tags[head] = chosen
