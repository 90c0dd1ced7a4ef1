"""Scoring calls whose windows never repeat, beside the same network in plain torch, in float32."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.harness import Row, best_time, require
from benchmarks.plain import PlainScorer
from benchmarks.scale import random_calls
from tracecrf.packaged import packaged_config
from tracecrf.training.fitting import Fitter

LENGTH = 1_000


def against_plain_torch(trained_on: int, device: str) -> Row:
    data, new = random_calls(trained_on, LENGTH, 100), random_calls(1_000, LENGTH, 100, seed=1).traces
    model = {"name": "crf", "context": packaged_config("model", "context", "none")}
    detector = Fitter(data, model=model, ngram=6, device=device).fit(np.arange(len(data.labels)))
    tagger, traces = detector.model, new.part(slice(0, 1_000))
    peer, calls = PlainScorer(tagger).to(device, torch.float32), len(traces.calls)

    @torch.inference_mode()
    def score_plainly(batch_size: int) -> np.ndarray:
        tokens = torch.from_numpy(tagger.vocabulary.tokens(traces)).view(-1, LENGTH).to(device)
        return torch.cat([peer(batch) for batch in tokens.split(batch_size)]).numpy(force=True)

    states = np.zeros(len(traces), tagger.state_type)
    tagger.advance(states, traces)
    require(np.allclose(score_plainly(64), tagger.log_odds(states)[0], 1e-3, 0.05), "the scores differ")
    peer_seconds = min(best_time(lambda size=size: score_plainly(size)) for size in (16, 128, 1_000))
    seconds = best_time(lambda: detector.score(traces, check=False))
    work = f"Scoring new windows, with {tagger.index.size:,} n-grams known"
    return Row(work, seconds, "plain torch", peer_seconds, f"{calls / seconds / 1e6:.1f}M calls/s")


def run(device: str) -> Iterator[Row]:
    for trained_on in (10, 1_000):
        yield against_plain_torch(trained_on, device)
