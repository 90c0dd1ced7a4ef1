"""Records a web server, trains on that alone, and counts false alerts and misses while watching it."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import TRACECRF
from web_server import browse, request


@contextmanager
def server_under(wrapper: list[str | Path], threads: bool) -> Iterator[int]:
    with tempfile.TemporaryDirectory() as site:
        command = [sys.executable, Path(__file__).with_name("web_server.py"), site, *["--threads"] * threads]
        with subprocess.Popen([*wrapper, "--", *command], stderr=subprocess.DEVNULL) as process:
            try:
                while not Path(site, "port").exists():
                    if process.poll() is not None:
                        raise SystemExit("the server did not start")
                    time.sleep(0.05)
                port = int(Path(site, "port").read_text())
                yield port
                request(port, "GET", "/quit")
                process.wait(30)
            finally:
                process.terminate()


def trial(folder: Path, threads: bool, requests: int, attacks: int, seed: int) -> Iterator[str]:
    generator = random.Random(seed)
    with server_under(["strace", "-f", "-ttt", "-o", folder / "normal.log"], threads) as port:
        browse(port, requests, generator)
    for model in ("crf", "stide"):
        run, alerts = folder / f"run-{model}", folder / f"alerts-{model}.jsonl"
        options = [f"model={model}", f"data.normal={folder / 'normal.log'}", f"hydra.run.dir={run}"]
        subprocess.run([TRACECRF, "train", "data=files", *options], check=True, capture_output=True)
        watch = [TRACECRF, "watch", run / "detector.safetensors", "--json", "--output", alerts]
        periods = []
        with server_under(watch, threads) as port:
            for path in ["/shell", "/peek"] * attacks:
                browse(port, requests // attacks, generator)
                time.sleep(0.05)
                start = time.time()
                request(port, "GET", path)
                time.sleep(0.05)
                periods.append((path, start, time.time()))
            browse(port, 50, generator)
        times = [
            json.loads(line)["output_fields"]["evt.time"] / 1e9 for line in alerts.read_text().splitlines()
        ]
        missed = [path for path, start, stop in periods if not any(start <= at <= stop for at in times)]
        false = sum(not any(start <= at <= stop for _, start, stop in periods) for at in times)
        yield (
            f"threads={threads} seed={seed} model={model}: {false} false alerts in "
            f"{2 * requests + 50:,} normal requests; missed {missed.count('/shell')} of {attacks} shells "
            f"and {missed.count('/peek')} of {attacks} file sweeps"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="to train on; twice as many are watched")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for threads in (False, True):
        for seed in range(arguments.seeds):
            with tempfile.TemporaryDirectory() as scratch:
                for line in trial(Path(scratch), threads, arguments.requests, 5, seed):
                    print(line, flush=True)
