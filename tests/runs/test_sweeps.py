import csv
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

from tracecrf.evaluation.report import report
from tracecrf.evaluation.results import Sweep
from tracecrf.runs import experiment


@pytest.fixture
def sweep(small):
    return ["-m", *(option for option in small if not option.startswith("ngram")), "hydra.sweep.dir=sweep"]


def statuses():
    rows = csv.DictReader(Path("sweep/report.csv").read_text().splitlines())
    return {f"{row['model']} {row['ngram']}": row["status"] for row in rows if row["status"] != "baseline"}


def test_every_model_config_sweeps(train, sweep):
    models = sorted(path.stem for path in (Path(__file__).parents[2] / "conf/model").glob("*.yaml"))
    result = train(*sweep[:1], *sweep[2:], f"model={','.join(models)}", "ngram=2")
    assert result.code == 0
    assert statuses() == {f"{model} 2": "finished" for model in models}
    assert {path.suffix for path in Path("sweep").glob("report.*")} == {".md", ".csv", ".tex", ".html"}


def test_a_failed_job_is_named_and_costs_the_others_nothing(train, sweep):
    result = train(*sweep, "ngram=1,0,2")
    assert result.code != 0
    assert "did not finish: nb_n0_files" in result.err.splitlines()[-1]
    assert statuses() == {"nb 0": "missing", "nb 1": "finished", "nb 2": "finished"}
    assert "ngram must be" in Path("sweep/report.html").read_text()
    assert train(*sweep, "ngram=1,2").code == 0


def test_a_crash_keeps_its_traceback_and_is_redone_on_resuming(train, sweep, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(experiment, "predictions_csv", lambda *_: 1 / 0)
        assert "ZeroDivisionError" in train(*sweep, "ngram=1").err
    assert "Traceback" in next(Path("sweep").glob("*/traceback.txt")).read_text()
    assert train(*sweep, "ngram=1").code == 0
    assert not list(Path("sweep").glob("*/failure.json"))


def test_a_bad_choice_stops_a_sweep_before_it_starts(train, sweep):
    result = train(*sweep, "split=cv,nonsense")
    [line] = result.err.splitlines()
    assert result.code != 0
    assert "nonsense" in line


def test_results_are_reused_only_if_whole_and_of_the_same_config_and_data(train, sweep, write_unm):
    def reused(*options):
        result = train(*sweep, "ngram=1,2", *options)
        assert result.code == 0
        return result.err.count("finished earlier")

    assert [reused(), reused(), reused("seed=0,1")] == [0, 2, 2]
    next(Path("sweep").glob("*n1*seed0*/detector.safetensors")).write_bytes(b"")
    assert reused() == 1
    write_unm("normal.int", 30, seed=1)
    assert reused() == 0
    assert Path("sweep/report.md").read_text().count("## files, split=holdout") == 2


def test_a_killed_sweep_shows_what_is_missing_and_resumes(train, sweep, start_training, capsys):
    process = start_training(*sweep, "ngram=range(1,9)")
    assert any("Sweep of 8" in line for line in process.stderr)
    last = Path("sweep", Sweep.load(Path("sweep")).missing[-1].name)
    with FileLock(last / ".lock"):  # So that the sweep cannot end before the kill.
        assert any("nb_n1_" in line for line in process.stderr)
        process.kill()
        assert process.wait() != 0
    report(Path("sweep"))
    finished = list(statuses().values()).count("finished")
    assert (statuses()["nb 1"], statuses()["nb 8"]) == ("finished", "missing")
    assert train(*sweep, "ngram=range(1,9)").err.count("finished earlier") == finished
    assert set(statuses().values()) == {"finished"}


@pytest.mark.parametrize("launcher", [["joblib", "hydra.launcher.n_jobs=2"], ["submitit_local"]])
def test_parallel_launchers_agree_with_the_basic_one(train, sweep, start_training, launcher):
    process = start_training(*sweep, "ngram=1,0,2", f"hydra/launcher={launcher[0]}", *launcher[1:])
    errors = process.communicate()[1]
    assert process.returncode != 0
    assert "did not finish: nb_n0_files" in errors.splitlines()[-1]
    parallel = Sweep.load(Path("sweep")).finished
    shutil.rmtree("sweep")
    train(*sweep, "ngram=1,2")
    assert (
        [run.metrics for run in parallel] == [run.metrics for run in Sweep.load(Path("sweep")).finished] != []
    )


def test_the_slurm_config_composes(train):
    result = train("hydra/launcher=slurm", "--cfg", "hydra", "-p", "hydra.launcher")
    assert "SlurmLauncher" in result.out
    assert "mem_gb: 8" in result.out
