"""What a run prints."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.evaluation.results import DETECTOR_FILE, METRICS_FILE, PREDICTIONS_FILE, Run
from tracecrf.evaluation.terminal import Terminal, show
from tracecrf.readers.summary import describe_skipped
from tracecrf.terminal import tell

_told_in_sweep: set[str] = set()


def _tell(message: str, in_sweep: bool) -> None:
    """The jobs of a sweep mostly have the same things to say, and say them once."""
    if not in_sweep or message not in _told_in_sweep:
        tell(message)
    if in_sweep:
        _told_in_sweep.add(message)


def introduce(data: LabelledTraces, in_sweep: bool) -> None:
    intrusions, traces = int(data.labels.sum()), data.traces
    classes = f"{len(traces) - intrusions:,} normal and {intrusions:,} intrusive traces"
    for message in (f"Data: {classes}, {len(traces.calls):,} calls", *describe_skipped(traces.skipped)):
        _tell(message, in_sweep)


@contextmanager
def progress(
    run: Run, fits: int, single: bool, owns_terminal: bool
) -> Iterator[Callable[[int, str, str], None]]:
    """Yields a function of the number of fits done, the current fit's name and how that one is doing."""
    terminal = Terminal(stderr=True)
    if not (owns_terminal and terminal.is_terminal):

        def log(done: int, fit: str, state: str) -> None:
            if single and not state:
                tell(f"Fitting {fit} ({done + 1} of {fits})")

        yield log
        return
    label, detail = (TextColumn(f"{{task.fields[{field}]}}", markup=False) for field in ("label", "detail"))
    with Progress(label, BarColumn(20), TimeElapsedColumn(), detail, console=terminal, transient=True) as bar:
        total = fits if fits > 1 else None
        task = bar.add_task("", total=total, label=f"{run.model} n={run.config['ngram']}", detail="")
        yield lambda done, fit, state: bar.update(task, completed=done, detail=f"{fit} {state}")


def show_job(run: Run, reused: bool) -> None:
    for note in run.notes:
        _tell(f"Note: {note}", in_sweep=True)
    errors = "{false_positives} false alarms, {false_negatives} misses".format(**run.metrics)
    tell(f"{run.name}: {errors} ({'finished earlier' if reused else f'{run.seconds:.1f} s'})")


def show_results(run: Run, folder: Path) -> None:
    from tracecrf.evaluation.formats import for_terminal
    from tracecrf.evaluation.tables import summary

    for note in run.notes:
        tell(f"Note: {note}")
    show()
    show(for_terminal(summary(run)))
    show()
    if (budget := run.metrics["alarm_budget"]) is not None:
        reached = run.metrics["false_positive_rate"]
        outcome = "no normal traces were held out" if reached is None else f"{reached:.2%} on held-out traces"
        show(f"False alarms: a budget of {100 * budget:g}%, and {outcome}")
    where = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    show(f"Results:  {where} ({METRICS_FILE}, {PREDICTIONS_FILE}, TensorBoard events)")
    show(f"Detector: {where / DETECTOR_FILE}")
