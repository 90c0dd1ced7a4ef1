"""Copies the recordings of `try_servers.py`, with only the calls that `record --only-objects` would keep.

Judging the copy beside the original shows what that mode misses.
"""

import argparse
import shutil
from pathlib import Path

from tracecrf.capture.selection import ONLY_OBJECTS, Selection
from tracecrf.capture.syntax import note


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("copy", type=Path, help="a new folder")
    arguments = parser.parse_args()
    arguments.copy.mkdir(parents=True)
    for manifest in arguments.folder.glob("*/manifest.json"):
        for log in manifest.parent.rglob("*.strace"):
            kept = Selection()(log.read_bytes())
            pid, time, _ = kept.split(maxsplit=2)
            copy = arguments.copy / log.relative_to(arguments.folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(note(int(pid), ONLY_OBJECTS, float(time)) + kept)
        shutil.copy(manifest, arguments.copy / manifest.parent.name)


if __name__ == "__main__":
    main()
