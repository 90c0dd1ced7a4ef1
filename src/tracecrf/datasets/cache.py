"""Parsed data sets, kept in memory and on disk. An entry that is stale or damaged is ignored."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from isal.isal_zlib import crc32
from pydantic import BaseModel

from tracecrf.atomic import write_atomically
from tracecrf.datasets.attack_times import files_beside
from tracecrf.datasets.downloads import cache_folder
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.labelling import read_labelled
from tracecrf.datasets.options import DataOptions
from tracecrf.errors import TracecrfError
from tracecrf.hashing import hash_code, hash_file, hash_values
from tracecrf.readers.files.finding import list_files
from tracecrf.traces import Object, Process, Skipped, Source, Traces

_latest: dict[tuple[Path, str], LabelledTraces] = {}
"""The last data set used, for the next job of a sweep."""


class _Text(BaseModel, defer_build=True):
    """The fields of `Traces` that are no arrays."""

    vocabulary: tuple[str, ...]
    error_names: tuple[str, ...]
    processes: list[str]
    kinds: list[str] | None
    object_table: tuple[Object, ...]
    sources: tuple[Source, ...]
    skipped: tuple[Skipped, ...]
    process_table: list[Process] | None
    """Each process and ancestor once, without its parent; see `_flatten`."""


def cached(options: DataOptions, arguments: bool) -> LabelledTraces:
    if (key := _key(options, arguments)) is None:
        return read_labelled(options, arguments)
    # Named by what was asked for, so that a fresh entry replaces a stale one, or one that holds objects.
    request = hash_values(options.model_dump(), Path.cwd())
    path = cache_folder() / "parsed" / f"{request[:32]}.traces"
    if (path, key) in _latest:
        return _latest[path, key]
    _latest.clear()
    if (data := _load(path, key)) is None:
        data = read_labelled(options, arguments)
        if _key(options, arguments) != key:  # A file changed while it was read.
            return data
        with suppress(OSError, TracecrfError):
            path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(0o700, exist_ok=True)
            path.parent.chmod(0o700)
            _store(path, key, data)
    _latest[path, key] = data
    return data


def _key(options: DataOptions, arguments: bool) -> str | None:
    """A hash of all that the parsed data depends on; None for input that can be read only once."""
    files = {role: list_files(*paths) for role, paths in options.paths.items()}
    paths = {path for listed in files.values() for path in listed}
    if not all(path.is_file() for path in paths):
        return None
    beside = {Path(name) for path in paths for name in files_beside(str(path))}
    contents = {str(path): hash_file(path) for path in paths | set(filter(os.path.isfile, beside))}
    code = hash_code("*.py", "readers/**/*.py", "datasets/*.py"), version("system-calls")
    return hash_values(options.model_dump(), arguments, files, contents, code)


def _first_line(key: str, content: bytes) -> bytes:
    """An entry starts with this, so that one comparison finds both a stale entry and a damaged one."""
    return f"{key} {crc32(content):08x}\n".encode()


def _store(path: Path, key: str, data: LabelledTraces) -> None:
    traces = data.traces
    table, parents, rows = _flatten(traces.process_table or ())
    text = _Text.model_validate(vars(traces) | {"process_table": traces.process_table and table})
    arrays = {"parents": np.array(parents, np.int64), "rows": np.array(rows, np.int64)}
    arrays["text"] = np.frombuffer(json.dumps(text.model_dump()).encode(), np.uint8)  # Paths may be no UTF-8.
    for prefix, holder in (("traces.", traces), ("data.", data)):
        arrays |= {prefix + name: each for name, each in vars(holder).items() if isinstance(each, np.ndarray)}
    arrays["digest"] = np.frombuffer(data.digest.encode(), np.uint8)
    content = safetensors.numpy.save({name: np.ascontiguousarray(each) for name, each in arrays.items()})
    write_atomically(path, _first_line(key, content) + content, private=True)


def _load(path: Path, key: str) -> LabelledTraces | None:
    try:
        with path.open("rb", buffering=0) as file:
            first_line, content = file.readline(len(key) + 10), file.read()
    except OSError:
        return None
    if first_line != _first_line(key, content):
        return None
    arrays = safetensors.numpy.load(content)
    text = dict(_Text.model_validate(json.loads(arrays["text"].tobytes())))
    if table := text["process_table"]:
        for row, parent in enumerate(arrays["parents"].tolist()):
            table[row] = table[row] if parent < 0 else replace(table[row], parent=table[parent])
        text["process_table"] = [table[row] for row in arrays["rows"].tolist()]

    def fields(prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): each for name, each in arrays.items() if name.startswith(prefix)}

    columns = fields("traces.")
    known = {name: columns.pop(name) for name in columns.keys() & {"sequence_ids"}}
    traces = Traces(**columns, **text)
    vars(traces).update(known)  # Fills the cached property.
    return LabelledTraces(traces, **fields("data."), digest=arrays["digest"].tobytes().decode())


def _flatten(processes: Sequence[Process]) -> tuple[list[Process], list[int], list[int]]:
    """A table with parents before their children, each row's parent or -1, and each process's row."""
    table, parents, row_of = list[Process](), list[int](), {id(None): -1}
    for process in processes:
        unseen: list[Process] = []
        ancestor: Process | None = process
        while ancestor and id(ancestor) not in row_of:
            unseen.append(ancestor)
            ancestor = ancestor.parent
        for each in reversed(unseen):
            row_of[id(each)] = len(table)
            table.append(replace(each, parent=None))
            parents.append(row_of[id(each.parent)])
    return table, parents, [row_of[id(process)] for process in processes]
