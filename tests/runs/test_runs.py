import csv
import errno
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from examples import attacked_calls, normal_calls, strace_log
from pytorch_lightning.utilities.exceptions import SIGTERMException
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.summary.writer.record_writer import RecordWriter

from tracecrf import Detector, Traces, read_traces
from tracecrf.evaluation.results import load_finished
from tracecrf.training.devices import choose_device
from tracecrf.training.fitting import Fitter

FIELDS = """model ngram data split seed traces true_positives false_positives true_negatives false_negatives
accuracy false_positive_rate detection_rate precision f1 mcc auroc average_precision
detection_rate_at_1pct_fpr"""


def metrics(folder="run"):
    return json.loads(Path(folder, "metrics.json").read_text())


def predictions(folder="run"):
    return list(csv.DictReader(Path(folder, "predictions.csv").read_text().splitlines()))


def test_a_run_writes_its_files_and_says_where(train, small):
    result = train(*small)
    [folder] = Path("outputs").iterdir()
    assert result.code == 0
    assert str(folder / "detector.safetensors") in result.out
    assert "nb_n2_files_holdout_seed0" in folder.name
    assert list(metrics(folder))[:19] == FIELDS.split()
    rows = predictions(folder)
    assert list(rows[0]) == ["trace", "fold", "label", "score", "verdict"]
    assert len(rows) == metrics(folder)["traces"] == 8

    traces = read_traces("normal.int", "attack.int")
    scores = dict(
        zip(traces.names, Detector.load(folder / "detector.safetensors").score(traces), strict=True)
    )
    assert [float(row["score"]) for row in rows] == pytest.approx([scores[row["trace"]] for row in rows])
    run = load_finished(folder)
    assert (run.config["seed"], run.versions["torch"], len(run.data_hash)) == (0, torch.__version__, 64)


@pytest.mark.parametrize("split", ["cv", "paper"])
def test_cross_validation_holds_out_every_trace_once_and_follows_the_seed(train, small, split):
    for folder, seed in (("a", 0), ("b", 0), ("c", -1)):
        assert (
            train(*small, f"split={split}", "split.folds=4", f"seed={seed}", f"hydra.run.dir={folder}").code
            == 0
        )
    assert len({row["trace"] for row in predictions("a")}) == 40
    assert np.bincount([int(row["fold"]) for row in predictions("a")]).tolist() == [10] * 4
    assert predictions("a") == predictions("b") != predictions("c")


def test_a_given_split_holds_out_just_the_test_data(train, small, write_unm):
    options = [*small, f"data.test_normal={write_unm('later.int', 5, seed=1)}", "hydra.run.dir=run"]
    assert "set split=given" in train(*options).err
    assert train(*options, "split=given").code == 0
    assert {row["trace"].split(":")[0] for row in predictions()} == {"later.int"}
    assert (metrics()["traces"], metrics()["detection_rate"], metrics()["auroc"]) == (5, None, None)


def test_normal_traces_alone_train_stide_and_report_the_rate_reached(train, small):
    options = ["data=files", "data.normal=normal.int", "ngram=2", "hydra.run.dir=run"]
    assert "stide" in train(*options, "model=nb").err
    result = train(*options, "model=stide", "alarm_budget=0.1")
    assert f"a budget of 10%, and {metrics()['false_positive_rate']:.2%} on held-out traces" in result.out
    assert metrics()["alarm_budget"] == 0.1
    assert [row in result.out for row in ("false alarms", "misses", "F1")] == [True, False, False]


@pytest.mark.parametrize("seed", range(4))
def test_a_lone_server_is_not_held_out_from_its_idle_thread(train, seed):
    Path("server.log").write_text(strace_log([normal_calls(np.random.default_rng(0)) * 20, ["futex"] * 3]))
    result = train("model=stide", "data=files", "data.normal=server.log", f"seed={seed}", "hydra.run.dir=run")
    assert result.code == 0, result.err
    assert [row["trace"][-3:] for row in predictions()] in ([], [read_traces("server.log").names[1][-3:]])


def test_captures_stay_whole_and_are_counted(train):
    for label, calls in (("normal", ["read", "write"]), ("attack", ["read", "kill"])):
        Path(label).mkdir()
        for number in range(4):
            length = 2 * number + (label == "attack") + 1
            lines = [f"{pid} {call}() = 0\n" * length for pid, call in enumerate(calls, 100)]
            Path(label, f"{number}.log").write_text("".join(lines))
    options = ["data=files", "data.normal=normal", "data.intrusion=attack", "split=cv", "split.folds=4"]
    result = train("model=nb", "ngram=1", *options, "hydra.run.dir=run")
    assert "per capture" in result.out
    assert len({(row["trace"].split(":")[0], row["fold"]) for row in predictions()}) == 8
    assert (metrics()["traces"], metrics()["per_capture"]["traces"]) == (16, 8)


def test_odd_paths_are_typed_plainly_and_stay_text(train, write_unm, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    write_unm("my logs/é=1,2.int", 10)
    write_unm("=cmd\x1b[2J.int", 10, intrusive=True)
    paths = ["data.normal=~/my logs/é=1,2.int", "data.intrusion==cmd\x1b[2J.int", "hydra.run.dir=~/rün=a,b"]
    assert train("model=nb", "data=files", *paths).code == 0
    assert predictions("rün=a,b")[-1]["trace"].startswith("'=cmd\\x1b[2J.int:")


def test_a_users_own_data_set_and_model_config(train, small):
    for group in ("data", "model"):
        Path("mine", group).mkdir(parents=True)
    Path("mine/data/lab.yaml").write_text("normal: normal.int\nintrusion: [attack.int]\n")
    Path("mine/model/chains.yaml").write_text("defaults:\n  - markov\n")
    flags_anywhere = ["data=lab", "--config-dir", "mine", "model=chains,nb", "-m", "hydra.sweep.dir=sweep"]
    assert train(*flags_anywhere).code == 0
    found = {(run["model"], run["data"]) for run in map(metrics, Path("sweep").glob("*_lab_*"))}
    assert found == {("markov", "lab"), ("nb", "lab")}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("ngram=0", "ngram must be"),
        ("ngram=1,2", "--multirun"),
        ("ngram=[", "["),
        ("seed=x", "seed must be"),
        ("split.folds=1", "split.folds must be"),
        ("alarm_budget=5", "alarm_budget must be"),
        ("trainer.accelerator=tpu", "auto, cpu or gpu"),
        ("model=tree", "stide"),
        ("ngrams=3", "no option ngrams; the nearest is ngram"),
        ("+lr=10", "no option lr; the nearest is model.lr"),
        ("+data.normals=x", "the nearest is data.normal"),
        ("model.lr=1", "an option of model=crf"),
        ("model/encoder=gru", "model/encoder"),
        ("+trainer.max_epoch=2", "the nearest is trainer.max_epochs"),
        ("callbacks.early_stopping.patients=2", "the nearest is callbacks.early_stopping.patience"),
        ("trainer.precision=bf16-true", "bf16-mixed"),
        ("ckpt_path=normal.int", "not a checkpoint"),
        ("split=given", "needs test data"),
        ("data.normal=absent", "absent"),
        ("data.normal=null", "no normal traces"),
        ("data.intrusion=empty", "empty"),
        ("hydra.run.dir=normal.int/run", "normal.int"),
    ],
)
def test_a_bad_option_gets_one_line(train, small, option, message):
    Path("empty").mkdir()
    result = train(*small, option)
    [line] = result.err.splitlines()
    assert result.code != 0
    assert message in line
    assert "+" not in line or "/" in option


@pytest.mark.parametrize("pattern", [r"attack/[a-z]+_[0-9]+", r"(attack|it's \"x\")/\w+_\d{1,2}"])
def test_a_refused_pattern_is_shown_with_quoting_that_works(train, small, write_unm, pattern):
    options = [*small, f"data.intrusion={write_unm('attack/dos_1', 10, intrusive=True)}", "hydra.run.dir=run"]
    [advice] = shlex.split(train(*options, f"data.group_pattern={pattern}").err.split(", type ")[1])
    assert train(*options, advice).code == 0
    assert load_finished(Path("run")).config["data"]["group_pattern"] == pattern


def test_jobs_take_the_gpus_in_turn_and_cuda_needs_one(train, small, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    if not torch.cuda.is_available():
        assert choose_device("auto").type == "cpu"  # Listed, but of no use to this build of torch.
    with monkeypatch.context() as patch:
        patch.setattr(torch, "ones", lambda size, device: torch.zeros(size))  # As if they worked.
        assert [choose_device("auto", job).index for job in range(3)] == [0, 1, 0]
    assert choose_device("cpu", 0).type == "cpu"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    result = train(*small, "trainer=gpu")
    [line] = result.err.splitlines()
    assert result.code != 0
    assert "no GPU" in line


def test_tensorboard_has_the_losses_results_and_pictures_of_the_last_run_alone(train, small):
    train(*small, "hydra.run.dir=run")
    train(*small, "model=crf", "model.embedding_size=8", "trainer.max_epochs=2", "hydra.run.dir=run")
    results = EventAccumulator("run").Reload()
    assert [event.value for event in results.Scalars("held_out/f1")] == [pytest.approx(metrics()["f1"])]
    assert set(results.Tags()["images"]) == {"confusion_matrix", "transitions"}
    assert set(results.Tags()["tensors"]) >= {"precision_recall", "telling_ngrams/text_summary"}
    [content] = results.PluginTagToContent("hparams").values()
    columns = HParamsPluginData.FromString(content).session_start_info.hparams
    assert (columns["model"].string_value, columns["model.embedding_size"].number_value) == ("crf", 8)
    assert len(results.Scalars("train/loss")) == 2
    assert Path("run/00000/calls/metadata.tsv").read_text().split() == ["0", "1", "2", "3", "7", "8"]
    assert np.loadtxt("run/00000/calls/tensors.tsv").shape == (6, 8)
    train(*small, "hydra.run.dir=run")
    assert not Path("run/projector_config.pbtxt").exists()


@pytest.mark.parametrize("writes_allowed", range(4))
def test_a_full_disk_keeps_the_earlier_result(train, small, monkeypatch, writes_allowed):
    train(*small, "hydra.run.dir=run")
    earlier, allowance = load_finished(Path("run")), iter(range(writes_allowed))

    def fsync(descriptor):
        if next(allowance, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    result = train(*small, "seed=1", "hydra.run.dir=run")
    assert result.code != 0
    assert "No space left" in result.err.splitlines()[-1]
    assert load_finished(Path("run")) == earlier is not None
    assert not list(Path("run").rglob("*.partial"))


def test_events_that_cannot_be_written_end_the_run_in_one_line(train, small, monkeypatch):
    def write(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(RecordWriter, "write", write)
    result = train(*small, "hydra.run.dir=run")
    assert (result.code, result.err.splitlines()[2:]) == (2, ["error: No space left on device"])
    assert not Path("run/metrics.json").exists()


def test_a_run_that_lightning_stops_for_a_signal_fails(train, small, monkeypatch):
    def fit(*arguments):
        raise SIGTERMException

    monkeypatch.setattr(Fitter, "fit", fit)
    assert train(*small, "hydra.run.dir=run").code == 130
    assert not Path("run/metrics.json").exists()


def test_two_runs_at_once_with_nobody_reading_their_output(small, start_training):
    processes = [start_training(*small, stderr=subprocess.STDOUT) for _ in range(2)]
    for process in processes:
        process.stdout.close()
    assert [process.wait() for process in processes] == [0, 0]
    assert [load_finished(folder).metrics["traces"] for folder in Path("outputs").iterdir()] == [8, 8]


def test_help_lists_the_choices_and_loads_no_torch():
    code = "import sys; sys.modules['torch'] = None; from tracecrf.runs.main import main; main(['--help'])"
    text = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert all(word in text for word in ("unm_stide", "markov", "alarm_budget", "data.normal=PATH"))


@pytest.mark.parametrize("seed", range(3))
def test_a_process_that_every_capture_has_is_trained_on_as_normal(train, seed):
    generator, helper = np.random.default_rng(seed), ["execve", "statx", "getdents64", "ioctl"] * 20
    for folder, make in [("normal", normal_calls), ("attack", attacked_calls)]:
        Path(folder).mkdir()
        for run in range(10):
            Path(folder, f"{run}.log").write_text(strace_log([helper, make(generator)]))
    options = ["data=files", "data.normal=normal", "data.intrusion=attack", f"seed={seed}"]
    assert "20 traces recur from run to run" in train(*options, "hydra.run.dir=run").err
    assert (metrics()["per_capture"]["traces"], metrics()["accuracy"]) == (4, 1.0)
    assert Detector.load("run/detector.safetensors").score(Traces.from_calls([helper])) < 0
