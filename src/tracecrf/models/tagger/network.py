"""The tagger's network, from the calls of some frames to each pooling's log-odds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat
from torch import Tensor, nn

from tracecrf.crf.lookup import Chains
from tracecrf.features.frames import Frames
from tracecrf.features.objects import ObjectVocabulary
from tracecrf.features.statistics import NgramStatistics
from tracecrf.models.registry import CONTEXTS, ENCODERS, NO_PART, POOLINGS, build_part, class_of_part
from tracecrf.models.tagger.chain import IntrusionCRF
from tracecrf.models.tagger.contexts import Context, NeuralContext
from tracecrf.models.tagger.counts import Counts
from tracecrf.models.tagger.emissions import Emissions, Gaussian
from tracecrf.models.tagger.encoders import Convolution
from tracecrf.models.tagger.poolings import Pooling, Tagging
from tracecrf.models.tagger.sums import rows_of
from tracecrf.schemas import check_value, up_to

_USUAL_SPAN = 384
_Prior = Annotated[tuple[FiniteFloat, FiniteFloat], Field(description="[mean, standard deviation]")]


@dataclass(frozen=True)
class Inputs:
    """Packed frames, on the network's device. They hold no padding, and each distinct window once."""

    frames: Frames
    rows: NDArray[np.int32]
    """Of the frames' windows, in the n-gram index."""
    windows: Tensor
    emission_features: list[Tensor]
    chains: Chains
    pooling_features: dict[str, list[Tensor]]


class ObjectEmbedding(nn.Module):
    """Adds to a call's embedding one for its action, error, object, folder and program, and one for the pair
    of its object and the one before."""

    calls: Tensor
    fields: Tensor

    def __init__(self, objects: ObjectVocabulary, embedding_size: int, prior: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("calls", torch.tensor(objects.calls), persistent=False)
        self.register_buffer("fields", torch.tensor(objects.fields), persistent=False)
        self.weight = nn.Parameter(torch.randn(objects.values - 1, embedding_size) / 2)
        self.terms = Gaussian(objects.values - 1, *prior)

    def forward(self, of_calls: Tensor) -> Tensor:
        of_fields = nn.functional.pad(self.weight, (0, 0, 1, 0))
        return rows_of(of_calls, self.calls) + rows_of(of_fields, self.fields).sum(1)

    def emissions(self, windows: Tensor) -> Tensor:
        """As each n-gram has a weight of its own, so has each field of a window's last call."""
        by_token = rows_of(nn.functional.pad(self.terms(), (1, 0))[:, None], self.fields).sum(1)
        return rows_of(by_token, windows[:, -1].contiguous())[:, 0]


class Network(nn.Module):
    is_known: Tensor

    def __init__(
        self,
        statistics: NgramStatistics,
        objects: ObjectVocabulary | None,
        embedding_size: int,
        encoder: Mapping[str, Any],
        context: Mapping[str, Any],
        poolings: Mapping[str, Mapping[str, Any]],
        priors: Mapping[str, Sequence[float]],
    ) -> None:
        super().__init__()
        self.index, vocabulary = statistics.index, statistics.index.vocabulary
        check_value("model.embedding_size", embedding_size, Annotated[int, up_to(4096)])
        for name, prior in priors.items():
            check_value(f"model.priors.{name}", prior, _Prior)
        is_known = torch.arange(vocabulary.padding + 1)[:, None] != vocabulary.unknown
        self.register_buffer("is_known", is_known.float(), persistent=False)
        # What these parts draw must not shift what the later ones draw, which may not even read them.
        with torch.random.fork_rng([]):
            # No training call is unknown, so that embedding stays 0, and novelty speaks for it.
            self.embedding = nn.Embedding(len(is_known), embedding_size, padding_idx=vocabulary.unknown)
            self.encoder = build_part(ENCODERS, "model.encoder", encoder, embedding_size, vocabulary.ngram)
            with torch.no_grad():
                _, width = self.encoder.eval()(torch.zeros(2, vocabulary.ngram, embedding_size)).shape
            self.emissions = Emissions(statistics, width, priors)
        self.context = (
            None if context.get("name") == NO_PART else _build_context(context, statistics, objects, width)
        )
        self.objects = objects and ObjectEmbedding(objects, embedding_size, priors["object"])
        self.crf = IntrusionCRF(priors)
        self.poolings = nn.ModuleDict(
            {
                name: build_part(POOLINGS, f"model.pooling.{name}", config, statistics, width)
                for name, config in poolings.items()
            }
        )
        self._priors = [module for module in self.modules() if isinstance(module, Gaussian)]
        self.train()

    def pooling(self, name: str) -> Pooling:
        return self.poolings[name]  # type: ignore[return-value]

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        return self.pool(self.tag(inputs), inputs)

    def tag(self, inputs: Inputs) -> Tagging:
        vectors = self.encode(inputs.windows)
        encoded = self.emissions.linear(vectors).flatten()
        emissions = self.emissions(encoded, *inputs.emission_features)
        if self.objects:
            emissions = emissions + self.objects.emissions(inputs.windows)
        return Tagging(vectors, encoded, emissions, inputs.chains, self.crf)

    def pool(self, tagging: Tagging, inputs: Inputs) -> dict[str, Tensor]:
        return {name: self.poolings[name](tagging, *given) for name, given in inputs.pooling_features.items()}

    def embeddings(self) -> Tensor:
        """One for each token."""
        of_calls = self.embedding.weight * self.is_known
        return self.objects(of_calls) if self.objects else of_calls

    def encode(self, windows: Tensor) -> Tensor:
        embeddings = self.embeddings()
        if convolution := self._by_token(windows):
            return convolution.of_tokens(embeddings, windows)
        # CUDA's attention takes at most 65,535 sequences in a call.
        parts = [self.encoder(rows_of(embeddings, part)) for part in windows.split(1 << 15)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    @torch.no_grad()
    def emit(self, windows: NDArray[np.int32], rows: NDArray[np.int32], own_group: bool) -> Tensor:
        """The emissions of any number of windows, in bounded memory."""
        tokens, *features = self.tensors([windows, *self.emissions.features(rows, own_group)])
        weights = self.emissions.linear.weight[0]
        if (convolution := self._by_token(tokens)) and len(convolution) == 3:
            encoded = convolution.weighted_sums(self.embeddings(), tokens, weights)
        else:
            parts = tokens.split(1 << 12 if tokens.is_cpu else 1 << 15)
            encoded = torch.cat([self.encode(part) @ weights for part in parts])
        return self.emissions(encoded, *features) + (self.objects.emissions(tokens) if self.objects else 0)

    def _by_token(self, windows: Tensor) -> Convolution | None:
        """The encoder, if it is a filter that is best multiplied by each token's embedding, once."""
        repays = windows.is_cpu and len(windows) >= len(self.objects.calls if self.objects else self.is_known)
        return self.encoder if repays and type(self.encoder) is Convolution else None

    def deviations(self) -> Tensor:
        """Of all weights that have a prior, in its standard deviations."""
        return torch.cat([prior.deviations for prior in self._priors])

    def prepare(
        self,
        frames: Frames,
        poolings: Sequence[str],
        labels: NDArray[np.int8] | None = None,
        groups: NDArray[np.int64] | None = None,
    ) -> Inputs:
        """Give the labels and groups of training frames, so that none is familiar on its own account."""
        frames, own_group = (frames, False) if labels is None else frames.split_by(labels == 0)
        rows = self.index.rows_of(frames.windows)
        return Inputs(
            frames,
            rows,
            self.tensors([frames.tokens])[0],
            self.tensors(self.emissions.features(rows, own_group)),
            Chains(frames.ids, frames.offsets),
            {name: self.tensors(self.pooling(name).features(frames, rows, groups)) for name in poolings},
        )

    def tensors(self, arrays: Sequence[NDArray | Tensor]) -> list[Tensor]:
        """On the network's device, and with its type of float."""
        like = self.embedding.weight
        return [
            tensor.to(like if tensor.is_floating_point() else like.device)
            for tensor in map(torch.as_tensor, arrays)
        ]


def _build_context(
    config: Mapping[str, Any], statistics: NgramStatistics, objects: ObjectVocabulary | None, width: int
) -> Context:
    if class_of_part(CONTEXTS, "model.context", config) is Counts:
        return cast(Counts, build_part(CONTEXTS, "model.context", config, statistics, objects))
    options = {key: value for key, value in config.items() if key != "span"}
    build = partial(build_part, CONTEXTS, "model.context", options, width)
    return NeuralContext(build, width, config.get("span", _USUAL_SPAN))
