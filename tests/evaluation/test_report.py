import base64
import csv
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown import markdown

from tracecrf.errors import TracecrfError
from tracecrf.evaluation import results
from tracecrf.evaluation.formats import Table
from tracecrf.evaluation.metrics import Predictions
from tracecrf.evaluation.report import report


@pytest.fixture
def add_run(tmp_path):
    """Saves a run with 2 false alarms and 1 miss."""

    def add(
        model="crf", ngram=6, data="lab", split="cv", seed=0, data_hash="a" * 64, sizes=(100, 10), **options
    ):
        labels = np.repeat(np.int8([0, 1]), sizes)
        predictions = Predictions(labels, np.r_[1, 2, 2.0 * labels[2:-1] - 1, -2])
        ranking, curve = predictions.ranking()
        metrics = {"model": model, "ngram": ngram, "data": data, "split": split, "seed": seed}
        metrics |= (
            predictions.rates()
            | ranking
            | {"per_distinct_sequence": predictions.metrics(), "per_capture": None}
        )
        config = {"model": {"name": model, **options}, "data": {"name": data}, "ngram": ngram, "seed": seed}
        config["split"] = {"name": split, "folds": 10}
        folder = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        files = (results.METRICS_FILE, results.PREDICTIONS_FILE, results.DETECTOR_FILE)
        for name in files:
            (folder / name).write_text(results.to_json(metrics))
        checksums = {name: results.checksum(folder / name) for name in files}
        run = results.Run(
            folder.name, config, [], data_hash=data_hash, metrics=metrics, curve=curve, checksums=checksums
        )
        (folder / results.RECORD_FILE).write_text(results.to_json(vars(run)))
        return folder

    return add


@pytest.fixture
def written(tmp_path, capsys):
    def write():
        report(tmp_path)
        texts = {path.suffix[1:]: path.read_text() for path in tmp_path.glob("report.*")}
        texts["means"] = (tmp_path / "report-means.csv").read_text()
        return texts | {"terminal": capsys.readouterr().out}

    return write


def test_every_format_has_the_rates_intervals_and_baseline(add_run, written):
    add_run()
    texts = written()
    for name in ("terminal", "md", "tex", "html"):
        assert all(
            text in texts[name]
            for text in ("97.27", "55.50, 99.75", "2/100", "everything is normal", "90.91")
        )
        assert "paper" not in texts[name].split("base64")[0]
    run, baseline = csv.DictReader(texts["csv"].splitlines())
    assert (float(run["detection_rate"]), float(baseline["accuracy"])) == (0.9, 100 / 110)


def test_a_narrow_terminal_loses_only_the_intervals():
    table = Table("", ["model", "rate"], [["a [b]", "97.27 [92.24, 99.43]"]])
    assert table.narrowed_to(80) == table
    assert table.narrowed_to(20).rows == [["a [b]", "97.27"]]


def test_the_page_holds_two_plots_before_its_tables_and_they_are_also_pdf_files(add_run, written, tmp_path):
    for ngram in (1, 2):
        add_run(ngram=ngram)
    page = written()["html"]
    assert page.rindex("<img") < page.index("<table")
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    pictures = [base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")) for source in sources]
    assert [ElementTree.fromstring(picture).tag[-3:] for picture in pictures] == ["svg"] * 2
    assert [path.read_bytes()[:4] for path in tmp_path.glob("figures/lab_cv_*.pdf")] == [b"%PDF"] * 2


def test_other_data_or_splits_are_never_pooled(add_run, written):
    for options in ({}, {"split": "paper"}, {"data_hash": "b" * 64}):
        add_run(**options)
    assert written()["md"].count("\n## lab, ") == 3


def test_options_are_told_apart_and_nothing_is_repeated(add_run, written):
    add_run(labels="hidden", steps=5)
    add_run(labels="copied", steps=5)
    add_run(model="nb", ngram=2, seed=1)
    add_run(model="nb", ngram=6, seed=1)
    table = written()["md"]
    assert "| crf labels=copied |  | 2 + 1 |" in table
    assert "| crf labels=hidden |  | 2 + 1 |" in table
    assert "| nb | 2 + 1 | 2 + 1 |" in table
    assert table.count("97.27 ") == 4  # Once a row, since no trace has a copy.


def test_seeds_are_one_row_with_their_mean_and_deviation(add_run, written):
    for seed, intrusions in enumerate([2, 4, 10]):
        add_run(seed=seed, sizes=(100, intrusions))
    texts, f1 = written(), [2 / 5, 6 / 9, 18 / 21]
    cell = f"{np.mean(f1):.4f} ± {np.std(f1, ddof=1):.4f}"
    assert f"| crf | 6 | 3 | {cell} |" in texts["md"]
    assert cell.replace("±", r"$\pm$") in texts["tex"]
    [means] = csv.DictReader(texts["means"].splitlines())
    assert (float(means["f1"]), float(means["f1_sd"])) == pytest.approx((np.mean(f1), np.std(f1, ddof=1)))


@pytest.mark.parametrize(("split", "shown"), [("paper", True), ("cv", False)])
def test_the_papers_figures_go_with_its_data_and_protocol(add_run, written, split, shown):
    add_run(model="nb", ngram=1, data="unm_stide", split=split, sizes=(13_726, 105))
    assert ("| 98.69 | 0.92 |" in written()["md"]) == shown


def test_names_stay_text(add_run, written):
    name = "=<b>$\\input{x}$ | *a* [l](u) [red]\x1b"
    add_run(model=name, data=name)
    texts = written()
    assert not any("\x1b" in text for text in texts.values())
    assert "[red]\\x1b" in texts["terminal"]
    assert "<b>" not in texts["html"]
    assert "\\input" not in texts["tex"]
    assert not re.search("<(b|em|a)[ >]", markdown(texts["md"], extensions=["tables"]))
    assert next(csv.DictReader(texts["csv"].splitlines()))["model"].startswith("'=")


@pytest.mark.parametrize("file", ["run.json", "metrics.json", "predictions.csv", "detector.safetensors"])
def test_a_damaged_run_does_not_count(add_run, written, file):
    path = add_run() / file
    path.write_text(path.read_text().replace('"false_positives": 2', '"false_positives": 0'))
    with pytest.raises(TracecrfError, match="no finished runs"):
        written()


def test_a_report_needs_neither_torch_nor_training(add_run, tmp_path):
    add_run()
    code = (
        "import sys; sys.modules['torch'] = sys.modules['tracecrf.training'] = None\n"
        "from tracecrf.evaluation.report import report; report(sys.argv[1])"
    )
    assert (
        "2/100"
        in subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True).stdout
    )
