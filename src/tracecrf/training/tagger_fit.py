"""Trains the tagger: with a validation split first, and then on all its training data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tracecrf.datasets.splits import grouped_folds
from tracecrf.errors import TracecrfError
from tracecrf.features.frames import Frames
from tracecrf.features.history import tokenise
from tracecrf.models.base import batches
from tracecrf.models.corpus import Corpus
from tracecrf.models.tagger.model import Tagger
from tracecrf.training.bags import Bags
from tracecrf.training.calibration import Scores
from tracecrf.training.context import FitContext
from tracecrf.training.datamodule import TraceDataModule
from tracecrf.training.examples import Examples
from tracecrf.training.module import TaggerModule
from tracecrf.training.settings import Settings, Validation
from tracecrf.training.trainer import run_trainer

_LEAST_LOSS = 0.01
"""Losses below this are all as good as 0."""


def fit_tagger(
    model_class: type[Tagger],
    options: Mapping[str, Any],
    settings: Settings,
    corpus: Corpus,
    context: FitContext,
) -> Tagger:
    """The validation split decides the number of epochs, the threshold, and whether the chain works alone."""
    uncut, corpus = corpus, corpus.with_enough_normal_groups()
    is_cut = corpus is not uncut

    def new_tagger(part: Corpus, chain_alone: bool) -> Tagger:
        torch.manual_seed(context.seed)
        tagger = model_class.for_corpus(part, **options)
        if chain_alone and tagger.chain_name:
            tagger.keep_chain_alone()
        return tagger

    held_out = _validation_split(corpus, settings.validation.folds, context.seed)
    if held_out is None:
        context.note("There are too few groups for a validation split, so the threshold is even odds.")
        tagger = new_tagger(corpus, chain_alone=True)
        _train(tagger, corpus, None, settings, context)
    else:
        train, validation = (corpus.take(np.flatnonzero(part))[0] for part in (~held_out, held_out))
        # Pieces of traces would teach the poolings that normal frames are short.
        tagger = new_tagger(train, chain_alone=is_cut)
        module = _train(tagger, train, validation, settings, context)
        _reweigh_poolings(tagger, module.validation_losses.tolist(), settings.validation.sharpness)
        validated = _choose_poolings(tagger, validation, settings.validation)
        if settings.validation.refit:
            weights, epochs = tagger.weights, int(module.epochs_done)
            tagger = new_tagger(corpus, chain_alone=not tagger.frame_poolings)
            tagger.weights = weights
            _train(tagger, corpus, None, settings, replace(context, callbacks={}, checkpoint=None), epochs)
        else:
            corpus = train
        # The training scores keep the threshold in step with this very fit. Alone, they would flatter it.
        scores = validated + _scores(tagger, corpus)[1]
        margin = 1.0 if tagger.frame_poolings else settings.validation.normal_margin
        tagger.threshold.fill_(scores.threshold(margin, settings.validation.price))
    _calibrate_guard(tagger, corpus, is_cut)
    return tagger


def _validation_split(corpus: Corpus, count: int, seed: int) -> NDArray[np.bool_] | None:
    """A grouped fold that leaves each class on both sides."""
    bags = Bags.of(corpus)
    folds = grouped_folds(bags.intrusive, bags.groups, count, seed)
    for fold in range(count):
        if len(np.unique(2 * (folds == fold) + bags.intrusive)) == 4:
            return np.isin(corpus.groups, bags.groups[folds == fold])
    return None


def _train(
    tagger: Tagger,
    train: Corpus,
    validation: Corpus | None,
    settings: Settings,
    context: FitContext,
    refit_epochs: int | None = None,
) -> TaggerModule:
    examples, held_out = (
        part and Examples.of(part, tagger.eval(), settings.max_frames) for part in (train, validation)
    )
    assert examples is not None
    if len(np.unique(examples.labels)) < 2:
        raise TracecrfError(
            f"one class has no calls but {', '.join(tagger.incidental)}, which windows pass over"
        )
    for name in tagger.weights:
        per_frame = map(examples.per_frame, (examples.labels, examples.groups))
        tagger.network.pooling(name).start(examples.frames, *per_frame)
    data = TraceDataModule(examples, held_out, settings, context.seed)
    stage, limits = ("train", {}) if refit_epochs is None else ("refit", {"max_epochs": refit_epochs})
    module = TaggerModule(
        tagger.train(), settings, data.total_weight, context.seed, context.fingerprint, stage
    )
    run_trainer(module, data, context, **limits)
    tagger.finish()
    tagger.to(context.device)
    return module


def _reweigh_poolings(tagger: Tagger, losses: list[float], sharpness: float) -> None:
    """Moves weight to the supervised poolings with the lowest validation losses."""
    loss_of = dict(zip(tagger.weights, losses, strict=True))
    names = [name for name in tagger.frame_poolings if tagger.network.pooling(name).supervised]
    given = np.array([tagger.weights[name] for name in names])
    earned = given * np.array([loss_of[name] + _LEAST_LOSS for name in names]) ** -sharpness
    for name, weight in zip(names, earned, strict=True):
        tagger.weights[name] = float(weight * given.sum() / earned.sum())


def _scores(tagger: Tagger, corpus: Corpus) -> tuple[Scores, Scores]:
    """By the chain alone, and by all poolings."""
    bags, traces, parts = Bags.of(corpus), corpus.traces, []
    for part in batches(traces.offsets):
        states = np.zeros(part.stop - part.start, tagger.state_type)
        tagger.advance(states, traces.part(part))
        parts.append(tagger.log_odds(states))
    chain, frames = np.concatenate(parts, axis=1)
    by_chain, mixed = (bags.highest(scores) for scores in (chain, tagger.mixed(chain, frames)))
    return Scores(by_chain, bags.intrusive, bags.weights), Scores(mixed, bags.intrusive, bags.weights)


def _choose_poolings(tagger: Tagger, validation: Corpus, rules: Validation) -> Scores:
    """Where the chain makes few errors, it works alone, and so alerts at once. Gives the scores that hold."""
    by_chain, mixed = _scores(tagger, validation)
    if tagger.chain_name and tagger.frame_poolings:
        chain_errors = by_chain.errors(by_chain.values > by_chain.threshold(rules.normal_margin, rules.price))
        mixed_errors = mixed.errors(mixed.values > mixed.threshold(1.0, rules.price))
        if (
            chain_errors <= rules.tolerated_errors * (mixed.weights @ mixed.intrusive)
            or chain_errors < mixed_errors
        ):
            tagger.keep_chain_alone()
            return by_chain
    return mixed


def _calibrate_guard(tagger: Tagger, corpus: Corpus, one_recording: bool) -> None:
    normal = np.flatnonzero(corpus.labels == 0)
    sequences, first = np.unique(corpus.sequence_ids[normal], return_index=True)
    tokens, offsets, _ = tokenise(corpus.traces.take(sequences), tagger.vocabulary)
    frames = Frames.of(tokens, offsets, tagger.vocabulary)
    tagger.guard.calibrate(frames, corpus.groups[normal[first]], one_recording)
