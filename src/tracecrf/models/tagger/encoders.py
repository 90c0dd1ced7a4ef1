"""Encoders turn `[windows, ngram, embedding_size]` into `[windows, any width]`.

A window ends at the call that it describes, so every encoder is causal, and streams with `ngram` calls as
its state. Each is built as `Encoder(embedding_size, ngram, **options)`.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from tracecrf.models.tagger.sums import row_sums


class Concatenation(nn.Flatten):
    """No encoder: the window's embeddings, side by side."""

    def __init__(self, embedding_size: int, ngram: int) -> None:
        super().__init__()


class Convolution(nn.Sequential):
    """A filter as wide as the window, which makes it a linear layer, and then pointwise ones."""

    def __init__(self, embedding_size: int, ngram: int, hidden_size: int, layers: int) -> None:
        super().__init__(nn.Flatten(), nn.Linear(ngram * embedding_size, hidden_size), nn.ReLU())
        for _ in range(layers - 1):
            self.extend(nn.Sequential(nn.Linear(hidden_size, hidden_size), nn.ReLU()))

    def of_tokens(self, embeddings: Tensor, windows: Tensor) -> Tensor:
        """`self(embeddings[windows])`, with each token's product with each part of the filter taken once."""
        _, first, _, *others = self
        (count, n), width = windows.shape, first.out_features
        by_place = first.weight.view(width, n, -1).transpose(0, 1).reshape(n * width, -1)
        products = linear(embeddings, by_place, pad(first.bias, (0, (n - 1) * width))).view(-1, width)
        rows = torch.arange(n).to(windows).add(windows, alpha=n).flatten()
        vectors = row_sums(
            products, rows, torch.arange(0, count * n + 1, n, out=windows.new_empty(0))
        ).relu_()
        for layer in others:
            vectors = layer(vectors)
        return vectors


class GRU(nn.Module):
    cell: ClassVar[type[nn.GRU | nn.LSTM]] = nn.GRU

    def __init__(self, embedding_size: int, ngram: int, hidden_size: int, layers: int) -> None:
        super().__init__()
        self.recurrence = self.cell(embedding_size, hidden_size, layers, batch_first=True)

    def forward(self, windows: Tensor) -> Tensor:
        return self.recurrence(windows)[0][:, -1]


class LSTM(GRU):
    cell = nn.LSTM


class Transformer(nn.Module):
    def __init__(self, embedding_size: int, ngram: int, hidden_size: int, layers: int, heads: int) -> None:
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
