"""Records a real server, trains on that, and watches it under steady load, with harmless stand-ins between.

Reports the memory of `watch` over time, its false alerts, and how long after its start each stand-in was
caught. Exits with 1 unless memory was flat, no alert was false, and each stand-in was caught within a second.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import Popen

import numpy as np
from benchmarks.harness import require
from benchmarks.targets import megabytes
from servers import SERVERS
from servers.attaching import attached
from servers.base import Server
from servers.judging import NOT_JUDGED, train
from servers.stand_ins import STAND_INS

SAMPLES, MOST_GROWTH, MOST_DELAY = 15, 0.05, 1.0
AFTERMATH_SECONDS = 1.0
"""A server may finish a stand-in's work just after its answer. It gets no requests for so long."""


def load_until(server: Server, deadline: float) -> None:
    while time.time() < deadline:
        server.load(20)


def observe(watch: Popen, output: Path, deadline: float) -> tuple[list[dict], list[float]]:
    """Each alert with the time at which it could be read, and samples of memory."""
    alerts, memory, line = [], [], ""
    due = np.linspace(time.time(), deadline, SAMPLES + 1)[1:].tolist()
    with output.open() as file:
        while True:
            has_ended = watch.poll() is not None
            while (line := line + file.readline()).endswith("\n"):
                alerts.append(json.loads(line) | {"arrived": time.time()})
                line = ""
            if has_ended:
                return alerts, memory
            if due and time.time() > due[0] - 1:
                memory.append(megabytes(watch.pid))
                due.pop(0)
            time.sleep(0.02)


def soak(server: Server, folder: Path, arguments: argparse.Namespace) -> bool:
    capture, messages, output = ["--capture", arguments.capture], folder / "messages", folder / "alerts"
    mode = ["--only-objects"] * arguments.only_objects
    with attached(server, messages, "record", "--output", folder / "normal", *capture, *mode) as recorder:
        load_until(server, time.time() + 60 * arguments.training_minutes)
    require(recorder.returncode == 0, messages.read_text())
    print(f"{messages.read_text()}Recorded {server.requests:,} requests.", flush=True)
    detector = train("crf", [folder / "normal"], folder / "run", reuse=False)

    stand_ins = {name: each.act for name, each in STAND_INS.items() if type(server) in each.servers}
    windows, server.requests = {}, 0
    output.touch()
    watching = attached(server, messages, "watch", detector, "--json", "--output", output, *capture)
    with ThreadPoolExecutor(1) as pool, watching as watch:
        *starts, deadline = time.time() + np.linspace(0, 60 * arguments.minutes, len(stand_ins) + 2)[1:]
        observed = pool.submit(observe, watch, output, deadline)
        for (name, act), start in zip(stand_ins.items(), starts, strict=True):
            load_until(server, start)
            began = time.time()
            require(act(server), f"{name} did not take effect")
            time.sleep(AFTERMATH_SECONDS)
            windows[name] = began, time.time()
        load_until(server, deadline)
    print(f"Watched {server.requests:,} requests; watch exited with {watch.returncode}.")
    return report(*observed.result(), windows) and watch.returncode == 1


def report(alerts: list[dict], memory: list[float], windows: dict[str, tuple[float, float]]) -> bool:
    """Growth is measured from the end of the first third, when the caches have filled."""
    growth = max(memory[len(memory) // 3 :]) / memory[len(memory) // 3] - 1
    print(f"Memory, MB: {' '.join(f'{size:.0f}' for size in memory)} ({growth:+.1%} after the first third)")
    delays = []
    for name, (start, stop) in windows.items():
        caught = [
            alert
            for alert in alerts
            if alert["rule"] != NOT_JUDGED and start <= alert["output_fields"]["evt.time"] / 1e9 <= stop
        ]
        alerts = [alert for alert in alerts if alert not in caught]
        delays.append(caught[0]["arrived"] - start if caught else np.inf)
        print(f"{name:<16} {f'caught after {delays[-1]:.2f} s' if caught else 'missed'}")
    print(f"Other alerts: {len(alerts)}", *(alert["output"] for alert in alerts), sep="\n  ")
    return growth < MOST_GROWTH and max(delays) < MOST_DELAY and not alerts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", choices=SERVERS, default="nginx")
    parser.add_argument("--minutes", type=float, default=15, help="of watching")
    parser.add_argument("--training-minutes", type=float, default=2, help="of recording")
    parser.add_argument("--capture", choices=["auto", "kernel", "strace"], default="auto")
    parser.add_argument("--only-objects", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o711)
        with SERVERS[arguments.server](folder / "home", arguments.seed).running() as server:
            has_passed = soak(server, folder, arguments)
    raise SystemExit(not has_passed)


if __name__ == "__main__":
    main()
