"""One job: from its options to a finished folder, unless a sweep has that already."""

import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from tracecrf.atomic import write_atomically
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.loading import load_data
from tracecrf.datasets.protocol import split_data
from tracecrf.datasets.splits import Split
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.results import FAILURE_FILE, Run, has_failed, load_finished, to_json
from tracecrf.hashing import hash_code, hash_file, hash_values
from tracecrf.runs import display
from tracecrf.runs.failures import carried_past_hydra, describe_error
from tracecrf.runs.options import check_options
from tracecrf.runs.ownership import LOCK_FILE, TRACEBACK_FILE, check_run_folder
from tracecrf.runs.sweeps import write_plan
from tracecrf.terminal import tell


@dataclass(frozen=True)
class Job:
    run: Run
    folder: Path
    place: display.Place
    plans_itself: bool
    """A search cannot list its runs before it starts."""

    def execute(self) -> Run:
        if not self.place.in_sweep:
            with carried_past_hydra():
                return self._train()
        try:
            return self._train()
        except Exception as error:
            tell(f"{self.run.name} failed: {describe_error(error)}")
            failure = {self.run.name: describe_error(error)}
            with suppress(TracecrfError):
                self._check_folder()
                write_atomically(self.folder / FAILURE_FILE, to_json(failure))
                if not isinstance(error, TracecrfError):
                    write_atomically(self.folder / TRACEBACK_FILE, traceback.format_exc())
            raise

    def _check_folder(self) -> None:
        """All that lies in a sweep's folder of the run's own name is ours, however damaged."""
        if not self.place.in_sweep or self.folder.name != self.run.name:
            check_run_folder(self.folder, self.place.in_sweep)

    def _train(self) -> Run:
        self._check_folder()
        if self.plans_itself:
            write_plan(self.folder, [self.run])
        run, data, split = prepare(self.run)

        with FileLock(self.folder / LOCK_FILE):
            earlier = load_finished(self.folder) if self.place.in_sweep else None
            if earlier and earlier.fingerprint == run.fingerprint:
                run, reused = earlier, True
            else:
                if earlier:
                    outdated = {run.name: "its data or code has changed, and it was stopped while redone"}
                    write_atomically(self.folder / FAILURE_FILE, to_json(outdated))
                from tracecrf.runs.experiment import run_experiment

                run, reused = run_experiment(run, data, split, self.folder, self.place).run, False
            if has_failed(self.folder, run.name):
                for name in (TRACEBACK_FILE, FAILURE_FILE):
                    (self.folder / name).unlink(missing_ok=True)

        if self.place.in_sweep:
            display.show_job(run, reused)
        else:
            display.show_results(run, self.folder)
        return run


def prepare(run: Run, data: LabelledTraces | None = None) -> tuple[Run, LabelledTraces, Split]:
    """Checks the options, and splits `data`, or the data that they name."""
    options = run.config
    check_options(options)
    whole = data or load_data(options["data"], options["arguments"])
    data, split = split_data(whole, options)
    code = hash_code("**/*.py"), _hash_model_code(run.model), _hash_targets(options["model"])
    paths = [source.path for source in data.traces.sources]
    fingerprint = hash_values(options, data.digest, paths, code)
    return replace(run, fingerprint=fingerprint, data_hash=whole.digest, notes=list(data.notes)), data, split


def _hash_targets(config: object) -> list[str]:
    """For a user's own encoder or pooling."""
    if not isinstance(config, dict):
        return []
    hashes = [digest for value in config.values() for digest in _hash_targets(value)]
    with suppress(ImportError, ValueError):  # Training says what is wrong with it.
        hashes += _hash_modules([str(config.get("_target_", "")).rpartition(".")[0]])
    return hashes


@cache
def _hash_model_code(model: str) -> list[str]:
    """For a user's own model, which lies outside this package."""
    return _hash_modules([entry.module for entry in entry_points(group="tracecrf.models", name=model)])


def _hash_modules(names: list[str]) -> list[str]:
    return [hash_file(Path(spec.origin)) for spec in map(find_spec, names) if spec and spec.origin]
