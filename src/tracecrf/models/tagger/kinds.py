"""`model.tags=kinds`: a CRF with a tag for each kind of attack."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tracecrf.features.frames import Frames
from tracecrf.features.objects import ObjectVocabulary
from tracecrf.features.statistics import NgramStatistics
from tracecrf.models.stretches import blank_crf
from tracecrf.models.tagger.contexts import STRIDE
from tracecrf.models.tagger.counts import Counts
from tracecrf.traces import sorted_unique

_SPAN_WEIGHT = 0.25
"""Beside the whole process, which tells kinds apart better."""
_SWITCH = 6.0
"""What it costs to go from one kind to another with no normal call between, in nats."""


class Kinds(nn.Module):
    """Each kind has machines like those of the `counts` context, which tell it from the other kinds."""

    def __init__(
        self, statistics: NgramStatistics, objects: ObjectVocabulary | None, names: Sequence[str]
    ) -> None:
        super().__init__()
        self.names = [str(name) for name in names]
        self.machines: Sequence[Counts] = nn.ModuleList(  # type: ignore[assignment]
            Counts(statistics, objects, span=384, longest=3, span_C=8.0, process_C=4.0, landmarks=2048)
            for _ in names
        )

    @torch.no_grad()
    def shares(self, frames: Frames, rows: NDArray[np.int32], intrusive: NDArray[np.float64]) -> Tensor:
        """Traces by kinds: the share of each in the trace's intrusive marginals.

        `intrusive` has the log-odds of an intrusion at each position. The CRF has a step per span.
        """
        stops, owners = frames.range_stops(STRIDE, self.machines[0].edge)
        counts, by_kind = self.machines[0].count(frames, rows), []
        for machine in self.machines:
            spans = machine.emissions(frames, rows, frames.offsets[owners], stops, lambda: torch.empty(0))
            by_kind.append(
                _SPAN_WEIGHT * spans.cpu()
                + torch.from_numpy(machine.of_processes(counts, np.zeros(0), None)[owners])
            )
        middles = (np.maximum(stops - self.machines[0].reach, frames.offsets[owners]) + stops) // 2
        emissions = torch.stack(by_kind, 1).log_softmax(1) + torch.from_numpy(
            intrusive[middles.clip(max=stops - 1), None]
        )

        crf = blank_crf(1 + len(self.names))
        crf.transitions[1:, 1:] = _SWITCH * (torch.eye(len(self.names)) - 1)
        offsets = torch.from_numpy(sorted_unique(np.searchsorted(owners, np.arange(len(frames) + 1))))
        marginals = crf.marginals(nn.functional.pad(emissions, (1, 0)), offsets=offsets)[:, 1:]
        sums = marginals.new_zeros(len(frames), len(self.names)).index_add(
            0, torch.from_numpy(owners), marginals
        )
        return nn.functional.normalize(sums, p=1, eps=1e-300)
