"""The pass over any number of tags, whichever kernels run it."""

from collections.abc import Callable, Sequence

from torch import Tensor


class Expectations:
    """If `wanted`, the way forward also finds each sequence's gradient, and the way back only weighs those.

    `find(emissions, offsets, tags, parameters, wanted)` gives the totals, the marginals, and how often each
    sequence is expected to use each parameter. The path of `tags` is subtracted from the last two.
    """

    def __init__(
        self, find: Callable[..., tuple[Tensor, ...]], offsets: Tensor, tags: Tensor | None, wanted: bool
    ) -> None:
        self.find, self.offsets, self.tags, self.wanted = find, offsets.clone(), tags, wanted

    def forward(self, emissions: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        totals, self.marginals, self.counts = self.find(
            emissions, self.offsets, self.tags, parameters, self.wanted
        )
        return totals

    def backward(self, upstream: Tensor) -> tuple[Tensor, Tensor]:
        weights = (upstream if self.tags is None else -upstream).to(self.marginals.device)
        if not weights.dim():
            return self.marginals * weights, self.counts.sum(0) * weights
        lengths = self.offsets.diff().to(weights.device)
        by_position = weights.repeat_interleave(lengths, output_size=len(self.marginals))
        counts = _weighed(self.counts, weights[:, None, None])
        return _weighed(self.marginals, by_position[:, None]), counts.sum(0)


def _weighed(values: Tensor, weights: Tensor) -> Tensor:
    """A weight of 0 hides a broken sequence's NaN."""
    return (values * weights).masked_fill_(weights == 0, 0)
