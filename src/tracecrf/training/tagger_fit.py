"""Trains the tagger: on inner folds, which set its epochs and thresholds, and then on all its data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from tracecrf.models.corpus import Corpus
from tracecrf.models.tagger.model import Tagger
from tracecrf.models.tagger.options import is_heavy, notes
from tracecrf.models.tagger.settings import Settings
from tracecrf.training import calibration
from tracecrf.training.datamodule import CorpusDataModule
from tracecrf.training.devices import threads
from tracecrf.training.inputs import start
from tracecrf.training.module import TaggerModule
from tracecrf.training.setup import FitSetup
from tracecrf.training.trainer import run_trainer


def fit_tagger(kind: type[Tagger], options: Mapping[str, Any], corpus: Corpus, setup: FitSetup) -> Tagger:
    """The first fold has the callbacks. Later fits run for as many epochs as it took."""
    corpus, stages = corpus.with_enough_normal_groups(), Settings.of(options).validation
    again = replace(setup, callbacks={}, checkpoint=None)
    # Kinds play no part in a threshold, and a fold may lack some.
    inner = {**options, "tags": "binary"} if stages.refit else options
    held_out: list[calibration.Scores] = []
    for train, validation in calibration.inner_folds(corpus, stages.folds, setup.seed):
        if not held_out:
            tagger, epochs = _train(kind, inner, train, validation, setup)
            validated = tagger, train
        else:
            tagger, _ = _train(kind, inner, train, None, replace(again, loggers=()), epochs)
        held_out.append(calibration.held_out_scores(tagger, validation, setup.seed))
        if not stages.refit or calibration.are_enough(tagger, held_out):
            break

    if not held_out:
        setup.note("There are too few groups for a validation split, so every epoch was run.")
        tagger, _ = _train(kind, options, corpus, None, setup)
    elif stages.refit:
        tagger, _ = _train(kind, options, corpus, None, again, epochs)
    else:
        tagger, corpus = validated
    calibration.calibrate(tagger, corpus, held_out)
    for note in notes(options, tagger.parts):
        setup.note(note)
    return tagger


def _train(
    kind: type[Tagger],
    options: Mapping[str, Any],
    train: Corpus,
    validation: Corpus | None,
    setup: FitSetup,
    epochs: int | None = None,
) -> tuple[Tagger, int]:
    torch.manual_seed(setup.seed)
    tagger = kind.for_corpus(train, **options)
    data = CorpusDataModule(train, validation, options, setup.seed)
    start(tagger, data.examples, setup.seed)
    module = TaggerModule(
        tagger, setup.seed, "refit" if epochs else "train", setup.fingerprint, setup.error_names
    )
    with threads(torch.get_num_threads() if is_heavy(train, options) else 1):
        run_trainer(module, data, setup, **({"max_epochs": epochs} if epochs else {}))
    del module.tagger  # The module lives on in the trainer's cycles.
    data.release()
    tagger.finish()
    return tagger.to(setup.device), int(module.epochs_done)
