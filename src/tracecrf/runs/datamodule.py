"""`tracecrf.TraceDataModule`: the data of a run, for a Trainer or a loop of the user's own."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from torch.utils.data import DataLoader

from tracecrf.datasets.padding import padded
from tracecrf.datasets.protocol import Fold
from tracecrf.errors import TracecrfError
from tracecrf.features.vocabulary import with_error_names
from tracecrf.models.corpus import Corpus
from tracecrf.models.registry import find_model
from tracecrf.models.tagger.model import Tagger
from tracecrf.runs.api import compose_run, prepare_job
from tracecrf.training.calibration import inner_folds
from tracecrf.training.datamodule import Batch, CorpusDataModule
from tracecrf.training.learner import Learner


class TraceDataModule(CorpusDataModule):
    """Takes the arguments of `tracecrf.train`, and gives one `fold` of that run.

    A grouped fifth of the fold's training traces is for validation. `test_traces` and `test_labels` are what
    the run would hold out.
    """

    def __init__(self, *arguments: Any, fold: int = 0, **options: Any) -> None:
        job = prepare_job(*arguments, **options)
        run, self.data, labels = job.run, job.data, job.data.labels
        folds = job.split.folds or [Fold(np.arange(len(labels)), np.zeros(0, np.int64))]
        if fold not in range(len(folds)):
            raise TracecrfError(f"fold must be from 0 to {len(folds) - 1}, not {fold!r}")
        self.config, (training, self._test) = run.config, folds[fold]
        self._training = training[labels[training] == 0] if run.config["normal_only"] else training
        self.test_traces = padded(self.data, self._test, run.config["split"]["padding"], run.config["seed"])
        self.test_labels = labels[self._test]
        self.error_names = run.config["error_names"]
        options = _tagger_options(run.config["model"])
        super().__init__(*self._corpora(run.config["ngram"], options), options, run.config["seed"] % 2**32)

    def new_tagger(self, **options: Any) -> Tagger:
        """Options of `tracecrf.train` go with the data's own; any other is taken as one of `model`."""
        own = {key: options.pop(key) for key in list(options) if key.startswith(("model", "ngram"))}
        config = self.config
        if own or options:
            of_model = {f"model.{key}": value for key, value in options.items()}
            config = compose_run(**{"ngram": config["ngram"]} | own | of_model).config
        options = _tagger_options(config["model"])
        if config["ngram"] != self.train.index.n:
            self.train, self.validation = self._corpora(config["ngram"], options)
        self.use(options)
        return cast(type[Tagger], find_model(config["model"]["name"])).for_corpus(self.train, **options)

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._loader(self._held_out_batches(self._corpus.take(self._test)))

    def _corpora(self, ngram: int, options: Mapping[str, Any]) -> tuple[Corpus, Corpus | None]:
        data = self.data
        traces = with_error_names(data.traces) if self.error_names else data.traces
        self._corpus = Corpus.of(traces, ngram, Tagger.incidental, data.labels, data.groups, data.captures)
        corpus = self._corpus.take(self._training).with_enough_normal_groups()
        folds = inner_folds(corpus, options["validation"]["folds"], self.config["seed"] % 2**32)
        return next(folds, (corpus, None))


def _tagger_options(model: Mapping[str, Any]) -> dict[str, Any]:
    learner = Learner(model)
    if not issubclass(learner.model_class, Tagger):
        raise TracecrfError(f"model={learner.name} is not trained by Lightning: use tracecrf.train")
    return learner.options
