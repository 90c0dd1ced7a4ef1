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
    csv_means,
    csv_report,
    for_terminal,
    latex_table,
    markdown_table,
    markdown_text,
)
from tracecrf.evaluation.plots import Plot, plots_of
from tracecrf.evaluation.results import REPORT_SIGNATURES, Sweep
from tracecrf.evaluation.sections import Section, sections_of
from tracecrf.evaluation.tables import LEGEND, MISSING, Table, tables_of
from tracecrf.evaluation.terminal import Terminal, show

_PDF_OF_MATPLOTLIB = rb"%PDF-1\.4\n%\xac\xdc \xab\xba\n"
_Parts = Sequence[tuple[Section, list[Table]]]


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
    parts = [(section, [*tables_of(section), *paired_tests(section, sweep.held_out)]) for section in sections]
    for section, tables in parts:
        show(section.title)
        show()
        for table in tables:
            show(for_terminal(table.narrowed_to(Terminal().width)))
            show()
    show(LEGEND)
    for name, reason in sweep.reasons.items():
        show(f"Missing: {name}: {reason}")
    write_atomically(folder / "report.md", _markdown(parts, sweep.reasons))
    write_atomically(folder / "report.csv", csv_report(sections))
    write_atomically(folder / "report-means.csv", csv_means(sections))
    write_atomically(folder / "report.tex", _latex(parts))
    plots = [plots_of(section) for section in sections]
    write_atomically(folder / "report.html", _html(parts, plots, sweep.reasons))
    for section, own in zip(sections, plots, strict=True):
        for title, plot in own.items():
            path = folder / "figures" / f"{section.name}_{title.lower().replace(' ', '_')}.pdf"
            path.parent.mkdir(exist_ok=True)
            require_ours(path, _PDF_OF_MATPLOTLIB)
            write_atomically(path, plot.pdf)
    show(f"Report: {folder / 'report.html'} (also .md, .csv, .tex, and PDF in figures/)")
    return sections


def _markdown(parts: _Parts, reasons: dict[str, str]) -> str:
    blocks = ["# tracecrf report\n", f"{LEGEND}\n"]
    if reasons:
        items = "".join(f"- {markdown_text(f'{name}: {reason}')}\n" for name, reason in reasons.items())
        blocks += ["## Missing runs\n", items]
    for section, tables in parts:
        blocks.append(f"## {markdown_text(section.title)}\n")
        blocks += [f"### {table.title}\n\n{markdown_table(table)}" for table in tables]
    return "\n".join(blocks)


def _latex(parts: _Parts) -> str:
    blocks = [
        latex_table(table, f"{table.title}: {section.title}.")
        for section, tables in parts
        for table in tables
    ]
    return "\n".join([f"% Needs \\usepackage{{booktabs,graphicx}}.\n% {LEGEND}\n", *blocks])


def _html(parts: _Parts, plots: Sequence[dict[str, Plot]], reasons: dict[str, str]) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, finalize=lambda value: printable(str(value))
    )
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    template = environment.from_string(files("tracecrf.evaluation").joinpath("report.html.jinja").read_text())
    return template.render(
        parts=[(*part, own) for part, own in zip(parts, plots, strict=True)],
        reasons=reasons,
        legend=LEGEND,
        missing=MISSING,
    )
