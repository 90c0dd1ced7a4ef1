"""The examples in docs/architecture.md, as its reader would install them."""

import os
import re
import runpy
import subprocess
import tomllib
from operator import itemgetter
from pathlib import Path

import pytest
from examples import TRACECRF, fit, strace_log, synthetic
from watching import replay

from tracecrf import TracecrfError
from tracecrf.models.knn import NearestNeighbours

GUIDE = (Path(__file__).parents[2] / "docs/architecture.md").read_text()


def write_example(folder):
    for name, content in re.findall(rf"```\w+\n# {folder.name}/(\S+)\n(.*?)```", GUIDE, re.DOTALL):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(folder)}
        return subprocess.run(
            [TRACECRF, *arguments], cwd=folder.parent, env=environment, capture_output=True, text=True
        )

    return run


def install(folder):
    """Writes what `pip install` would, without the build tools that it downloads."""
    [(group, entries)] = tomllib.loads((folder / "pyproject.toml").read_text())["project"][
        "entry-points"
    ].items()
    installed = folder / f"{folder.name}-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {folder.name}\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(
        f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items())
    )


@pytest.mark.usefixtures("own_folders")
def test_a_users_own_encoder_trains_at_once_and_scans_once_registered(
    tmp_path, monkeypatch, command, attack_log
):
    run = write_example(tmp_path / "gated")
    monkeypatch.syspath_prepend(tmp_path / "gated")
    options = ["model/encoder=gated", "trainer.max_epochs=3", "hydra.run.dir=run"]
    status, _, messages = command("train", "--config-dir", "gated/conf", *options)
    assert status == 0, messages
    assert 'Gated = "gated:Gated" in the group tracecrf.encoders' in messages
    assert b"gated.Gated" not in (tmp_path / "run/detector.safetensors").read_bytes()
    assert "registers an encoder named 'Gated'" in command("scan", "run/detector.safetensors", attack_log)[2]
    install(tmp_path / "gated")
    assert run("scan", "run/detector.safetensors", attack_log).returncode == 1


def test_a_whole_trace_model_gets_the_scores_of_scan_from_watch(tmp_path, monkeypatch):
    write_example(tmp_path / "whole")
    model = runpy.run_path(tmp_path / "whole/bilstm.py")["BiLSTM"]
    for module in ("training.learner", "models.registry"):
        monkeypatch.setattr(f"tracecrf.{module}.find_model", lambda name: model)
    detector, test = fit(synthetic(normal=20), "bilstm"), synthetic(3, 4, 3)
    detector.save(tmp_path / "detector")
    status, alerts, verdicts = replay(tmp_path / "detector", strace_log(list(test.traces)), tmp_path)
    scores = detector.score(test.traces)
    assert (scores > 0).tolist() == (test.labels == 1).tolist()
    assert [verdict["score"] for verdict in sorted(verdicts, key=itemgetter("trace"))] == pytest.approx(
        scores
    )
    last_calls = [alert["output_fields"]["tracecrf.call"] for alert in alerts]
    assert (status, sorted(last_calls)) == (1, sorted(test.traces.lengths[4:] - 1))


def test_a_model_that_only_claims_to_stream_is_refused(monkeypatch):
    class Forgetful(NearestNeighbours):
        def advance(self, states, traces):
            states["counts"] = 0
            return super().advance(states, traces)

    monkeypatch.setattr("tracecrf.training.learner.find_model", lambda name: Forgetful)
    with pytest.raises(TracecrfError, match="subclass WholeTraceModel"):
        fit(synthetic(), "forgetful")


def test_a_users_own_model_is_swept_saved_and_scanned(tmp_path, command):
    run = write_example(tmp_path / "mine")
    install(tmp_path / "mine")
    options = ["model=logistic,nb", "ngram=2", "hydra/launcher=basic", "hydra.sweep.dir=sweep"]
    sweep = run("train", "--config-dir", "mine/conf", "-m", *options)
    assert sweep.returncode == 0, sweep.stderr
    assert "logistic" in (tmp_path / "sweep/report.tex").read_text()
    [detector] = tmp_path.glob("sweep/logistic_*/detector.safetensors")
    assert b"logistic:Logistic" not in detector.read_bytes()
    (tmp_path / "log").write_text(strace_log([["read", "close"]]))
    assert '"calls": 2' in run("scan", detector, "log", "--json").stdout

    status, _, messages = command("scan", detector, tmp_path / "log")
    assert (status, "no installed package registers a model named 'logistic'" in messages) == (2, True)
