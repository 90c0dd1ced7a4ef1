"""A run's results, and their files, which appear together."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from tracecrf.atomic import replacing, write_through
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.detection.detector import Detector
from tracecrf.evaluation import results
from tracecrf.evaluation.measuring import Outcomes
from tracecrf.evaluation.results import DETECTOR_FILE, METRICS_FILE, Run, checksum, to_json
from tracecrf.evaluation.spreadsheets import csv_text

_CSV_COLUMNS = ("trace", "fold", "label", "score", "verdict")
_ARRAYS = ("index", "fold", "group", "sequence", "label", "score")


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
        return f"<Result of {self.run.name}: {self.run.errors} in {self.metrics['traces']} traces>"


def prediction_table(data: LabelledTraces, pooled: Outcomes) -> np.recarray:
    held_out, scores = pooled["index"], pooled["score"]
    columns = {
        "trace": np.array(data.traces.names, object)[held_out],
        "fold": pooled["fold"],
        "label": data.labels[held_out],
        "score": scores,
        "verdict": (scores > 0).astype(np.int8),
        "index": held_out,
        "group": data.groups[held_out],
        "kind": data.kinds[held_out],
        "sequence": data.sequence_ids[held_out],
    }
    return np.rec.fromarrays(list(columns.values()), [(name, each.dtype) for name, each in columns.items()])


def save_outputs(result: Result) -> Result:
    """An earlier result in the folder stays until all of this one is on disk. `metrics.json` comes last."""
    folder, run, table = result.folder, result.run, result.predictions
    assert folder
    rows = zip(*(table[column].tolist() for column in _CSV_COLUMNS), strict=True)
    arrays = {name: np.ascontiguousarray(table[name]) for name in _ARRAYS}
    contents: dict[str, str | bytes] = {
        METRICS_FILE: to_json(run.metrics),
        results.PREDICTIONS_FILE: csv_text(_CSV_COLUMNS, rows),
        results.HELD_OUT_FILE: safetensors.numpy.save(arrays, {"tracecrf": "held_out"}),
    }
    with ExitStack() as pending:  # Puts them in place in the reverse order.
        partial = {name: pending.enter_context(replacing(folder / name)) for name in contents}
        for name, content in contents.items():
            write_through(partial[name], content)
        if result.detector:
            partial[DETECTOR_FILE] = pending.enter_context(replacing(folder / DETECTOR_FILE))
            result.detector.save(partial[DETECTOR_FILE])
        run = replace(run, checksums={name: checksum(path) for name, path in partial.items()})
        write_through(pending.enter_context(replacing(folder / results.RECORD_FILE)), to_json(vars(run)))
        (folder / METRICS_FILE).resolve().unlink(missing_ok=True)
        if not result.detector:  # An earlier run's would pass for this one's.
            (folder / DETECTOR_FILE).unlink(missing_ok=True)
    return replace(result, run=run)
