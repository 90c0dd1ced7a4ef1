"""A context remembers hundreds of calls. Every `STRIDE` calls, it judges the *span* that ends there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tracecrf.features.frames import Frames, gather
from tracecrf.models.tagger.sums import row_sums
from tracecrf.schemas import Count, check_value, up_to
from tracecrf.traces import offsets_of

STRIDE = 32
AVERAGED = 2
"""A position's emission is the mean log-odds of this many spans, so that one lucky cut decides nothing."""
STEP = 16
"""Calls whose vectors a neural context reads as one."""


@dataclass(frozen=True)
class Spans:
    """Ranges of the positions of some frames, in order."""

    frames: Frames
    rows: NDArray[np.int32]
    """Of the frames' windows, in the n-gram index."""
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]


class Context(nn.Module):
    """Gives the log-odds that each span is intrusive."""

    reads_encoder: ClassVar[bool]

    def __init__(self, span: int) -> None:
        super().__init__()
        check_value("model.context.span", span, Annotated[int, up_to(8192)])
        self.span = span
        self.reach = span + (AVERAGED - 1) * STRIDE
        """How many calls one emission depends on."""
        self.edge = STRIDE * -(-span // (2 * STRIDE))
        """So many of a process's first and last calls are also judged alone, being in no span's middle."""

    def emissions(
        self, frames: Frames, rows: NDArray, firsts: NDArray, stops: NDArray, vectors: Callable[[], Tensor]
    ) -> Tensor:
        """At the calls before `stops`, in traces that start at `firsts`. `vectors` encodes the windows."""
        earliest = np.minimum(firsts + self.span, stops)
        averaged = np.maximum(stops[:, None] - STRIDE * np.arange(AVERAGED), earliest[:, None])
        ends, owners, places = np.unique(averaged, return_index=True, return_inverse=True)
        starts = np.maximum(ends - self.span, firsts[owners // AVERAGED])
        log_odds = self(Spans(frames, rows, starts, ends), vectors)
        return log_odds[torch.from_numpy(places.reshape(averaged.shape)).to(log_odds.device)].mean(1)


class NeuralContext(Context):
    """Lets a sequence model read the encoder's vectors, pooled into steps of `STEP` calls.

    The model is built as `Model(width, steps, **options)`, and turns `[spans, steps, width]` into
    `[spans, any width]`, or into such a vector for each step, of which the last is used. It sees only calls
    that have happened, so any model streams.
    """

    reads_encoder = True

    def __init__(self, build: Callable[[int], nn.Module], width: int, span: int) -> None:
        super().__init__(span)
        self.steps = -(-span // STEP)
        self.model = build(self.steps)
        with torch.no_grad():
            self.linear = nn.Linear(self.eval()._read(torch.zeros(2, self.steps, width)).size(1), 1)

    def forward(self, spans: Spans, vectors: Callable[[], Tensor]) -> Tensor:
        # Overlapping spans share steps. Before a short span's start, the steps are empty.
        stops = spans.stops[:, None] - STEP * np.arange(self.steps)[::-1]
        lengths = np.clip(stops - spans.starts[:, None], 0, STEP)
        steps, places = np.unique((stops * (STEP + 1) + lengths) * (lengths > 0), return_inverse=True)
        stops, lengths = np.divmod(steps, STEP + 1)
        bags = gather(spans.frames.ids, stops - lengths, stops), offsets_of(lengths).astype(np.int32)
        table = vectors()
        sums = row_sums(table, *(torch.from_numpy(part).to(table.device) for part in bags)) / STEP**0.5
        by_span = torch.from_numpy(places.reshape(-1, self.steps)).to(table.device)
        parts = by_span.split(1 << 10 if table.is_cpu else 1 << 14)
        read = [self._read(sums.index_select(0, part.flatten()).view(*part.shape, -1)) for part in parts]
        return self.linear(torch.cat(read)).flatten()

    def _read(self, steps: Tensor) -> Tensor:
        read = self.model(steps)
        return read[:, -1] if read.dim() == 3 else read


class TCN(nn.Module):
    """Causal convolutions whose dilation doubles. Only what the last step depends on is computed."""

    def __init__(self, width: int, steps: int, hidden_size: Count) -> None:
        super().__init__()
        self.input = nn.Linear(width, hidden_size)
        self.layers = nn.ModuleList(
            nn.Linear(2 * hidden_size, hidden_size) for _ in range((steps - 1).bit_length())
        )

    def forward(self, steps: Tensor) -> Tensor:
        hidden = self.input(steps)
        for layer in self.layers:
            pairs = nn.functional.pad(hidden, (0, 0, hidden.size(1) % 2, 0)).unflatten(1, (-1, 2))
            hidden = pairs.mean(2) + layer(pairs.flatten(2)).relu()
        return hidden[:, 0]
