"""A harmless spool worker to record with strace. It writes only inside a temporary folder of its own.

    python -IS scripts/sample_program.py                    # a normal run
    python -IS scripts/sample_program.py --foreign          # does something out of character, then carries on
    python -IS scripts/sample_program.py --foreign --slow   # the same after some seconds; runs until Ctrl-C

`-IS` keeps the installed packages out of Python's start-up, as in the bundled sample.
"""

import argparse
import fcntl
import itertools
import os
import random
import select
import socket
import sys
import time
import zlib
from contextlib import suppress
from pathlib import Path

MEGABYTE = 2**20
MOST_DOCUMENTS = 12


class Worker:
    """Takes in documents, and checks, packs, indexes and expires them."""

    def __init__(self, spool: Path, chance: random.Random) -> None:
        self.spool = spool
        self.chance = chance
        self.serials = itertools.count()
        self.journal = os.open(spool / "journal", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self.status, self.supervisor = socket.socketpair()
        self.jobs = [self.receive, self.verify, self.pack, self.index, self.expire, self.look_up, self.report]
        self.workload = [0.2 + chance.expovariate(1) for _ in self.jobs]

    def work(self, pause: float) -> None:
        [job] = self.chance.choices(self.jobs, self.workload)
        job()
        os.write(self.journal, f"{job.__name__}\n".encode())
        if self.chance.random() < 0.2:
            os.fdatasync(self.journal)
        time.sleep(pause)

    def documents(self) -> list[Path]:
        return sorted(self.spool.glob("*.doc"))

    def some_documents(self, most: int) -> list[Path]:
        documents = self.documents()
        return self.chance.sample(documents, min(len(documents), self.chance.randint(1, most)))

    def receive(self) -> None:
        incoming = self.spool / "incoming"
        with incoming.open("wb", buffering=0) as file:
            for _ in range(self.chance.randint(1, 9)):
                file.write(self.chance.randbytes(self.chance.randint(200, 4000)))
            if self.chance.random() < 0.4:
                os.fsync(file.fileno())
        incoming.rename(self.spool / f"{next(self.serials) % MOST_DOCUMENTS}.doc")

    def verify(self) -> None:
        for document in self.some_documents(3):
            checksum = 0
            with document.open("rb", buffering=0) as file:
                while block := file.read(4096):
                    checksum = zlib.crc32(block, checksum)

    def pack(self) -> None:
        with (self.spool / "archive").open("wb", buffering=0) as archive:
            fcntl.flock(archive, fcntl.LOCK_EX)
            for document in self.some_documents(4):
                archive.write(zlib.compress(document.read_bytes()))
            fcntl.flock(archive, fcntl.LOCK_UN)

    def index(self) -> None:
        """Needs a large table; short of memory, it waits and asks for less."""
        size = self.chance.randint(64, 160) * MEGABYTE
        while True:
            try:
                table = bytes(size)
                break
            except MemoryError:
                size = size * 2 // 3
                time.sleep(0.001)
        sizes = [document.stat().st_size for document in self.some_documents(5)]
        (self.spool / "index").write_bytes(table[: sum(sizes) // 100 + 1])

    def expire(self) -> None:
        for document in self.some_documents(2):
            if document.stat().st_size > 6000:
                document.unlink()

    def look_up(self) -> None:
        for _ in range(self.chance.randint(1, 4)):
            wanted = self.spool / f"{self.chance.randrange(MOST_DOCUMENTS)}.doc"
            with suppress(FileNotFoundError), wanted.open("rb", buffering=0) as file:
                file.seek(self.chance.randrange(200))
                file.read(128)

    def report(self) -> None:
        for _ in range(self.chance.randint(1, 3)):
            self.status.send(f"{os.getpid()} alive".encode())
            select.select([self.supervisor], [], [])
            self.supervisor.recv(64)


def survey(spool: Path, chance: random.Random) -> None:
    """Looks at who and where it is."""
    for _ in range(chance.randint(2, 6)):
        chance.choice([os.uname, os.getuid, os.getgroups, os.getppid, os.getcwd])()
        for name in chance.sample(["status", "limits", "mounts", "cmdline"], 2):
            entry = Path("/proc/self") / name
            os.access(entry, os.R_OK)
            entry.read_bytes()
        Path("/proc/self/exe").readlink()


def beacon(spool: Path, chance: random.Random) -> None:
    """Talks to a listener of its own on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for _ in range(chance.randint(3, 10)):
            with socket.socket() as client:
                client.connect(listener.getsockname())
                with listener.accept()[0] as server:
                    for _ in range(chance.randint(1, 4)):
                        client.send(b"hello")
                        server.recv(64)


def scramble(spool: Path, chance: random.Random) -> None:
    """Overwrites and renames files, with the very calls that normal jobs use."""
    victim = spool / "scratch"
    victim.write_bytes(bytes(512))
    for _ in range(chance.randint(4, 16)):
        with victim.open("r+b", buffering=0) as file:
            content = file.read(512)
            file.seek(0)
            file.write(content[::-1])
        victim = victim.rename(spool / f"scratch.{chance.randrange(10**6)}")
    victim.unlink()


def plant(spool: Path, chance: random.Random) -> None:
    """Hides executable files, backdates them and removes them again."""
    hideout = spool / ".hidden"
    for _ in range(chance.randint(3, 10)):
        hideout.mkdir()
        tool, link = hideout / "tool", hideout / "link"
        tool.write_bytes(b"#!/bin/true\n")
        tool.chmod(0o700)
        os.utime(tool, (0, 0))
        link.symlink_to(tool)
        link.unlink()
        tool.unlink()
        hideout.rmdir()


FOREIGN_ACTS = {act.__name__: act for act in (survey, beacon, scramble, plant)}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--foreign", nargs="?", const="any", choices=["any", *FOREIGN_ACTS])
    parser.add_argument("--slow", action="store_true", help="five jobs a second, until interrupted")
    parser.add_argument("--seed", type=int, help="default: a different run each time")
    parser.add_argument("--mark", action="store_true", help="call getpgrp before and after the foreign act")
    return parser.parse_args()


def run(spool: Path, options: argparse.Namespace) -> None:
    chance = random.Random(options.seed)
    worker = Worker(spool, chance)
    job_count = int(8 * 14 ** chance.random())
    foreign_job = 20 if options.slow else chance.randrange(1, job_count - 1)
    mark = os.getpgrp if options.mark else lambda: None
    worker.receive()
    worker.index()
    for job in itertools.count() if options.slow else range(job_count):
        if options.foreign and job == foreign_job:
            act = FOREIGN_ACTS.get(options.foreign) or chance.choice(list(FOREIGN_ACTS.values()))
            mark()
            act(spool, chance)
            mark()
        worker.work(pause=0.2 if options.slow else 0.0001)


def main() -> None:
    options = parse_options()
    spool = Path(os.environ.get("TMPDIR", "/tmp")) / f"spool-{os.urandom(8).hex()}"
    spool.mkdir(mode=0o700)
    try:
        with suppress(KeyboardInterrupt):
            run(spool, options)
    finally:
        for file in spool.iterdir():
            file.unlink()
        spool.rmdir()


if __name__ == "__main__":
    if sys.platform != "linux":
        sys.exit("This program runs on Linux only.")
    main()
