"""What runs and sweeps leave on disk."""

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray

from tracecrf.atomic import write_atomically

RECORD_FILE = "run.json"
METRICS_FILE = "metrics.json"
PREDICTIONS_FILE = "predictions.csv"
DETECTOR_FILE = "detector.safetensors"
HELD_OUT_FILE = "held_out.safetensors"
PROJECTOR_FILE = "projector_config.pbtxt"
FAILURE_FILE = "failure.json"
PLAN_FILE = "sweep.json"
REPORT_SIGNATURES = {
    "report.md": rb"# tracecrf report\n",
    "report.csv": rb"model,options,ngram,seed,data,data_hash,",
    "report-means.csv": rb"model,options,ngram,seeds,data,data_hash,",
    "report.tex": rb"% Needs \\usepackage\{booktabs,graphicx\}\.\n% ",
    "report.html": rb"<!doctype html>\n.*<title>tracecrf report</title>",
}
"""How each file of a report starts."""
BOARD_METRICS = (
    *("f1", "average_precision", "auroc", "detection_rate", "false_positive_rate", "accuracy"),
    *("false_positives", "false_negatives"),
)


@dataclass(frozen=True)
class Run:
    """The contents of `run.json`. A run that is only planned has just the first three fields."""

    name: str
    config: dict[str, Any]
    overridden: list[str]
    """The options that were set on the command line."""
    fingerprint: str = ""
    """A hash of the config, the data and the code."""
    data_hash: str = ""
    device: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    fitted: dict[str, Any] = field(default_factory=dict)
    """What the saved detector's model really holds."""
    unused: list[str] = field(default_factory=list)
    """The options, or groups of them, that this model takes no notice of."""
    metrics: dict[str, Any] = field(default_factory=dict)
    curve: dict[str, list[int]] | None = None
    checksums: dict[str, int] = field(default_factory=dict)
    """Of the run's other files."""

    @property
    def model(self) -> str:
        return str(self.config["model"]["name"])

    @property
    def errors(self) -> str:
        alarms, misses = self.metrics["false_positives"], self.metrics["false_negatives"]
        return f"{alarms} false alarm{'s' * (alarms != 1)} and {misses} miss{'es' * (misses != 1)}"

    @property
    def objective(self) -> float | None:
        """On the validation part, if it had one. Undefined, as precision is with no alarm, counts as 0."""
        validation = self.metrics.get("validation")
        return (validation[validation["objective"]] or 0.0) if validation else None


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"


def write_plan(folder: Path, runs: list[Run]) -> None:
    plan = [{"name": run.name, "config": run.config, "overridden": run.overridden} for run in runs]
    write_atomically(folder / PLAN_FILE, to_json(plan))


def checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def load_finished(folder: Path) -> Run | None:
    """The run in `folder`, if all its files are there and whole."""
    try:
        run = Run(**json.loads((folder / RECORD_FILE).read_bytes()))
        files = {METRICS_FILE, PREDICTIONS_FILE} | ({DETECTOR_FILE, HELD_OUT_FILE} & set(run.checksums))
        whole = run.checksums == {name: checksum(folder / name) for name in files}
        return run if whole and run.metrics == json.loads((folder / METRICS_FILE).read_bytes()) else None
    except (OSError, ValueError, TypeError):
        return None


def has_failed(folder: Path, name: str) -> bool:
    """Whether the folder has this run's failure, and not just some file of that name."""
    return name in _load_json(folder / FAILURE_FILE, {})


@dataclass(frozen=True)
class Sweep:
    """All that lies under a folder, which may hold one run, a sweep or several."""

    finished: list[Run]
    missing: list[Run]
    reasons: dict[str, str]
    """Why each missing run is missing, by name."""
    folders: dict[tuple[str, str], Path]
    """Of each finished run, by its name and the hash of its data."""

    def held_out(self, run: Run) -> dict[str, NDArray] | None:
        path = self.folders[run.name, run.data_hash] / HELD_OUT_FILE
        return safetensors.numpy.load(path.read_bytes()) if HELD_OUT_FILE in run.checksums else None

    @classmethod
    def load(cls, folder: Path) -> "Sweep":
        planned = {run.name: run for path in sorted(folder.rglob(PLAN_FILE)) for run in _load_plan(path)}
        finished, folders = {}, {}
        reasons: dict[str, str] = {}
        for path in sorted(folder.rglob(FAILURE_FILE)):
            reasons |= _load_json(path, {})
        for path in sorted(folder.rglob(RECORD_FILE)):
            # A result beside a failure is from other data or code, and its replacement failed.
            if (run := load_finished(path.parent)) and not has_failed(path.parent, run.name):
                finished[run.name, run.data_hash] = run
                folders[run.name, run.data_hash] = path.parent
        done = {name for name, _ in finished}
        missing = [run for name, run in planned.items() if name not in done]
        unknown = "it was stopped or never started, or its files are damaged"
        reasons = {run.name: reasons.get(run.name, unknown) for run in missing}
        return cls(list(finished.values()), missing, reasons, folders)


def _load_plan(path: Path) -> list[Run]:
    try:
        return [Run(**fields) for fields in _load_json(path, [])]
    except TypeError:
        return []


def _load_json(path: Path, default: Any) -> Any:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return default
    return value if isinstance(value, type(default)) else default
