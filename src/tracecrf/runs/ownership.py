"""Tells our files in a run's or a sweep's folder from the user's, which are never replaced."""

from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from tracecrf.atomic import is_stream, require_ours
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.results import (
    DETECTOR_FILE,
    FAILURE_FILE,
    HELD_OUT_FILE,
    METRICS_FILE,
    PLAN_FILE,
    PREDICTIONS_FILE,
    PROJECTOR_FILE,
    RECORD_FILE,
    REPORT_SIGNATURES,
)
from tracecrf.runs.failures import carried_past_hydra

LOCK_FILE = ".lock"
TRACEBACK_FILE = "traceback.txt"

_NOTHING = rb"(?!)"
_RUN = rb'\{\s*"name": "[^"]*",\s*"config": \{.*"overridden": '
_HYDRA_CONFIG = rb"hydra:\n.*\bpath: tracecrf\.conf\n"
_RESULTS = {
    DETECTOR_FILE: rb'.{8}\{"__metadata__":\{("(format_version|sha256)":"\w+",)*"description":"\{\\"model\\"',
    METRICS_FILE: rb'\{\s*"model": .*"ngram": .*"true_positives": ',
    PREDICTIONS_FILE: rb"trace,fold,label,score,verdict\b",
    HELD_OUT_FILE: rb'.{8}\{"__metadata__":\{"tracecrf":"held_out"',
    PROJECTOR_FILE: rb'embeddings \{\s*tensor_name: "calls:00000"',
    RECORD_FILE: _RUN,
    LOCK_FILE: _NOTHING,
}
_OF_A_JOB = {
    PLAN_FILE: rb"\[\s*" + _RUN,
    FAILURE_FILE: rb'\{\s*"[\w-]+_[0-9a-f]{8}": "',
    TRACEBACK_FILE: rb"[ +]*(Exception Group )?Traceback ",
}
_SWEEP = {
    PLAN_FILE: rb"\[\s*" + _RUN,
    "multirun.yaml": _HYDRA_CONFIG,
    "optimization_results.yaml": rb"name: optuna\n",
    **REPORT_SIGNATURES,
}


def check_run_folder(folder: Path, in_sweep: bool) -> None:
    """Only a sweep's job writes down its plan and its failure."""
    _check(folder, _RESULTS | _OF_A_JOB if in_sweep else _RESULTS)


class CheckFolder(Callback):
    """Hydra writes its own files before a job starts, and a sweep's report comes after all of them."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        with carried_past_hydra():
            folder = Path(config.hydra.run.dir)
            check_run_folder(folder, in_sweep=False)
            if config.hydra.output_subdir is not None:
                folder /= config.hydra.output_subdir
                _check(folder, {"hydra.yaml": _HYDRA_CONFIG})
                if not (folder / "hydra.yaml").exists():
                    _check(folder, dict.fromkeys(["config.yaml", "overrides.yaml"], _NOTHING))

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with carried_past_hydra():
            _check(Path(config.hydra.sweep.dir), _SWEEP)


def _check(folder: Path, signatures: dict[str, bytes]) -> None:
    for name, signature in signatures.items() if folder.is_dir() else ():
        if is_stream(folder / name):  # We read these files back.
            raise TracecrfError(f"cannot write {folder / name}: it is not a file")
        require_ours(folder / name, signature)
