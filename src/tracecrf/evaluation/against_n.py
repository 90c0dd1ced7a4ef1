"""A sweep's metrics against n, as one TensorBoard curve per model."""

import re
from collections import defaultdict
from pathlib import Path

from tensorboard.summary import Writer

from tracecrf.evaluation.results import BOARD_METRICS
from tracecrf.evaluation.sections import Section
from tracecrf.hashing import hash_values

_LONGEST_NAME = 120


def write_curves(sections: list[Section], folder: Path) -> None:
    """TensorBoard draws a curve per folder, so each model that has several n gets one. Seeds are averaged."""
    for section in sections:
        curves = defaultdict(list)
        for row in () if section.trials else section.finished:
            if row.finished[0].config["logger"].get("tensorboard"):
                curves[row.series].append(row)
        for series, rows in curves.items():
            if len(rows) < 2:
                continue
            name = re.sub(r"[^\w=+.-]+", "_", series if len(sections) == 1 else f"{series} {section.name}")
            name = name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}_{hash_values(name)[:8]}"
            place = folder / "against_n" / name
            for earlier in place.glob("events.out.tfevents.*"):
                earlier.unlink()
            writer = Writer(str(place))
            for row in rows:
                for metric in BOARD_METRICS:
                    if (mean := row.mean(metric)) is not None:
                        writer.add_scalar(f"against_n/{metric}", mean, row.ngram)
            writer.close()
