"""`tracecrf evaluate`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tracecrf.detection.detector import Detector
from tracecrf.evaluation.measuring import load_labelled, measure_detector
from tracecrf.runs import display
from tracecrf.terminal import write_lines


def evaluate(path: Path, options: Mapping[str, Any], as_json: bool) -> None:
    detector = Detector.load(path)
    data = load_labelled(options, detector.arguments)
    display.introduce(data, in_sweep=False)
    metrics = measure_detector(detector, data, "files")
    if as_json:
        write_lines([json.dumps(metrics)])
    else:
        display.show_metrics(metrics, "{model}, n={ngram}".format(**metrics))
