"""Writes a run's files, so that they appear together."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tracecrf.atomic import replacing, write_through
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
    with ExitStack() as pending:  # Puts them in place in the reverse order.
        names = (METRICS_FILE, PREDICTIONS_FILE, DETECTOR_FILE, RECORD_FILE)
        partial = {name: pending.enter_context(replacing(folder / name)) for name in names}
        detector.save(partial[DETECTOR_FILE])
        write_through(partial[PREDICTIONS_FILE], predictions)
        write_through(partial[METRICS_FILE], to_json(run.metrics))
        run = replace(run, checksums={name: checksum(partial[name]) for name in names if name != RECORD_FILE})
        write_through(partial[RECORD_FILE], run.to_json())
        (folder / METRICS_FILE).resolve().unlink(missing_ok=True)
    return run
