"""A run's results, and their files, which appear together."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from tracecrf.atomic import replacing, write_through
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.splits import Split
from tracecrf.detection.detector import Detector
from tracecrf.escaping import spreadsheet_cell
from tracecrf.evaluation.formats import csv_text
from tracecrf.evaluation.results import (
    DETECTOR_FILE,
    HELD_OUT_COLUMNS,
    HELD_OUT_FILE,
    METRICS_FILE,
    PREDICTIONS_FILE,
    RECORD_FILE,
    Run,
    checksum,
    to_json,
)

_CSV_COLUMNS = ("trace", "fold", "label", "score", "verdict")


@dataclass(frozen=True, repr=False)
class Result:
    run: Run
    """The contents of `run.json`: the config, versions and notes."""
    predictions: np.recarray
    """A row per held-out trace: the columns of `predictions.csv`, then `index` (its place in the data),
    `group`, `kind` and `sequence`."""
    detector: Detector | None
    """A peer has none."""
    folder: Path | None

    @property
    def metrics(self) -> dict[str, Any]:
        return self.run.metrics

    def __repr__(self) -> str:
        errors = "{false_positives} false alarms and {false_negatives} misses in {traces} traces"
        return f"<Result of {self.run.name}: {errors.format(**self.metrics)}>"


def prediction_table(data: LabelledTraces, held_out: NDArray, split: Split, scores: NDArray) -> np.recarray:
    columns = {
        "trace": np.array(data.traces.names, object)[held_out],
        "fold": split.fold_of_trace[held_out],
        "label": data.labels[held_out],
        "score": scores,
        "verdict": (scores > 0).astype(np.int8),
        "index": held_out,
        "group": data.groups[held_out],
        "kind": data.kinds[held_out],
        "sequence": data.sequence_ids[held_out],
    }
    return np.rec.fromarrays(list(columns.values()), [(name, each.dtype) for name, each in columns.items()])


def predictions_csv(table: np.recarray) -> str:
    names, *numbers = (table[column].tolist() for column in _CSV_COLUMNS)
    return csv_text(_CSV_COLUMNS, zip(map(spreadsheet_cell, names), *numbers, strict=True))


def save_outputs(result: Result) -> Result:
    """An earlier result in the folder stays until all of this one is on disk. `metrics.json` comes last."""
    folder, run, table = result.folder, result.run, result.predictions
    assert folder
    with ExitStack() as pending:  # Puts them in place in the reverse order.
        names = [METRICS_FILE, PREDICTIONS_FILE, HELD_OUT_FILE, *[DETECTOR_FILE] * bool(result.detector)]
        partial = {name: pending.enter_context(replacing(folder / name)) for name in (*names, RECORD_FILE)}
        if result.detector:
            result.detector.save(partial[DETECTOR_FILE])
        write_through(partial[PREDICTIONS_FILE], predictions_csv(table))
        arrays = {name: np.ascontiguousarray(table[name]) for name in HELD_OUT_COLUMNS}
        write_through(partial[HELD_OUT_FILE], safetensors.numpy.save(arrays, {"tracecrf": "held_out"}))
        write_through(partial[METRICS_FILE], to_json(run.metrics))
        run = replace(run, checksums={name: checksum(partial[name]) for name in names})
        write_through(partial[RECORD_FILE], run.to_json())
        (folder / METRICS_FILE).resolve().unlink(missing_ok=True)
        if not result.detector:  # An earlier run's would pass for this one's.
            (folder / DETECTOR_FILE).unlink(missing_ok=True)
    return replace(result, run=run)
