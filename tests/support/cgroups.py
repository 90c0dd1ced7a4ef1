"""Cgroups of the tests' own making."""

import os
import secrets
from contextlib import contextmanager

import pytest
from tracing import require
from watching import wait_for

from tracecrf.capture.targets import cgroup_root
from tracecrf.errors import TracecrfError


@contextmanager
def own_cgroup():
    require("kernel")
    try:
        (folder := cgroup_root() / f"tracecrf-test-{secrets.token_hex(4)}").mkdir()
    except (TracecrfError, OSError) as error:
        pytest.skip(f"needs to make a cgroup: {error}")
    try:
        yield folder
    finally:
        remove(folder)


def remove(folder):
    (folder / "cgroup.kill").write_text("1")
    wait_for(lambda: "populated 0" in (folder / "cgroup.events").read_text())
    for below, _, _ in os.walk(folder, topdown=False):
        os.rmdir(below)  # noqa: PTH106


def inside(folder, *command):
    """The command, behind a shell that enters the cgroup first."""
    folder.mkdir(parents=True, exist_ok=True)
    return ["sh", "-c", 'echo $$ >"$0/cgroup.procs"; exec "$@"', folder, *command]
