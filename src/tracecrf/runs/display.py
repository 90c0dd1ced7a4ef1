"""What a run prints."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.evaluation.formats import Terminal, show, show_table
from tracecrf.evaluation.results import DETECTOR_FILE, METRICS_FILE, PREDICTIONS_FILE, Run
from tracecrf.evaluation.sections import describe_split
from tracecrf.evaluation.tables import summaries
from tracecrf.readers.summary import describe_skipped
from tracecrf.runs.job import Job
from tracecrf.terminal import tell

told_in_sweep: set[str] = set()


def tell_once(message: str) -> None:
    """The jobs of a sweep mostly have the same things to say."""
    if message not in told_in_sweep:
        tell(message)
    told_in_sweep.add(message)


def introduce(data: LabelledTraces, in_sweep: bool) -> None:
    intrusions, traces = int(data.labels.sum()), data.traces
    classes = f"{len(traces) - intrusions:,} normal and {intrusions:,} intrusive traces"
    for message in (f"Data: {classes}, {len(traces.calls):,} calls", *describe_skipped(traces.skipped)):
        (tell_once if in_sweep else tell)(message)


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int, str], bool]]:
    """Yields a function of the steps done and a detail, which says whether there is a terminal to draw on."""
    terminal = Terminal(stderr=True)
    if not terminal.is_terminal:
        yield lambda done, detail: False
        return
    name, detail = (TextColumn(f"{{task.fields[{field}]}}", markup=False) for field in ("label", "detail"))
    with Progress(name, BarColumn(20), TimeElapsedColumn(), detail, console=terminal, transient=True) as bar:
        task = bar.add_task("", total=total if total > 1 else None, label=label, detail="")

        def draw(done: int, detail: str) -> bool:
            bar.update(task, completed=done, detail=detail)
            return True

        yield draw


@contextmanager
def progress(job: Job, fits: int) -> Iterator[Callable[[int, str, str], None]]:
    """Yields a function of the number of fits done, the current fit's name and how that one is doing."""
    if job.quiet:
        yield lambda done, fit, state: None
        return
    introduce(job.data, job.in_sweep)
    with progress_bar(f"{job.run.model} n={job.run.config['ngram']}", fits) as draw:

        def update(done: int, fit: str, state: str) -> None:
            if not (draw(done, f"{fit} {state}") or state or job.in_sweep):
                tell(f"Fitting {fit} ({done + 1} of {fits})")

        yield update


def show_job(run: Run, reused: bool) -> None:
    """A search shows no held-out results, so that nobody picks by them."""
    for note in run.notes:
        tell_once(f"Note: {note}")
    took = "finished earlier" if reused else f"{run.seconds:.1f} s"
    tell(f"{run.name}: {_objective(run) or run.errors} ({took})")


def _objective(run: Run) -> str:
    return "" if run.objective is None else f"validation {run.config['objective']} {run.objective:.4f}"


def show_metrics(metrics: Mapping[str, Any], title: str) -> None:
    for table in summaries(metrics, title):
        show()
        show_table(table)


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        parts = ((key.replace("_", " "), each) for key, each in value.items() if each not in ([], {}, None))
        return ", ".join(
            f"{key} {_in_words(each)}" if np.isscalar(each) else f"{key} ({_in_words(each)})"
            for key, each in parts
        )
    if isinstance(value, list):
        return ", ".join(map(_in_words, value))
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def show_results(run: Run, folder: Path) -> None:
    for note in run.notes:
        tell(f"Note: {note}")
    title = "{model}, n={ngram}, on held-out traces of {data}, ".format(**run.metrics)
    show_metrics(run.metrics, title + describe_split(run.config["split"]))
    show()
    if run.fitted:
        show(f"Model: {_in_words(run.fitted)}")
    if (budget := run.metrics["alarm_budget"]) is not None:
        reached = run.metrics["false_positive_rate"]
        outcome = "no normal traces were held out" if reached is None else f"{reached:.2%} on held-out traces"
        show(f"False alarms: a budget of {100 * budget:g}%, and {outcome}")
    if objective := _objective(run):
        show(f"Objective: {objective}")
    where = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    events = ", TensorBoard events" * bool(run.config["logger"].get("tensorboard"))
    show(f"Results:  {where} ({METRICS_FILE}, {PREDICTIONS_FILE}{events})")
    if DETECTOR_FILE in run.checksums:
        show(f"Detector: {where / DETECTOR_FILE}")
