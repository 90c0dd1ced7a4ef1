"""Feeds the detector's loader damaged files, and nonsense with a right checksum, under time and memory caps.

Loading must raise `TracecrfError`, or give a detector that scans.
"""

import argparse
import random
import resource
import signal
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from fuzz_readers import MEMORY_CAP, SECONDS_PER_CASE, damage

from tracecrf import Detector, TracecrfError, Traces
from tracecrf.detection import storage

SAVED = sorted((Path(__file__).parents[1] / "tests/detection/saved").glob("*.safetensors"))
ODDITIES = [None, -1, 0, 64, 10**30, float("inf"), "os.system", [], [1], ["-1"], {}, {"frame": 10**9}]


def write_nonsense(source: Path, target: Path, chance: random.Random) -> None:
    description, arrays = storage.read(source)
    if chance.random() < 0.3:
        description[chance.choice(sorted(description))] = chance.choice(ODDITIES)
    else:
        key = chance.choice(sorted(arrays))
        array, altered = arrays[key], arrays[key].copy()
        if array.size:
            value = chance.choice([-1, 0, 1, 200, 2**31 - 1, np.nan, np.inf, -np.inf])
            altered.reshape(-1)[chance.randrange(array.size)] = np.array(value).astype(array.dtype)
        shapes = [array.reshape(-1)[1:], array[None], array.reshape(-1)[::-1].copy(), array.astype(np.int8)]
        arrays[key] = chance.choice([altered, altered, altered, *shapes])
    storage.write(target, description, arrays)


def run_case(seed: int, path: Path) -> str:
    chance = random.Random(seed)
    source = chance.choice(SAVED)
    if chance.random() < 0.3:
        path.write_bytes(damage(source.read_bytes(), chance))
    else:
        with warnings.catch_warnings(action="ignore"):
            write_nonsense(source, path, chance)
    try:
        detector = Detector.load(path)
        calls = [*detector.model.vocabulary.names, "unknown"]
        findings = detector.scan(Traces.from_calls([chance.choices(calls, k=k) for k in (1, 50, 5000)]))
    except TracecrfError:
        return "refused"
    if any(np.isnan(finding["score"]) for finding in findings):
        raise AssertionError("a NaN score would pass for normal")
    return "scanned"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    outcomes, deadline = Counter[str](), time.monotonic() + arguments.seconds
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < deadline:
            signal.alarm(SECONDS_PER_CASE)
            case = arguments.seed + outcomes.total()
            try:
                outcomes[run_case(case, Path(folder, "detector"))] += 1
            except Exception as error:
                raise SystemExit(f"--seed {case}: {error!r}") from error
    print(dict(outcomes))
