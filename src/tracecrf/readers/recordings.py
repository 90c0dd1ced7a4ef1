"""Finds the files that are parts of one recording: those of `strace -ff`, and rotated audit logs."""

import re
from collections import defaultdict
from dataclasses import replace

from tracecrf.readers.assembly import Batch
from tracecrf.traces import Source

PART = re.compile(r"(.*?)(?:\.(\d{1,7})|[-.](\d{8,10}|\d{4}-\d\d-\d\d))?(?:\.(?:gz|bz2|xz))?", re.DOTALL)


def link_recordings(sources: list[Source], batches: list[Batch]) -> None:
    """Gives the parts one capture, and joins the processes that run on from part to part. Works in place."""
    parts: dict[tuple[str, str], list[tuple[str, str, int]]] = defaultdict(list)
    for index, source in enumerate(sources):
        if source.kind in ("strace", "audit") and (match := PART.fullmatch(source.path)):
            stem, number, date = match.groups("")
            parts[source.kind, stem].append((number, date, index))
    if not parts:
        return
    by_source: list[list[Batch]] = [[] for _ in sources]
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
                _continue_processes([by_source[index] for index in members])
        for index in members:
            sources[index] = replace(sources[index], capture=stem)
    batches[:] = [batch for index in order for batch in by_source[index]]


def _name_processes(files: list[tuple[str, str, int]], by_source: list[list[Batch]]) -> list[int]:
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


def _continue_processes(parts: list[list[Batch]]) -> None:
    """Renumbers the traces of a log's parts, given oldest first."""
    unused = iter(sorted({serial for part in parts for batch in part for serial in batch.serials}))
    live: dict[str, int] = {}
    for part in parts:
        ended = {serial for batch in part for serial in batch.ended}
        names = {
            old: name for batch in part for old, name in zip(batch.serials, batch.processes, strict=True)
        }
        renumbered = {}
        for old, name in sorted(names.items()):
            renumbered[old] = live.pop(name) if name in live else next(unused)
            if old not in ended:
                live[name] = renumbered[old]
        for batch in part:
            batch.serials = [renumbered[old] for old in batch.serials]
