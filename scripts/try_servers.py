"""Records real servers, trains on their normal runs alone, and counts stand-ins caught and false alerts.

Needs Debian's strace, nginx, redis-server, php-fpm, postgresql and default-jdk-headless. As root, the servers
run as `nobody`, who must be able to reach FOLDER.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.harness import require
from servers import SERVERS
from servers.judging import DETECTORS, judge
from servers.recording import STAND_IN_RUNS, read_manifest, record
from servers.scoring import score, table


def record_all(folder: Path, servers: list[str], seed: int, repeats: int) -> None:
    with ProcessPoolExecutor(len(servers)) as processes:
        list(processes.map(partial(record, folder, seed=seed, repeats=repeats), servers))


def judge_all(folder: Path, servers: list[str], detectors: list[str], with_date: bool, reuse: bool) -> None:
    for name in servers:
        is_recorded = any(path.startswith("normal/") for path in read_manifest(folder, name))
        require(is_recorded, f"{folder} lacks recordings of {name}: run `record` first")
    outcomes = {detector: judge(folder, detector, servers, with_date, reuse) for detector in detectors}
    scores = {detector: score(runs) for detector, runs in outcomes.items()}
    (folder / "results.json").write_text(json.dumps({"scores": scores, "recordings": outcomes}, indent=1))
    print(f"{table(scores)}\n\nThe figures and every alert are in {folder / 'results.json'}")


if __name__ == "__main__":
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("folder", metavar="FOLDER", type=lambda text: Path(text).resolve())
    shared.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    recording = commands.add_parser("record", parents=[shared], help="add the recordings that FOLDER lacks")
    recording.add_argument("--seed", type=int, default=0)
    recording.add_argument("--repeats", type=int, default=STAND_IN_RUNS, help="runs of each stand-in")
    recording.set_defaults(command=record_all)

    judging = commands.add_parser("judge", parents=[shared], help="train, watch, and print a table")
    judging.add_argument("--detectors", nargs="+", choices=DETECTORS, default=list(DETECTORS))
    judging.add_argument("--with-date", action="store_true", help="also train on the run where PHP runs date")
    judging.add_argument("--reuse", action="store_true", help="keep the detectors of an earlier run")
    judging.set_defaults(command=judge_all)

    arguments = vars(parser.parse_args())
    arguments.pop("command")(**arguments)
