"""Trains the tagger: with a validation split first, and then on all its training data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tracecrf.datasets.splits import grouped_folds, without_copies
from tracecrf.errors import TracecrfError
from tracecrf.models.corpus import Corpus
from tracecrf.models.tagger.model import Tagger
from tracecrf.training import calibration
from tracecrf.training.bags import Bags
from tracecrf.training.context import FitContext
from tracecrf.training.datamodule import TraceDataModule
from tracecrf.training.devices import THREADED_WORK, step_work, threads
from tracecrf.training.examples import Examples
from tracecrf.training.module import TaggerModule
from tracecrf.training.settings import Settings
from tracecrf.training.splices import with_splices
from tracecrf.training.trainer import run_trainer


def fit_tagger(
    model_class: type[Tagger],
    options: Mapping[str, Any],
    settings: Settings,
    corpus: Corpus,
    context: FitContext,
    budget: float | None,
) -> Tagger:
    """The validation split decides the number of epochs and the poolings' weights, and helps to set the
    threshold. `budget` is the alarm budget, for a corpus of normal traces alone."""
    uncut, corpus = corpus, corpus.with_enough_normal_groups()
    is_cut, supervised, rules = corpus is not uncut, bool(corpus.labels.any()), settings.validation

    def new_tagger(part: Corpus, weights: Mapping[str, float] | None = None) -> Tagger:
        torch.manual_seed(context.seed)
        tagger = model_class.for_corpus(part, **options)
        if weights:
            tagger.keep(weights)
            tagger.weights = dict(weights)
        return tagger

    split, tagger = _validation_split(corpus, rules.folds, context.seed), new_tagger(corpus)
    normal = calibration.NormalTraces.of(corpus, tagger)
    # Pieces of traces would teach the poolings that normal frames are short.
    if is_cut or split is None:
        tagger.keep([tagger.chain_name])
    elif not supervised:
        calibration.choose_without_attacks(tagger, normal, settings.normal_only)
    elif tagger.chain_name and tagger.frame_poolings and _repays_a_trial(split[0], settings):
        chain = {tagger.chain_name: tagger.weights[tagger.chain_name]}
        if _passes_trial(new_tagger(split[0], chain), *split, settings, context):
            tagger.keep(chain)

    validated = None
    if split is None:
        context.note("There are too few groups for a validation split, so every epoch was run.")
        train_tagger(tagger, corpus, None, settings, context)
    else:
        (train, validation), tagger = split, new_tagger(split[0], tagger.weights)
        module = train_tagger(tagger, train, validation, settings, context)
        if supervised:
            calibration.reweigh_poolings(tagger, module.validation_losses.tolist(), rules.sharpness)
            validated = calibration.choose_poolings(tagger, train, validation, rules)
        else:
            validated = calibration.scores_of(tagger, validation)
        if rules.refit:
            tagger, again = (
                new_tagger(corpus, tagger.weights),
                replace(context, callbacks={}, checkpoint=None),
            )
            train_tagger(tagger, corpus, None, settings, again, int(module.epochs_done))
        else:
            corpus, normal = train, calibration.NormalTraces.of(train, tagger)

    tagger.guard.calibrate(normal.guard_peaks, is_cut)
    if supervised:
        threshold = calibration.threshold_with_attacks(tagger, corpus, validated, rules) if validated else 0.0
    else:
        one_offs = tagger.guard.one_offs * is_cut
        threshold = calibration.threshold_without_attacks(
            tagger, normal, validated, budget, one_offs, settings.normal_only, context.note
        )
    tagger.threshold.fill_(threshold)
    return tagger


def _validation_split(corpus: Corpus, count: int, seed: int) -> tuple[Corpus, Corpus] | None:
    """A grouped fold that leaves each class on both sides. What both sides hold is only trained on."""
    bags, copies = Bags.of(corpus), 2 * corpus.sequence_ids + corpus.labels
    folds = grouped_folds(bags.intrusive, bags.groups, count, seed)
    for fold in range(count):
        held_out = np.isin(corpus.groups, bags.groups[folds == fold])
        train = np.flatnonzero(~held_out)
        validation = without_copies(np.flatnonzero(held_out), train, copies)
        if set(corpus.labels[train]) == set(corpus.labels[validation]) == set(corpus.labels):
            return corpus.take(train), corpus.take(validation)
    return None


def _repays_a_trial(train: Corpus, settings: Settings) -> bool:
    """On little data the other poolings cost little, and one epoch of the chain says little."""
    is_large = len(train.sequences) > settings.batch_size * settings.min_batches
    return settings.validation.chain_first and is_large


def _passes_trial(
    chain: Tagger, train: Corpus, validation: Corpus, settings: Settings, context: FitContext
) -> bool:
    """One epoch, with no log or checkpoint. A resumed fit keeps to what its checkpoint shows was decided."""
    if context.checkpoint:
        saved = torch.load(context.checkpoint, "cpu", weights_only=True, mmap=True)
        return len(saved["state_dict"]["validation_losses"]) == 1
    train_tagger(chain, train, None, settings, FitContext(context.seed, context.device, callbacks={}), 1)
    return calibration.chain_suffices(chain, train, validation, settings.validation)


def _examples(corpus: Corpus, tagger: Tagger, settings: Settings, seed: int) -> Examples:
    examples = Examples.of(corpus, tagger.eval(), settings.max_frames).at_most(settings.max_examples, seed)
    if len(examples) and not corpus.labels.any():
        return with_splices(examples, tagger.vocabulary, settings.normal_only, seed)
    return examples


def train_tagger(
    tagger: Tagger,
    train: Corpus,
    validation: Corpus | None,
    settings: Settings,
    context: FitContext,
    refit_epochs: int | None = None,
) -> TaggerModule:
    examples = _examples(train, tagger, settings, context.seed)
    held_out = None if validation is None else _examples(validation, tagger, settings, context.seed)
    if len(np.unique(examples.labels)) < 2:
        raise TracecrfError(
            f"a class has no calls but {', '.join(tagger.incidental)}, which windows pass over"
        )
    for name in tagger.weights:
        labels, groups = examples.per_frame(examples.labels), examples.per_frame(examples.groups)
        tagger.network.pooling(name).start(examples.frames, labels, groups)
    data = TraceDataModule(examples, held_out, settings, context.seed)
    stage, limits = ("train", {}) if refit_epochs is None else ("refit", {"max_epochs": refit_epochs})
    module = TaggerModule(
        tagger.train(), settings, data.total_weight, context.seed, context.fingerprint, stage
    )
    is_light = step_work(train, type(tagger.network.encoder), settings) < THREADED_WORK
    with threads(1 if is_light else torch.get_num_threads()):
        run_trainer(module, data, context, **limits)
    del module.tagger  # The module lives on in the trainer's cycles.
    tagger.zero_grad()
    tagger.finish()
    tagger.to(context.device)
    return module
