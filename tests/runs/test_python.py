"""`tracecrf.train`, and measuring a saved detector."""

import json
import logging
import re
import runpy
import signal
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from examples import attacked_calls, normal_calls
from hydra.core.hydra_config import HydraConfig

import tracecrf
from tracecrf import TracecrfError
from tracecrf.cli import run
from tracecrf.datasets.memory import from_memory
from tracecrf.evaluation.results import load_finished

FILES = {"normal": Path("normal.int"), "intrusion": "attack.int"}


@pytest.fixture
def labelled():
    generator = np.random.default_rng(0)
    return [make(generator) for make in [normal_calls] * 30 + [attacked_calls] * 10], [0] * 30 + [1] * 10


def test_the_options_give_what_the_command_gives(train, small):
    train(*small, "model=svm", "model.C=0.01", "split=cv", "split.folds=3", "hydra.run.dir=run")
    expected = load_finished(Path("run"))
    spellings = [
        {"model": {"name": "svm", "C": 0.01}, "split": {"name": "cv", "folds": np.int64(3)}},
        {"model": "svm", "split": "cv", "model.C": 0.01, "split.folds": 3},
        {"overrides": ["model=svm", "model.C=0.01", "split=cv", "split.folds=3"], "output": "again"},
    ]
    for options in spellings:
        result = tracecrf.train(data=FILES, ngram=2, **options)
        assert (result.run.name, result.metrics) == (expected.name, expected.metrics)
    assert Path("again/predictions.csv").read_text() == Path("run/predictions.csv").read_text()
    assert (
        result.predictions["score"].tolist()
        == np.loadtxt("run/predictions.csv", skiprows=1, usecols=3, delimiter=",").tolist()
    )


def test_a_fit_leaves_no_trace_in_the_calling_program(labelled, capfd):
    def state():
        logs = [logging.getLogger(name) for name in (None, "pytorch_lightning")]
        return (
            *(Path.cwd(), list(Path().rglob("*")), [(log.level, list(log.handlers)) for log in logs]),
            *(hydra.compose("mine"), HydraConfig.initialized(), signal.getsignal(signal.SIGINT)),
            torch.get_rng_state().tolist(),
        )

    import pytorch_lightning  # noqa: F401

    Path("mine.yaml").write_text("answer: 42\n")
    with hydra.initialize_config_dir(str(Path.cwd()), version_base="1.3"):
        before = state()
        result = tracecrf.train(*labelled, model={"encoder": "none"}, trainer={"max_epochs": 1}, ngram=2)
        assert state() == before
    assert capfd.readouterr() == ("", "")
    assert result.run.config["model"]["encoder"]["_target_"].endswith("Concatenation")
    held_out = tracecrf.Traces.from_calls(labelled[0]).take(result.predictions["index"])
    assert result.detector.score(held_out) == pytest.approx(result.predictions["score"])


def test_groups_stay_whole(labelled):
    groups = [f"host {trace // 5}" for trace in range(40)]
    result = tracecrf.train(*labelled, groups=groups, model="nb", split={"name": "cv", "folds": 2})
    assert len({(groups[row["index"]], row["fold"]) for row in result.predictions}) == 8


def test_without_arguments_traces_lose_their_objects():
    Path("log").write_text('7 openat(AT_FDCWD, "/etc/passwd", O_RDONLY) = 3\n')
    traces = tracecrf.read_traces("log")
    assert from_memory(traces, [0]).traces.objects is not None
    bare = from_memory(traces, [0], arguments=False).traces
    assert (bare.objects, bare.process_table, len(bare.object_table)) == (None, None, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": None}, "no label"),
        ({"labels": [0, 1]}, "each of the 40 traces, and has 2"),
        ({"labels": [-1] * 30 + [1] * 10}, "not -1"),
        ({"groups": [1]}, "groups needs"),
        ({"traces": ["read write"] * 40}, "lists of calls"),
        ({"data": "sample"}, "not both"),
        ({"ngrams": 3}, "the nearest is ngram"),
        ({"model.alhpa": 3}, "the nearest is model.alpha"),
        ({"model": "tree"}, "stide"),
        ({"overrides": ["ngram=1,2"]}, "ngram=1,2"),
    ],
)
def test_bad_input_is_named(labelled, options, message):
    with pytest.raises(TracecrfError, match=message):
        tracecrf.train(**dict(zip(("traces", "labels"), labelled, strict=True)) | {"model": "nb"} | options)


def test_evaluating_on_the_test_data_gives_the_runs_metrics(train, small, write_unm, capsys):
    write_unm("new/normal.int", 9, seed=1)
    write_unm("new/attacks/shell/1.int", 3, intrusive=True, seed=1)
    write_unm("new/attacks/quiet/1.int", 2, seed=2)
    train(
        *small,
        "split=given",
        "data.test_normal=new/normal.int",
        "data.test_intrusion=new/attacks",
        "hydra.run.dir=run",
    )
    expected = json.loads(Path("run/metrics.json").read_text()) | {"split": None, "seed": None}
    assert [kind["detection_rate"] for kind in expected["per_kind"].values()] == [0, 1]

    command = ["evaluate", "run/detector.safetensors", "--normal", "new/normal.int"]
    command += ["--intrusion", "new/attacks/shell", "--intrusion", "new/attacks/quiet"]
    assert run([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == expected
    assert (run(command), "shell" in capsys.readouterr().out) == (0, True)
    assert (run(command[:2]), "--normal" in capsys.readouterr().err) == (2, True)
    assert (run([*command[:2], "--labelled", "normal.int"]), "data." in capsys.readouterr().err) == (2, False)

    detector = tracecrf.Detector.load("run/detector.safetensors")
    assert detector.evaluate(normal="new/normal.int", intrusion=Path("new/attacks")) == expected
    traces = tracecrf.read_traces("new")
    labels = ["attacks" in name for name in traces.names]
    assert detector.evaluate(traces, labels) == expected | {"data": "memory"}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_example_of_a_context_runs(capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    __import__("own_context")
    lines = re.findall(r"(counts|attention): F1 (\S+),", capsys.readouterr().out)
    assert [(name, float(f1) > 0.9) for name, f1 in lines] == [("counts", True), ("attention", True)]


def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/compare_models.py"))
    assert "svm: held-out F1 1.000" in capsys.readouterr().out
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("trainer", "looks"), [({}, False), ({"devices": 2}, True)])
def test_a_light_fit_looks_for_a_gpu_only_when_told(trainer, looks, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: asked.append(True) or 0)
    Path("mine/trainer").mkdir(parents=True)
    Path("mine/trainer/own.yaml").write_text(json.dumps({"accelerator": "auto", "devices": 1} | trainer))
    tracecrf.train(model="nb", trainer="own", config_dir="mine")
    assert bool(asked) == looks
