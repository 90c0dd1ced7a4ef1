"""Encoders turn `[windows, ngram, embedding_size]` into `[windows, any width]`.

A window ends at the call that it describes, so every encoder is causal, and streams with `ngram` calls as
its state. Each is built as `Encoder(embedding_size, ngram, **options)`.
"""

from typing import ClassVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from tracecrf.jit import kernel
from tracecrf.models.tagger.sums import row_sums
from tracecrf.schemas import Count


class Concatenation(nn.Flatten):
    """No encoder: the window's embeddings, side by side."""

    def __init__(self, embedding_size: int, ngram: int) -> None:
        super().__init__()


class Convolution(nn.Sequential):
    """A filter as wide as the window, which makes it a linear layer, and then pointwise ones."""

    def __init__(self, embedding_size: int, ngram: int, hidden_size: Count, layers: Count) -> None:
        super().__init__(nn.Flatten(), nn.Linear(ngram * embedding_size, hidden_size), nn.ReLU())
        for _ in range(layers - 1):
            self.extend(nn.Sequential(nn.Linear(hidden_size, hidden_size), nn.ReLU()))

    def of_tokens(self, embeddings: Tensor, windows: Tensor) -> Tensor:
        """`self(embeddings[windows])`, as a sum of `_products`."""
        (count, n), (_, _, _, *others) = windows.shape, self
        rows = torch.arange(n, dtype=windows.dtype).add(windows, alpha=n).flatten()
        starts = torch.arange(0, count * n + 1, n, dtype=windows.dtype)
        vectors = row_sums(self._products(embeddings, n).flatten(0, 1), rows, starts).relu_()
        for layer in others:
            vectors = layer(vectors)
        return vectors

    def weighted_sums(self, embeddings: Tensor, windows: Tensor, weights: Tensor) -> Tensor:
        """`self(embeddings[windows]) @ weights`. For one layer, with no gradient, it stores no vector."""
        n, sums = windows.size(1), weights.new_empty(len(windows))
        products = self._products(embeddings, n).numpy(force=True)
        _rectified_sums(products, windows.numpy(), (0,) * n, weights.numpy(force=True), sums.numpy())
        return sums

    def _products(self, embeddings: Tensor, n: int) -> Tensor:
        """Tokens by places by filters: what a token adds at each place. The first place holds the bias."""
        first = cast(nn.Linear, self[1])
        by_place = first.weight.view(first.out_features, n, -1).transpose(0, 1).flatten(0, 1)
        bias = pad(first.bias, (0, len(by_place) - first.out_features))
        return linear(embeddings, by_place, bias).view(len(embeddings), n, -1)


@kernel(fastmath={"reassoc", "contract"})
def _rectified_sums(
    products: NDArray, windows: NDArray, places: tuple, weights: NDArray, sums: NDArray
) -> None:
    """A tuple's length is a constant to the compiler, so `places` lets it vectorise over the filters."""
    for window in range(len(windows)):
        total = 0.0
        for column in range(len(weights)):
            value = 0.0
            for place in range(len(places)):
                value += products[np.uint32(windows[window, place]), place, column]
            total += weights[column] * (0.0 if value < 0 else value)
        sums[window] = total


class GRU(nn.Module):
    cell: ClassVar[type[nn.GRU | nn.LSTM]] = nn.GRU

    def __init__(self, embedding_size: int, ngram: int, hidden_size: Count, layers: Count) -> None:
        super().__init__()
        self.recurrence = self.cell(embedding_size, hidden_size, layers, batch_first=True)

    def forward(self, windows: Tensor) -> Tensor:
        return self.recurrence(windows)[0][:, -1]


class LSTM(GRU):
    cell = nn.LSTM


class Transformer(nn.Module):
    def __init__(
        self, embedding_size: int, ngram: int, hidden_size: Count, layers: Count, heads: Count
    ) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.randn(ngram, embedding_size) / 2)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(embedding_size, heads, hidden_size, dropout=0.0, batch_first=True)
            for _ in range(layers)
        )

    def forward(self, windows: Tensor) -> Tensor:
        vectors, length = windows + self.positions, windows.size(1)
        future = torch.ones(length, length, dtype=torch.bool, device=windows.device).triu(1)
        for layer in self.layers:
            vectors = layer(vectors, future, is_causal=True)
        return vectors[:, -1]
