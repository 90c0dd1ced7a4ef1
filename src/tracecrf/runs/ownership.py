"""Tells our files in a run's or a sweep's folder from the user's, which are never replaced."""

from pathlib import Path

from tracecrf.atomic import is_stream, require_ours
from tracecrf.detection import storage
from tracecrf.errors import TracecrfError
from tracecrf.evaluation import results

LOCK_FILE = ".lock"
TRACEBACK_FILE = "traceback.txt"

# Each file is known by a regular expression for how it starts.
_NOTHING = rb"(?!)"
_RUN = rb'\{\s*"name": "[^"]*",\s*"config": \{.*"overridden": '
_HYDRA_CONFIG = rb"hydra:\n.*\bpath: tracecrf\.conf\n"
_RESULTS = {
    results.DETECTOR_FILE: storage.SIGNATURE,
    results.METRICS_FILE: rb'\{\s*"model": .*"ngram": .*"true_positives": ',
    results.PREDICTIONS_FILE: rb"trace,fold,label,score,verdict\b",
    results.HELD_OUT_FILE: rb'.{8}\{"__metadata__":\{"tracecrf":"held_out"',
    results.PROJECTOR_FILE: rb'embeddings \{\s*tensor_name: "calls:00000"',
    results.RECORD_FILE: _RUN,
    LOCK_FILE: _NOTHING,
}
_OF_A_JOB = {
    results.PLAN_FILE: rb"\[\s*" + _RUN,
    results.FAILURE_FILE: rb'\{\s*"[\w-]+_[0-9a-f]{8}": "',
    TRACEBACK_FILE: rb"[ +]*(Exception Group )?Traceback ",
}
_SWEEP = {
    results.PLAN_FILE: rb"\[\s*" + _RUN,
    "multirun.yaml": _HYDRA_CONFIG,
    "optimization_results.yaml": rb"name: optuna\n",
    **results.REPORT_SIGNATURES,
}


def check_run_folder(folder: Path, in_sweep: bool) -> None:
    """Only a sweep's job writes down its plan and its failure."""
    _check(folder, _RESULTS | _OF_A_JOB if in_sweep else _RESULTS)


def check_hydra_folder(folder: Path, subfolder: str | None) -> None:
    """Hydra writes its own files before a run starts."""
    check_run_folder(folder, in_sweep=False)
    if subfolder is not None:
        _check(folder / subfolder, {"hydra.yaml": _HYDRA_CONFIG})
        if not (folder / subfolder / "hydra.yaml").exists():
            _check(folder / subfolder, dict.fromkeys(["config.yaml", "overrides.yaml"], _NOTHING))


def check_sweep_folder(folder: Path) -> None:
    _check(folder, _SWEEP)


def _check(folder: Path, signatures: dict[str, bytes]) -> None:
    for name, signature in signatures.items() if folder.is_dir() else ():
        if is_stream(folder / name):  # We read these files back.
            raise TracecrfError(f"cannot write {folder / name}: it is not a file")
        require_ours(folder / name, signature)
