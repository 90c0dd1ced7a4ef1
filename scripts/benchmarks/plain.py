"""The default tagger as its user would write it: padded batches, pytorch-crf and plain Lightning.

It takes a fitted tagger's weights, so that the two can be compared. All that no step changes is made ahead.
"""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
import torchcrf
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from tracecrf.models.tagger.contexts import STEP
from tracecrf.models.tagger.emissions import Gaussian
from tracecrf.models.tagger.model import Tagger
from tracecrf.models.tagger.settings import Settings
from tracecrf.training.inputs import Prepared
from tracecrf.training.module import SPANS_PER_EXAMPLE
from tracecrf.training.splices import joined_spans


class Emitter(nn.Module):
    """Embeddings, the encoder and the emission's four terms, at every position of a padded batch."""

    def __init__(self, tagger: Tagger) -> None:
        super().__init__()
        network, statistics, self.n = tagger.network, tagger.statistics, tagger.index.n
        self.embedding, self.linear = deepcopy(network.embedding), deepcopy(network.emissions.linear)
        self.priors = nn.ModuleDict(
            {
                name.split(".")[-1]: deepcopy(part)
                for name, part in network.named_modules()
                if type(part) is Gaussian
            }
        )
        first, size = network.encoder[1], self.embedding.embedding_dim
        self.encoder = nn.Conv1d(size, first.out_features, self.n).to(first.weight)
        weight = first.weight.view(-1, self.n, size).transpose(1, 2)
        self.encoder.load_state_dict({"weight": weight, "bias": first.bias})
        weighted = (statistics.intrusive > 0) | (statistics.normal > 1)
        self.register_buffer("columns", torch.tensor(weighted.cumsum() * weighted))

    def forward(
        self, tokens: Tensor, mask: Tensor, columns: Tensor, contrast: Tensor, familiar: Tensor
    ) -> tuple:
        """`tokens` start with the n - 1 before a frame."""
        priors, embedded = self.priors, self.embedding(tokens)
        vectors = self.encoder(embedded.transpose(1, 2)).transpose(1, 2).relu()
        encoded = self.linear(vectors)[..., 0]
        ngrams = functional.pad(priors["ngrams"](), (1, 0))[columns].sum(-1)
        novelty = functional.pad(priors["novelty"]().flip(0).cumsum(0).flip(0), (0, 1))[familiar]
        novelty = novelty + priors["unknown_call"]() * (familiar == 0)
        return vectors, encoded, encoded + ngrams + priors["contrast"]() * contrast + novelty


class PlainTagger(LightningModule):
    """The `counts` context is solved before the first step, so only a neural one is here."""

    def __init__(self, tagger: Tagger, settings: Settings, total_weight: float) -> None:
        super().__init__()
        self.emitter, self.crf = Emitter(tagger), torchcrf.CRF(2, batch_first=True)
        self.settings, self.total_weight = settings, total_weight
        for name, _ in list(self.crf.named_parameters()):  # They are tied, and set at each step.
            delattr(self.crf, name)
        self.context = deepcopy(tagger.network.context) if not tagger.counts else None
        self.requires_grad_(True)

    def forward(self, batch: dict) -> tuple[Tensor, Tensor, Tensor]:
        """Each frame's log-odds, and each position's vector and the encoder's term of its emission."""
        mask, priors = batch["mask"], self.emitter.priors
        vectors, encoded, emissions = self.emitter(batch["tokens"], mask, *batch["ngrams"])
        transitions = functional.pad(torch.stack([priors["enter"](), priors["stay"]()]).double(), (1, 0))
        self.crf.transitions = transitions
        self.crf.start_transitions, self.crf.end_transitions = transitions[0], transitions[:, 0]
        # The all-normal path scores 0, so its log-likelihood is -log Z. Near 0, that takes float64.
        table = functional.pad(emissions.double()[..., None], (1, 0))
        log_z = -self.crf(table, torch.zeros_like(mask, dtype=torch.long), mask, "none").clamp(max=-1e-15)
        return (log_z + (-(-log_z).expm1()).log()).to(vectors), vectors[mask], encoded[mask]

    def training_step(self, batch: dict, batch_idx: int) -> Tensor:
        (log_odds, vectors, encoded), knee = self(batch), self.settings.loss_knee
        losses = functional.softplus(log_odds[batch["frames"]].amax(1) * batch["signs"])
        loss = (knee * (losses / knee).log1p() * batch["weights"]).sum()
        if self.context:
            steps = functional.pad(vectors, (0, 0, 1, 0))[batch["spans"]].unflatten(1, (-1, STEP)).sum(2)
            log_odds = self.context.linear(self.context.model(steps / STEP**0.5))[:, 0]
            loss = loss + knee * (functional.softplus(log_odds * batch["span_signs"]) / knee).log1p().mean()
        self.log("train/loss", loss, on_step=False, on_epoch=True, batch_size=len(batch["signs"]))
        penalty = sum(prior.deviations.square().sum() for prior in self.emitter.priors.values()) / 2
        return loss + penalty / self.total_weight + self.settings.activity_penalty * encoded.square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.settings.lr, fused=True)


def padded_batch(ours: Prepared, emitter: Emitter) -> dict:
    """Of the same examples as a batch of ours, which lends the labels."""
    tagger, examples = ours.tagger, ours.examples
    frames, statistics = examples.frames(tagger), tagger.statistics
    rows = tagger.index.rows_of(frames.windows)
    suffixes = statistics.suffixes(rows)
    familiar = [statistics.familiar_orders(rows, own_group=label == 0) for label in (0, 1)]

    def padded(values: list[np.ndarray], side: str = "right") -> Tensor:
        return pad_sequence(tagger.network.tensors(values), batch_first=True, padding_side=side)

    ids, labels = np.split(frames.ids, frames.offsets[1:-1]), examples.per_frame(examples.labels)
    positions = replace(frames, ids=np.arange(1, len(frames.ids) + 1))
    lengths = np.full(SPANS_PER_EXAMPLE * len(examples), tagger.network.context.span)
    spans, owners = joined_spans(examples, positions, lengths, np.random.default_rng(0))
    return {
        "tokens": padded([np.append(frames.windows[own[0], :-1], frames.windows[own, -1]) for own in ids]),
        "mask": padded([own >= 0 for own in ids]),
        "ngrams": [
            emitter.columns[padded([suffixes[own] for own in ids])],
            padded([statistics.contrast[suffixes[own]].mean(axis=1) for own in ids]),
            padded([familiar[label][own] for own, label in zip(ids, labels, strict=True)]),
        ],
        "spans": padded(np.split(spans.ids, spans.offsets[1:-1]), "left"),
        "span_signs": ours.signs[owners],
        **{name: getattr(ours, name) for name in ("frames", "signs", "weights")},
    }


class PlainScorer(nn.Module):
    """The chain's log-odds of traces of one length, with Viterbi as a running sum less its minimum."""

    def __init__(self, tagger: Tagger) -> None:
        super().__init__()
        self.emitter, self.padding, index = Emitter(tagger), tagger.vocabulary.padding, tagger.index
        self.levels = [index.level(order) for order in range(1, index.n + 1)]
        self.register_buffer("keys", torch.tensor(index.parents).long() << 32 | torch.tensor(index.tokens))
        self.register_buffer("contrast", torch.tensor(tagger.statistics.contrast))
        self.register_buffer("is_normal", torch.tensor(tagger.statistics.normal > 0))

    def forward(self, tokens: Tensor) -> Tensor:
        n, nodes, suffixes = self.emitter.n, torch.zeros_like(tokens), []
        for order, level in enumerate(self.levels):
            # An n-gram is the shorter one that ends a call earlier, and a token. 0 is an unknown one.
            known, keys = self.keys[level], (nodes << 32 | tokens)
            places = torch.searchsorted(known, keys).clamp(max=len(known) - 1)
            found = torch.where(
                (known[places] == keys) & ((nodes > 0) | (order == 0)), places + level.start, 0
            )
            suffixes.append(found)
            nodes = functional.pad(found, (1, -1))
        table = torch.stack(suffixes, -1)
        familiar, reach = (
            self.is_normal[table].sum(-1),
            torch.arange(tokens.size(1), device=tokens.device) + 1,
        )
        features = (
            self.emitter.columns[table],
            self.contrast[table].mean(-1),
            familiar.where(familiar < reach, n),
        )
        emissions = self.emitter(functional.pad(tokens, (n - 1, 0), value=self.padding), None, *features)[2]
        enter, stay = self.emitter.priors["enter"](), self.emitter.priors["stay"]()
        sums = functional.pad((emissions + stay).cumsum(1), (1, 0))
        return (sums[:, 1:] - sums.cummin(1).values[:, :-1]).amax(1) + enter - stay
