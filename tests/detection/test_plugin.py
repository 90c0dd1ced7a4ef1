"""The example in docs/architecture.md, as its reader would install it."""

import os
import re
import subprocess
from pathlib import Path

from examples import TRACECRF, strace_log

GUIDE = (Path(__file__).parents[2] / "docs/architecture.md").read_text()


def test_a_users_own_model_is_swept_saved_and_scanned(tmp_path, command):
    for name, content in re.findall(r"```\w+\n# (mine/\S+)\n(.*?)```", GUIDE, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    # What `pip install ./mine` would write, without the build tools that it downloads.
    installed = tmp_path / "mine/mine-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[tracecrf.models]\nlogistic = logistic:Logistic\n")

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "mine")}
        return subprocess.run(
            [TRACECRF, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    sweep = run(
        "train", "--config-dir", "mine/conf", "-m", "model=logistic,nb", "ngram=2", "hydra.sweep.dir=sweep"
    )
    assert sweep.returncode == 0, sweep.stderr
    assert "logistic" in (tmp_path / "sweep/report.tex").read_text()
    [detector] = tmp_path.glob("sweep/logistic_*/detector.safetensors")
    assert b"logistic:Logistic" not in detector.read_bytes()
    (tmp_path / "log").write_text(strace_log([["read", "close"]]))
    assert '"calls": 2' in run("scan", detector, "log", "--json").stdout

    status, _, messages = command("scan", detector, tmp_path / "log")
    assert (status, "no installed package registers a model named 'logistic'" in messages) == (2, True)
