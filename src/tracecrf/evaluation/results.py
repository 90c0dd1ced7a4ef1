"""What runs and sweeps leave on disk."""

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

RECORD_FILE = "run.json"
METRICS_FILE = "metrics.json"
PREDICTIONS_FILE = "predictions.csv"
DETECTOR_FILE = "detector.safetensors"
FAILURE_FILE = "failure.json"
PLAN_FILE = "sweep.json"
REPORT_SIGNATURES = {
    "report.md": rb"# tracecrf report\n",
    "report.csv": rb"model,options,ngram,seed,data,data_hash,",
    "report.tex": rb"% Needs \\usepackage\{booktabs,graphicx\}\.\n% ",
    "report.html": rb"<!doctype html>\n.*<title>tracecrf report</title>",
}
"""How each file of a report starts."""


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
    metrics: dict[str, Any] = field(default_factory=dict)
    curve: dict[str, list[int]] | None = None
    checksums: dict[str, int] = field(default_factory=dict)
    """Of the run's other files."""

    @property
    def model(self) -> str:
        return str(self.config["model"]["name"])

    def to_json(self) -> str:
        return to_json(vars(self))


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"


def checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def load_finished(folder: Path) -> Run | None:
    """The run in `folder`, if all its files are there and whole."""
    try:
        run = Run(**json.loads((folder / RECORD_FILE).read_bytes()))
        files = (METRICS_FILE, PREDICTIONS_FILE, DETECTOR_FILE)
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

    @classmethod
    def load(cls, folder: Path) -> "Sweep":
        planned = {run.name: run for path in sorted(folder.rglob(PLAN_FILE)) for run in _load_plan(path)}
        finished = {}
        reasons: dict[str, str] = {}
        for path in sorted(folder.rglob(FAILURE_FILE)):
            reasons |= _load_json(path, {})
        for path in sorted(folder.rglob(RECORD_FILE)):
            # A result beside a failure is from other data or code, and its replacement failed.
            if (run := load_finished(path.parent)) and not has_failed(path.parent, run.name):
                finished[run.name, run.data_hash] = run
        done = {name for name, _ in finished}
        missing = [run for name, run in planned.items() if name not in done]
        unknown = "it was stopped or never started, or its files are damaged"
        return cls(
            list(finished.values()), missing, {run.name: reasons.get(run.name, unknown) for run in missing}
        )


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
