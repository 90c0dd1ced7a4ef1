"""Writes a run's files, so that they appear together."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tracecrf.atomic import write_atomically
from tracecrf.detection.detector import Detector
from tracecrf.escaping import spreadsheet_cell
from tracecrf.evaluation.formats import csv_text
from tracecrf.evaluation.metrics import Predictions
from tracecrf.evaluation.results import (
    DETECTOR_FILE,
    METRICS_FILE,
    PREDICTIONS_FILE,
    RECORD_FILE,
    Run,
    checksum,
    to_json,
)
from tracecrf.traces import Traces


def predictions_csv(
    traces: Traces, held_out: NDArray[np.int64], folds: NDArray[np.int64], predictions: Predictions
) -> str:
    names = traces.names
    columns = (folds, predictions.labels, predictions.scores, predictions.verdicts.astype(np.int8))
    rows = zip(
        (spreadsheet_cell(names[trace]) for trace in held_out.tolist()),
        *(column.tolist() for column in columns),
        strict=True,
    )
    return csv_text(("trace", "fold", "label", "score", "verdict"), rows)


def save_outputs(folder: Path, run: Run, detector: Detector, predictions: str) -> Run:
    """An earlier result in `folder` stays until all of this one is on disk, and `metrics.json` comes last."""
    staging = folder / ".partial"
    staging.mkdir(exist_ok=True)
    try:
        detector.save(staging / DETECTOR_FILE)
        write_atomically(staging / PREDICTIONS_FILE, predictions)
        write_atomically(staging / METRICS_FILE, to_json(run.metrics))
        files = (DETECTOR_FILE, PREDICTIONS_FILE, METRICS_FILE)
        run = replace(run, checksums={name: checksum(staging / name) for name in files})
        write_atomically(staging / RECORD_FILE, run.to_json())
        (folder / METRICS_FILE).unlink(missing_ok=True)
        for name in (RECORD_FILE, *files):
            (staging / name).replace(folder / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return run
