"""`tracecrf report`: a sweep's tables and plots."""

from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2

from tracecrf.atomic import require_ours, write_atomically
from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable
from tracecrf.evaluation.comparisons import paired_tests
from tracecrf.evaluation.formats import (
    Table,
    Terminal,
    latex_table,
    markdown_table,
    markdown_text,
    show,
    show_table,
)
from tracecrf.evaluation.plots import Plot, plots_of
from tracecrf.evaluation.results import REPORT_SIGNATURES, Sweep
from tracecrf.evaluation.sections import Section, sections_of
from tracecrf.evaluation.spreadsheets import csv_means, csv_report
from tracecrf.evaluation.tables import LEGEND, MISSING, tables_of

_FIGURE_SIGNATURES = {"pdf": rb"%PDF-1\.4\n%\xac\xdc \xab\xba\n", "svg": rb"<\?xml .*<dc:title>Matplotlib "}
_Parts = Sequence[tuple[Section, dict[str, Plot], list[Table]]]


def report(sweep_dir: Path) -> None:
    """Prints the tables, and writes them into `sweep_dir` as Markdown, CSV, LaTeX and HTML, with figures."""
    folder = Path(sweep_dir).expanduser()
    if not folder.is_dir():
        raise TracecrfError(f"{folder} is not a folder")
    sweep = Sweep.load(folder)
    if not sweep.finished and not sweep.missing:
        raise TracecrfError(f"there are no finished runs in {folder}")
    write_report(sweep, folder)


def write_report(sweep: Sweep, folder: Path) -> list[Section]:
    for name, signature in REPORT_SIGNATURES.items():
        require_ours(folder / name, signature)
    sections = sections_of(sweep)
    parts = [
        (each, plots_of(each), [*tables_of(each), *paired_tests(each, sweep.held_out)]) for each in sections
    ]
    for section, plots, tables in parts:
        show(section.title)
        show()
        for table in tables:
            show_table(table.narrowed_to(Terminal().width))
            show()
        for title, plot in plots.items():
            (folder / "figures").mkdir(exist_ok=True)
            for suffix, signature in _FIGURE_SIGNATURES.items():
                require_ours(path := folder / _figure_file(section, title, suffix), signature)
                write_atomically(path, getattr(plot, suffix))
    show(LEGEND)
    for name, reason in sweep.reasons.items():
        show(f"Missing: {name}: {reason}")
    write_atomically(folder / "report.md", _markdown(parts, sweep.reasons))
    write_atomically(folder / "report.csv", csv_report(sections))
    write_atomically(folder / "report-means.csv", csv_means(sections))
    write_atomically(folder / "report.tex", _latex(parts))
    write_atomically(folder / "report.html", _html(parts, sweep.reasons))
    show(f"Report: {folder / 'report.html'} (also .md, .csv, .tex, and figures/)")
    for trials in filter(None, (section.trials for section in sections)):
        best, equals = trials[0].finished[0], sum(row.score() == trials[0].score() for row in trials)
        tie = f", one of {equals} that tie" * (equals > 1)
        show(f"Best on validation: {sweep.folders[best.name, best.data_hash]}{tie}")
    return sections


def _figure_file(section: Section, title: str, suffix: str) -> str:
    return f"figures/{section.name}_{title.lower().replace(' ', '_')}.{suffix}"


def _markdown(parts: _Parts, reasons: dict[str, str]) -> str:
    blocks = ["# tracecrf report\n", f"{LEGEND}\n"]
    if reasons:
        items = "".join(f"- {markdown_text(f'{name}: {reason}')}\n" for name, reason in reasons.items())
        blocks += ["## Missing runs\n", items]
    for section, plots, tables in parts:
        blocks.append(f"## {markdown_text(section.title)}\n")
        blocks += [f"![{title}]({_figure_file(section, title, 'svg')})\n" for title in plots]
        blocks += [f"### {markdown_text(table.title)}\n\n{markdown_table(table)}" for table in tables]
    return "\n".join(blocks)


def _latex(parts: _Parts) -> str:
    blocks = [
        latex_table(table, f"{table.title}: {section.title}.")
        for section, _, tables in parts
        for table in tables
    ]
    return "\n".join([f"% Needs \\usepackage{{booktabs,graphicx}}.\n% {LEGEND}\n", *blocks])


def _html(parts: _Parts, reasons: dict[str, str]) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, finalize=lambda value: printable(str(value))
    )
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    template = environment.from_string(files("tracecrf.evaluation").joinpath("report.html.jinja").read_text())
    return template.render(parts=parts, reasons=reasons, legend=LEGEND, missing=MISSING)
