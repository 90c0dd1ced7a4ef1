import sys

import numpy as np
import pytest
from examples import attacked_calls, fitted, normal_calls, strace_log

from tracecrf import cli


@pytest.fixture(scope="session")
def detector(tmp_path_factory):
    path = tmp_path_factory.mktemp("detector") / "detector.safetensors"
    fitted("crf").save(path)
    return path


@pytest.fixture
def calls():
    """A normal process and an attacked one."""
    generator = np.random.default_rng(7)
    return normal_calls(generator), attacked_calls(generator)


@pytest.fixture
def attack_log(tmp_path, calls):
    path = tmp_path / "attack.log"
    path.write_text(strace_log(calls))
    return path


@pytest.fixture
def command(capfd, monkeypatch):
    """Runs `tracecrf` in this process, and gives its status, output and messages."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tracecrf", *map(str, arguments)])
        return cli.run(), *capfd.readouterr()

    return run
