"""Finds the files that are parts of one recording: those of `strace -ff`, and rotated audit logs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tracecrf.readers.formats.audit.order import BOOT_SHIFT, SHORTEST_REBOOT, is_behind
from tracecrf.readers.pipeline.assembler import Fragments
from tracecrf.readers.pipeline.parser import Continuity
from tracecrf.traces import Source

PART = re.compile(r"(.*?)(?:\.(\d{1,7})|[-.](\d{8,10}|\d{4}-\d\d-\d\d))?(?:\.(?:gz|bz2|xz|zst))?", re.DOTALL)


def link_recordings(sources: list[Source], continuities: list[Continuity], batches: list[Fragments]) -> None:
    """Gives the parts one capture, and joins the processes that run on from part to part. Works in place."""
    parts: dict[tuple[str, str], list[tuple[str, str, int]]] = defaultdict(list)
    for index, source in enumerate(sources):
        if source.kind in ("strace", "audit") and (match := PART.fullmatch(source.path)):
            stem, number, date = match.groups("")
            parts[source.kind, stem].append((number, date, index))
    if not parts:
        return
    by_source: list[list[Fragments]] = [[] for _ in sources]
    for batch in batches:
        by_source[batch.source].append(batch)
    order = list(range(len(sources)))
    for (kind, stem), files in parts.items():
        if kind == "strace":
            members = _name_processes(files, by_source)
        else:
            files.sort(key=lambda file: (-int(file[0] or 0), not file[1], file[1]))
            members = [index for _, _, index in files]
            for place, index in zip(sorted(members), members, strict=True):
                order[place] = index
            if len(members) > 1:
                _continue_processes([(continuities[index], by_source[index]) for index in members])
        for index in members:
            sources[index] = replace(sources[index], capture=stem)
    batches[:] = [batch for index in order for batch in by_source[index]]


def _name_processes(files: list[tuple[str, str, int]], by_source: list[list[Fragments]]) -> list[int]:
    """The files that `strace -ff` wrote, whose processes get their PIDs from the file names."""
    numbered = [(number, index) for number, _, index in files if number]
    if any(number.startswith("0") or number == "1" for number, _ in numbered):
        return []  # Runs counted from 0 or 1.
    members = []
    for number, index in numbered:
        if not any(process for batch in by_source[index] for process in batch.processes):
            members.append(index)
            for batch in by_source[index]:
                batch.processes = [number] * len(batch.processes)
    return members


def find_children(
    sources: list[Source], continuities: list[Continuity], without_calls: Iterable[str]
) -> None:
    """Strikes the children that have a file of their own off the unfollowed."""
    files: dict[str, set[int]] = defaultdict(set)
    for path in (
        [*(source.path for source in sources), *without_calls]
        if any(continuity.unfollowed for continuity in continuities)
        else []
    ):
        if (match := PART.fullmatch(path)) and match[2]:
            files[match[1]].add(int(match[2]))
    recordings: dict[str | None, list[Continuity]] = defaultdict(list)
    for source, continuity in zip(sources, continuities, strict=True):
        if continuity.unfollowed and source.capture != source.path:
            recordings[source.capture].append(continuity)
    for capture, parents in recordings.items():
        pids, children = (
            files[capture or ""],
            {child for continuity in parents for child in continuity.unfollowed},
        )
        # In a PID namespace, a fork returns another number than the child's file has.
        renamed = len(children - pids) < len(pids - children)
        for continuity in parents:
            continuity.unfollowed = {
                child: line for child, line in continuity.unfollowed.items() if not (renamed or child in pids)
            }


def _continue_processes(parts: list[tuple[Continuity, list[Fragments]]]) -> None:
    """Renumbers the traces of a log's parts, given oldest first."""
    unused = iter(sorted({serial for _, part in parts for batch in part for serial in batch.serials}))
    live: dict[tuple[str, int], int] = {}
    boots: Counter[str] = Counter()
    last_stamps: dict[str, list[int]] = {}
    for continuity, part in parts:
        for host in continuity.first_stamps.keys() & last_stamps.keys():
            (serial, time), (last_serial, last_time) = continuity.first_stamps[host], last_stamps[host]
            boots[host] += is_behind(serial, last_serial) and time - last_time >= SHORTEST_REBOOT
        ended = {serial for batch in part for serial in batch.ended}
        processes = {
            old: (name, boots[name.rpartition("/")[0]] + (owner >> BOOT_SHIFT))
            for batch in part
            for old, name, owner in zip(batch.serials, batch.processes, batch.owners, strict=True)
        }
        renumbered = {}
        for old, process in sorted(processes.items()):
            renumbered[old] = live.pop(process) if process in live else next(unused)
            if old not in ended:
                live[process] = renumbered[old]
        for batch in part:
            batch.serials = [renumbered[old] for old in batch.serials]
        boots.update(continuity.reboots)
        last_stamps |= continuity.last_stamps
