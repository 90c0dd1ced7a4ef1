"""On a machine with a GPU: the CUDA tests, a sweep with trainer=gpu and the GPU benchmarks, in ten minutes.

Each step's output is saved as it comes, so a step that runs out of time still leaves what it had. The
benchmarks need TRACECRF_DATA, and the packages of the `dev` and `benchmark` extras.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]


def steps(device: str, folder: Path) -> dict[str, tuple[int, list[str]]]:
    """Each step's share of the time, and its arguments for Python."""
    sweep = ["model=crf,nb,svm", "ngram=3,6", f"trainer={'gpu' if device == 'cuda' else 'cpu'}"]
    benchmark = ["scripts/benchmark.py", "--device", device, "--output", str(folder)]
    chosen = ["-k", "(cuda or gpu) and not submitit", "tests/crf", "tests/models", "tests/runs"]
    return {
        "tests": (3, ["-m", "pytest", "-v", *chosen]),
        "sweep": (2, ["train.py", "-m", *sweep, f"hydra.sweep.dir={folder / 'sweep'}"]),
        "epochs": (3, [*benchmark, "epochs"]),
        "paper": (2, [*benchmark, "paper"]),
        "layer": (2, [*benchmark, "layer"]),
    }


def run(arguments: list[str], log: Path, seconds: float) -> str:
    with log.open("w") as output:
        command, streams = [sys.executable, "-u", *arguments], {"stdout": output, "stderr": output}
        process = subprocess.Popen(command, cwd=ROOT, start_new_session=True, **streams)
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu"), help="folder for results")
    parser.add_argument("--seconds", type=float, default=570, help="for all the steps together")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses the steps")
    arguments = parser.parse_args()
    deadline, folder = time.monotonic() + arguments.seconds, arguments.output.absolute()
    # Without a card, the tests would pass by being skipped.
    check = [sys.executable, "-c", f"import torch; torch.ones(1, device='{arguments.device}').item()"]
    if subprocess.run(check, capture_output=True).returncode:
        sys.exit("torch can use no GPU here. To rehearse the steps, pass --device cpu.")
    folder.mkdir(parents=True, exist_ok=True)
    left, results = steps(arguments.device, folder), {}
    for name in list(left):
        started, shares = time.monotonic(), sum(share for share, _ in left.values())
        share, command = left.pop(name)  # Time that a step leaves goes to the later ones.
        outcome = run(command, folder / f"{name}.log", (deadline - started) * share / shares)
        results[name] = {"outcome": outcome, "seconds": round(time.monotonic() - started)}
        print(f"{name}: {outcome} after {results[name]['seconds']} s; see {folder / name}.log", flush=True)
        (folder / "summary.json").write_text(json.dumps(results, indent=1))
    sys.exit(any(result["outcome"] != "passed" for result in results.values()))


if __name__ == "__main__":
    main()
