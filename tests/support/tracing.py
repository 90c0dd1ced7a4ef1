"""Which captures this machine allows, and a small service to trace."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
from examples import TRACECRF

from tracecrf.capture import kernel

PYTHON = [sys.executable, "-IS"]
SERVICE = """
import os, signal, sys
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
print(os.getpid(), flush=True)
for line in sys.stdin:
    exec(line)
    print("done", flush=True)
"""
"""Runs each line of its input, and ends with it."""


@cache
def why_no_tracepoints():
    """Asks bpftrace itself, so that a fault in our probes is a failure and not a skip."""
    if missing := kernel.what_is_missing():
        return missing
    trial = kernel.with_tracefs(["bpftrace", "-l", "tracepoint:raw_syscalls:sys_exit"])
    return None if subprocess.run(trial, capture_output=True).stdout else "there are no tracepoints"


def require(capture):
    if capture == "strace" and not shutil.which("strace"):
        pytest.skip("needs strace")
    if capture == "kernel" and (reason := why_no_tracepoints()):
        pytest.skip(f"needs the kernel's capture: {reason}")


def require_attaching(capture):
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if capture == "strace" and os.geteuid() and scope.exists() and int(scope.read_text()):
        pytest.skip("kernel.yama.ptrace_scope forbids attaching")


@contextmanager
def started(*arguments, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(list(map(str, arguments)), text=True, bufsize=1, **pipes, **options) as process:
        try:
            yield process
        except BaseException:
            process.kill()
            raise


@contextmanager
def traced_service(*arguments):
    """Gives `tracecrf`, whose pipes are the service's too, and the service's PID."""
    with started(TRACECRF, *arguments, "--", *PYTHON, "-c", SERVICE) as process:
        yield process, int(process.stdout.readline())


def answers(process, statement="pass"):
    process.stdin.write(f"{statement}\n")
    return process.stdout.readline() == "done\n"


def helpers_of(process):
    """The PIDs of its children, by name."""
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return {Path(f"/proc/{child}/comm").read_text().strip(): int(child) for child in children}
