"""The commands that train and measure detectors."""

from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from tracecrf.cli.options import Architecture, Columns, DetectorPath, Format, Json, share_the_cores
from tracecrf.terminal import write_lines


def train(arguments: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Train, test and save a detector, or sweep several."""
    share_the_cores()
    from tracecrf.runs.main import main

    main(arguments or [])


def evaluate(
    detector: DetectorPath,
    normal: Annotated[list[str] | None, typer.Option(metavar="PATH", help="Normal traces.")] = None,
    intrusion: Annotated[list[str] | None, typer.Option(metavar="PATH", help="Intrusions.")] = None,
    labelled: Annotated[list[str] | None, typer.Option(metavar="PATH", help="A table with labels.")] = None,
    architecture: Architecture = None,
    format: Format = None,
    columns: Columns = None,
    json: Json = False,
) -> None:
    """Measure a saved detector on labelled data. Each option that takes a PATH may be repeated."""
    share_the_cores()
    from tracecrf.detection.detector import Detector
    from tracecrf.evaluation.measuring import load_labelled, measure_detector
    from tracecrf.runs import display

    loaded, paths = Detector.load(detector), {"normal": normal, "intrusion": intrusion, "labelled": labelled}
    reading = {"architecture": architecture, "format": format, "columns": columns}
    data = load_labelled(paths | reading, loaded.arguments)
    display.introduce(data, in_sweep=False)
    metrics = measure_detector(loaded, data, "files")
    if json:
        write_lines([dumps(metrics)])
    else:
        display.show_metrics(metrics, "{model}, n={ngram}".format(**metrics))


def report(folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="It holds the runs.")]) -> None:
    """Print a sweep's table, and write it as Markdown, CSV, LaTeX and HTML, with PDF figures."""
    from tracecrf.evaluation.report import report

    report(folder)
