import csv
import os
import shutil
import signal
from pathlib import Path

import pytest
from filelock import FileLock
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

from tracecrf.evaluation.report import report
from tracecrf.evaluation.results import Sweep
from tracecrf.runs.pool import most_workers
from tracecrf.training.devices import threads

QUICK = [
    "trainer.max_epochs=2",
    "model.min_batches=2",
    "model.validation.most_fits=1",
    "model.validation.refit=false",
]


@pytest.fixture
def sweep(small):
    return [
        "-m",
        *(option for option in small if not option.startswith("ngram")),
        "hydra.sweep.dir=sweep",
        "hydra/launcher=basic",
    ]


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


FRAGILE = """
import numpy, pathlib

def scores(data, train, test, seed):
    return numpy.full(len(test), 1 / int(pathlib.Path("divisor").read_text()))
"""


def test_a_crash_keeps_its_traceback_and_is_redone_on_resuming(train, sweep, monkeypatch):
    Path("fragile.py").write_text(FRAGILE)
    Path("divisor").write_text("0")
    monkeypatch.syspath_prepend(Path.cwd())
    sweep += ["model=peer/neighbours", "model.peer._target_=fragile.scores"]
    assert "ZeroDivisionError" in train(*sweep, "ngram=1").err
    Path("divisor").write_text("1")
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
    process = start_training(*sweep, "ngram=range(1,4)")
    assert any("Sweep of 3" in line for line in process.stderr)
    last = Path("sweep", Sweep.load(Path("sweep")).missing[-1].name)
    with FileLock(last / ".lock"):  # So that the sweep cannot end before the kill.
        assert any("nb_n1_" in line for line in process.stderr)
        process.kill()
        assert process.wait() != 0
    report(Path("sweep"))
    finished = list(statuses().values()).count("finished")
    assert (statuses()["nb 1"], statuses()["nb 3"]) == ("finished", "missing")
    assert train(*sweep, "ngram=range(1,4)").err.count("finished earlier") == finished
    assert set(statuses().values()) == {"finished"}


@pytest.mark.parametrize("launcher", [["joblib", "hydra.launcher.n_jobs=2"], ["submitit_local"]])
def test_parallel_launchers_agree_with_the_basic_one(train, sweep, launcher):
    result = train(*sweep[:-1], "ngram=0,2", "logger=none", f"hydra/launcher={launcher[0]}", *launcher[1:])
    assert result.code == 2
    assert "did not finish: nb_n0_files" in result.err.splitlines()[-1]
    assert "ngram must be" in result.err.splitlines()[-1]
    parallel = Sweep.load(Path("sweep")).finished
    shutil.rmtree("sweep")
    train(*sweep, "ngram=2")
    assert (
        [run.metrics for run in parallel] == [run.metrics for run in Sweep.load(Path("sweep")).finished] != []
    )


KILLER = """
import os, pathlib, signal
from pytorch_lightning import Callback

class Kill(Callback):
    def on_train_epoch_start(self, trainer, module):
        place = pathlib.Path(trainer.default_root_dir)
        with open("epochs", "a") as log:
            print(place.parent.name[:6], place.name, trainer.current_epoch, file=log)
        if "_n1_" in str(place) and (place.name, trainer.current_epoch) == ("fold_1", 1):
            if not pathlib.Path("killed").exists():
                pathlib.Path("killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_job_goes_on_from_its_checkpoint_and_stops_no_other(train, small, monkeypatch):
    Path("killer.py").write_text(KILLER)
    monkeypatch.syspath_prepend(Path.cwd())
    options = ["-m", *small[2:], "split=cv", "split.folds=2", *QUICK]
    killing = ["callbacks.kill._target_=killer.Kill", "hydra.launcher.n_jobs=1"]
    result = train(*options, "ngram=1,2", *killing, "hydra.sweep.dir=sweep")
    assert (result.code, statuses()) == (0, {"crf 1": "finished", "crf 2": "finished"}), result.err
    epochs = Path("epochs").read_text().splitlines()
    assert [line for line in set(epochs) if epochs.count(line) > 1] == ["crf_n1 fold_1 1"]
    assert train(*options, "ngram=1", "hydra/launcher=basic", "hydra.sweep.dir=unbroken").code == 0
    resumed, unbroken = (
        next(Path().glob(f"{name}/*_n1_*/predictions.csv")) for name in ("sweep", "unbroken")
    )
    assert resumed.read_text() == unbroken.read_text()
    assert not list(Path().rglob(".unfinished*"))


def test_workers_end_with_their_sweep(sweep, start_training):
    os.mkfifo("pipe")
    process = start_training(*sweep[:-1], "data.normal=pipe")
    with Path("pipe").open("w"):  # Opens once the worker reads it.
        process.send_signal(signal.SIGKILL)
        process.communicate(timeout=60)  # Ends once no process holds the sweep's output.
    assert process.returncode == -signal.SIGKILL


@pytest.mark.parametrize("visible", [None, "2,3"])
def test_submitit_local_shows_its_jobs_the_sweeps_gpus(train, sweep, monkeypatch, visible):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    options = [
        "hydra/launcher=submitit_local",
        "hydra.sweep.subdir=job",
        "split.name=${oc.env:CUDA_VISIBLE_DEVICES,all}",
    ]
    train(*sweep[:-1], *options)
    assert f"not '{visible or 'all'}'" in Path("sweep/job/failure.json").read_text()


def test_tensorboard_has_a_run_per_job_and_a_curve_per_model(train, sweep):
    assert train(*sweep[:1], *sweep[2:], "model=nb,svm", "ngram=2,1", "split=cv", "split.folds=2").code == 0
    board = EventMultiplexer().AddRunsFromDirectory("sweep").Reload()
    assert sorted(run[:13] for run in board.Runs()) == [
        *("against_n/nb", "against_n/svm", "nb_n1_files_c", "nb_n2_files_c", "svm_n1_files_", "svm_n2_files_")
    ]
    assert [event.step for event in board.Tensors("against_n/svm", "against_n/f1")] == [1, 2]


def test_the_slurm_config_composes(train):
    result = train("hydra/launcher=slurm", "--cfg", "hydra", "-p", "hydra.launcher")
    assert "SlurmLauncher" in result.out
    assert "mem_gb: 8" in result.out


WITNESS = """
import os, pytorch_lightning

class Witness(pytorch_lightning.Trainer):
    def fit(self, *arguments, **options):
        where = "here" if os.getpid() == int(os.environ["RUN_PID"]) else "fork"
        with open("fits", "a") as log:
            print(self.default_root_dir[-6:], where, repr(os.environ["CUDA_VISIBLE_DEVICES"]), file=log)
        if (self.default_root_dir[-6:], where) == ("fold_1", "fork"):
            os._exit(1)
        super().fit(*arguments, **options)
"""


@pytest.mark.skipif(most_workers() < 2, reason="needs two cores")
def test_folds_side_by_side_give_what_they_give_in_turn_even_if_one_dies(train, small, monkeypatch):
    Path("witness.py").write_text(WITNESS)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("RUN_PID", str(os.getpid()))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    options = [*small[1:], "split=cv", "split.folds=3", *QUICK, "trainer._target_=witness.Witness"]
    for count in (2, 1):
        with threads(count):
            assert train(*options, f"hydra.run.dir={count}").code == 0
    assert sorted(Path("fits").read_text().splitlines()[:-4]) == [
        *("fold_0 fork ''", "fold_1 fork ''", "fold_1 here '0'", "fold_2 fork ''", "l_data here '0'")
    ]
    assert Path("1/predictions.csv").read_text() == Path("2/predictions.csv").read_text()
    board = EventMultiplexer().AddRunsFromDirectory(".").Reload()
    in_turn, side_by_side = (
        [each.value for each in board.Scalars(run, "per_fold/train/loss/2")] for run in "12"
    )
    assert in_turn == side_by_side != []


def test_a_run_is_redone_when_the_detector_that_it_starts_from_changes(train, small):
    options = [*small[1:], *QUICK, "logger=none"]
    sweep, reused = ["-m", *options, "init_from=start/detector.safetensors", "hydra/launcher=basic"], []
    for seed in (0, None, 1):
        if seed is not None:
            train(*options, f"seed={seed}", "hydra.run.dir=start")
        reused.append("finished earlier" in train(*sweep, "hydra.sweep.dir=sweep").err)
    assert reused == [False, True, False]
