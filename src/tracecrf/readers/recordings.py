"""Finds the files that are parts of one recording: those of `strace -ff`, and rotated audit logs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tracecrf.readers.formats.audit.order import BOOT_SHIFT, SHORTEST_REBOOT, is_behind
from tracecrf.readers.pipeline.assembler import Fragments
from tracecrf.readers.pipeline.parser import Continuity, unfollowed
from tracecrf.traces import Skipped, Source

PART = re.compile(r"(.*?)(?:\.(\d{1,7})|[-.](\d{8,10}|\d{4}-\d\d-\d\d))?(?:\.(?:gz|bz2|xz|zst))?", re.DOTALL)


@dataclass
class File:
    source: Source
    continuity: Continuity
    parts: list[Fragments]


def split_name(path: str) -> tuple[str, ...]:
    """The recording's name, and the number or the date that follows it."""
    return PART.fullmatch(path).groups("")  # type: ignore[union-attr]


def link_recordings(files: list[File]) -> list[Fragments]:
    """Gives the files of a recording one capture, and returns all fragments in the order to join them in."""
    recordings: dict[tuple[str, str], list[tuple[str, str, int]]] = defaultdict(list)
    for index, file in enumerate(files):
        for part in file.parts:
            part.source = index
        if file.source.kind in ("strace", "audit"):
            stem, number, date = split_name(file.source.path)
            recordings[file.source.kind, stem].append((number, date, index))
    ordered = files.copy()
    for (kind, stem), names in recordings.items():
        if kind == "strace":
            members = _name_processes([(number, files[index]) for number, _, index in names if number])
        else:
            oldest_first = sorted(names, key=lambda name: (-int(name[0] or 0), not name[1], name[1]))
            members = [files[index] for _, _, index in oldest_first]
            for (_, _, place), file in zip(names, members, strict=True):
                ordered[place] = file
            if len(members) > 1:
                _continue_processes(members)
        for file in members:
            file.source = replace(file.source, capture=stem)
    return [part for file in ordered for part in file.parts]


def _name_processes(numbered: list[tuple[str, File]]) -> list[File]:
    """The files that `strace -ff` wrote, whose processes get their PIDs from the file names."""
    if any(number.startswith("0") or number == "1" for number, _ in numbered):
        return []  # Runs counted from 0 or 1.
    members = [(pid, file) for pid, file in numbered if not any(any(part.processes) for part in file.parts)]
    for pid, file in members:
        for part in file.parts:
            part.processes = [pid] * len(part.processes)
    return [file for _, file in members]


def unfollowed_children(files: list[File], without_calls: Iterable[str]) -> Iterator[Skipped]:
    """The children that have neither calls in their parent's file nor a file of their own."""
    parents = [file for file in files if file.continuity.unfollowed]
    paths = [*(file.source.path for file in files), *without_calls] if parents else []
    pids: dict[str | None, set[int]] = defaultdict(set)
    children: dict[str | None, set[int]] = defaultdict(set)
    for stem, number, _ in map(split_name, paths):
        pids[stem].update([int(number)] if number else [])
    for file in parents:
        children[file.source.capture].update(file.continuity.unfollowed)
    for file in parents:
        capture, lines = file.source.capture, file.continuity.unfollowed
        found = pids[capture] if capture != file.source.path else set()
        missing = {child: line for child, line in lines.items() if child not in found}
        # In a PID namespace, a fork returns another number than the child's file has, so files are to spare.
        if missing and len(children[capture]) >= len(found):
            yield unfollowed(file.source.path, missing)


def _continue_processes(files: list[File]) -> None:
    """Renumbers the traces of a rotated log's files, given oldest first."""
    unused = iter(sorted({serial for file in files for part in file.parts for serial in part.serials}))
    live: dict[tuple[str, int], int] = {}
    boots: Counter[str] = Counter()
    last_stamps: dict[str, list[int]] = {}
    for file in files:
        continuity = file.continuity
        for host in continuity.first_stamps.keys() & last_stamps.keys():
            (serial, time), (last_serial, last_time) = continuity.first_stamps[host], last_stamps[host]
            boots[host] += is_behind(serial, last_serial) and time - last_time >= SHORTEST_REBOOT
        ended = {serial for part in file.parts for serial in part.ended}
        processes = {
            old: (name, boots[name.rpartition("/")[0]] + (owner >> BOOT_SHIFT))
            for part in file.parts
            for old, name, owner in zip(part.serials, part.processes, part.owners, strict=True)
        }
        renumbered = {}
        for old, process in sorted(processes.items()):
            renumbered[old] = live.pop(process) if process in live else next(unused)
            if old not in ended:
                live[process] = renumbered[old]
        for part in file.parts:
            part.serials = [renumbered[old] for old in part.serials]
        boots.update(continuity.reboots)
        last_stamps |= continuity.last_stamps
