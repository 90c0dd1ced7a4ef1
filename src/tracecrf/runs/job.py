"""A run that is ready to start: its options are checked, and its data is loaded and split."""

from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.loading import load_data
from tracecrf.datasets.protocol import Split, split_data
from tracecrf.evaluation.results import Run
from tracecrf.hashing import hash_code, hash_file, hash_values
from tracecrf.runs.options import check_options


@dataclass(frozen=True)
class Job:
    run: Run
    split: Split
    folder: Path | None = None
    """With none, the run writes no files."""
    in_sweep: bool = False
    worker: int = 0
    """Jobs that run side by side take the GPUs in turn, by this number."""
    quiet: bool = False
    may_fork: bool = False
    """Only the command forks. A program that calls `train` may have threads and devices of its own."""

    @property
    def data(self) -> LabelledTraces:
        return self.split.data


def prepare(run: Run, data: LabelledTraces | None = None) -> Job:
    """Splits `data`, or the data that the options name."""
    options = run.config
    check_options(options)
    data = data or load_data(options["data"], options["arguments"])
    split = split_data(data, options)
    paths = [source.path for source in split.data.traces.sources]
    inputs = [hash_file(path) for path in _model_files(run) if path.is_file()]
    fingerprint = hash_values(options, split.data.digest, paths, hash_code("**/*.py"), inputs)
    return Job(replace(run, fingerprint=fingerprint, data_hash=data.digest, notes=list(split.notes)), split)


def _model_files(run: Run) -> list[Path]:
    """The code of a user's own model and parts, and the detector that training starts from."""
    modules = [entry.module for entry in entry_points(group="tracecrf.models", name=run.model)]
    files = [Path(start).expanduser()] if (start := run.config["init_from"]) else []
    for module in (*modules, *_target_modules(run.config["model"])):
        with suppress(ImportError, ValueError):  # Training says what is wrong with it.
            if (spec := find_spec(module)) and spec.origin:
                files.append(Path(spec.origin))
    return files


def _target_modules(config: object) -> list[str]:
    if not isinstance(config, dict):
        return []
    target = str(config.get("_target_", ""))
    own = target.partition(":")[0] if ":" in target else target.rpartition(".")[0]
    return [own, *(module for value in config.values() for module in _target_modules(value))]
