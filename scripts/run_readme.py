"""Runs the README's shell commands in order, from the checkout, and checks how each ends.

A comment that says `exits with N` gives the status to expect. One that says `until Ctrl-C` is a server,
which gets that once it has given its address.
"""

import os
import re
import signal
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ACTIVATE = "source .venv/bin/activate"


def main() -> None:
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    prelude = ""
    for command in re.findall(r"^\S(?:.*\\\n)*.*(?:\n  .*)*(?:\ndone)?", "".join(blocks), re.MULTILINE):
        print(f"$ {command}", flush=True)
        if command.startswith(ACTIVATE):
            prelude = f"{ACTIVATE}\n"
        is_server = "until Ctrl-C" in command
        shell = ["bash", "-e", "-c", prelude + "exec " * is_server + command]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} if is_server else {}
        with subprocess.Popen(shell, cwd=ROOT, text=True, start_new_session=True, **streams) as process:
            if process.stdout:
                signal.alarm(120)
                print(next(line for line in process.stdout if "http://" in line), end="", flush=True)
                signal.alarm(0)
                os.killpg(process.pid, signal.SIGINT)
        expected = re.search(r"exits with (\d)", command)
        if not is_server and process.returncode != (int(expected[1]) if expected else 0):
            raise SystemExit(f"that command ended with status {process.returncode}")


if __name__ == "__main__":
    main()
