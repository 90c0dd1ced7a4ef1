"""Records one server's normal runs and stand-ins, and lists them in its manifest."""

import json
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from benchmarks.harness import require

from servers import SERVERS, Php
from servers.stand_ins import STAND_INS, Act

TRAINING_RUNS, TRAINING_REQUESTS = 6, 1000
NORMAL_RUNS, NORMAL_REQUESTS = 5, 2000
STAND_IN_RUNS, STAND_IN_REQUESTS = 3, 250


def read_manifest(folder: Path, name: str) -> dict[str, dict]:
    """Per recording: `seed` and `requests`. A stand-in adds `kind`, `has_object`, `start`, `stop`, and
    the least number of `requests_before` its start.
    """
    file = folder / name / "manifest.json"
    return json.loads(file.read_text()) if file.exists() else {}


def plan(name: str, repeats: int) -> Iterator[tuple[str, int, Act | None, dict]]:
    for number in range(TRAINING_RUNS):
        yield f"train/{number}.strace", TRAINING_REQUESTS, None, {}
    if name == Php.name:
        yield "date.strace", TRAINING_REQUESTS, lambda server: bool(server.run_shell("date")), {}
    for number in range(NORMAL_RUNS):
        yield f"normal/{number}.strace", NORMAL_REQUESTS, None, {}
    for kind, stand_in in STAND_INS.items():
        for number in range(repeats * (SERVERS[name] in stand_in.servers)):
            facts = {"kind": kind, "has_object": stand_in.has_object, "variant": number}
            yield f"stand-ins/{kind}-{number}.strace", STAND_IN_REQUESTS, stand_in.act, facts


@contextmanager
def restoring(home: Path) -> Iterator[None]:
    saved = home.with_suffix(".saved")
    subprocess.run(["cp", "-aT", home, saved], check=True)
    try:
        yield
    finally:
        shutil.rmtree(home)
        saved.rename(home)


def record(folder: Path, name: str, seed: int, repeats: int) -> None:
    """Adds the recordings that are missing. The server's data carries over, but not a stand-in's traces."""
    manifest = read_manifest(folder, name)
    for path, requests, act, facts in plan(name, repeats):
        if path in manifest:
            continue
        log = (folder / name / path).resolve()
        log.parent.mkdir(parents=True, exist_ok=True)
        server = SERVERS[name](folder / "scratch" / name, f"{seed} {name} {path}", facts.get("variant", 0))
        if path.startswith("normal/"):
            server.deploy()
        with (
            restoring(server.home) if act else nullcontext(),
            server.running(["strace", "-f", "-ttt", "-o", log]),
        ):
            if act:
                facts["requests_before"] = int(requests * server.random.uniform(0.3, 0.8))
                server.load(facts["requests_before"])
                facts["start"] = time.time()
                require(act(server), f"{name}/{path} did not take effect")
                facts["stop"] = time.time()
            server.load(max(requests - server.requests, requests // 5))
        manifest[path] = {"seed": seed, "requests": server.requests, **facts}
        (folder / name / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")
        print(f"{name}/{path}: {server.requests:,} requests", flush=True)
