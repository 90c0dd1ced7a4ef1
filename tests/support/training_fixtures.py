import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tracecrf.runs.main import main

TRAIN = Path(__file__).parents[2] / "train.py"


@pytest.fixture
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRACECRF_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def write_unm():
    """Writes traces of random calls; intrusions also have calls of their own."""

    def write(path, count, intrusive=False, seed=0):
        chance = random.Random(f"{seed}{intrusive}")
        calls = [0, 1, 2, 3, 7, 8] if intrusive else [0, 1, 2, 3]
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            "".join(f"{100 + pid} {chance.choice(calls)}\n" for pid in range(count) for _ in range(40))
        )
        return path

    return write


@pytest.fixture
def small(write_unm):
    """The options for a quick run on 30 normal and 10 intrusive traces."""
    write_unm("normal.int", 30)
    write_unm("attack.int", 10, intrusive=True)
    return ["model=nb", "ngram=2", "data=files", "data.normal=normal.int", "data.intrusion=attack.int"]


@pytest.fixture
def train(capsys):
    """Runs the command in this process."""

    def run(*arguments):
        code = 0
        try:
            main(list(arguments))
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


@pytest.fixture
def start_training():
    """Starts the command as a process of its own."""
    processes = []

    def start(*arguments, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen([sys.executable, str(TRAIN), *arguments], **streams | options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()
