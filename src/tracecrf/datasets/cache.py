"""Parsed data sets, kept in memory and on disk. An entry that is stale or damaged is ignored."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from isal.isal_zlib import crc32

from tracecrf.atomic import write_atomically
from tracecrf.datasets.folders import cache_folder
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.recipes import Recipe
from tracecrf.errors import TracecrfError
from tracecrf.hashing import hash_code, hash_file, hash_values
from tracecrf.readers.files.finding import list_files
from tracecrf.traces import Object, Process, Skipped, Source, Traces

_TRACE_ARRAYS = ("calls", "offsets", "source_ids", "errors", "objects")
_LABEL_ARRAYS = ("labels", "groups", "captures", "given_test")
_CHECKSUM_BYTES = 4

_latest: dict[str, LabelledTraces] = {}
"""The last data set used, for the next job of a sweep."""


def cached(recipe: Recipe, arguments: bool) -> LabelledTraces:
    key = _key(recipe, arguments)
    if key is None:
        return _parse(recipe, arguments)
    if key in _latest:
        return _latest[key]
    _latest.clear()
    # Named by what was asked for, so that a fresh entry replaces a stale one, or one that holds objects.
    request = hash_values(asdict(recipe), [Path(path).absolute() for path in recipe.paths])
    path = cache_folder() / "parsed" / f"{request[:32]}.traces"
    data = _load(path, key)
    if data is None:
        data = _parse(recipe, arguments)
        if _key(recipe, arguments) != key:  # A file changed while it was read.
            return data
        with suppress(OSError, TracecrfError):
            path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(0o700, exist_ok=True)
            path.parent.chmod(0o700)
            _store(path, key, data)
    _latest[key] = data
    return data


def _parse(recipe: Recipe, arguments: bool) -> LabelledTraces:
    from tracecrf.datasets.labelling import read_labelled

    return read_labelled(recipe, arguments)


def _key(recipe: Recipe, arguments: bool) -> str | None:
    """A hash of all that the parsed data depends on; None for input that can be read only once."""
    files = [list_files(*part.paths) for part in recipe.parts]
    paths = sorted({path for listed in files for path in listed})
    if not all(path.is_file() for path in paths):
        return None
    return hash_values(
        asdict(recipe), arguments, files, [hash_file(path) for path in paths], _parser_version()
    )


@cache
def _parser_version() -> tuple[str, str]:
    code = hash_code(
        "*.py", "readers/**/*.py", "datasets/cache.py", "datasets/label*.py", "datasets/grouping.py"
    )
    return code, version("system-calls")


def _checksum(key: str, content: bytes) -> bytes:
    """Starts from the key, so that one comparison finds both a stale entry and a damaged one."""
    return crc32(content, crc32(key.encode())).to_bytes(_CHECKSUM_BYTES)


def _store(path: Path, key: str, data: LabelledTraces) -> None:
    traces = data.traces
    text = {
        "key": key,
        "digest": data.digest,
        "vocabulary": traces.vocabulary,
        "error_names": traces.error_names,
        "processes": list(traces.processes),
        "kinds": None if traces.kinds is None else list(traces.kinds),
        "object_table": traces.object_table,
        "process_table": None if traces.process_table is None else _flatten(traces.process_table),
        "sources": [vars(source) for source in traces.sources],
        "skipped": [vars(skipped) for skipped in traces.skipped],
    }
    arrays = {name: getattr(traces, name) for name in (*_TRACE_ARRAYS, "sequence_ids")}
    arrays |= {name: getattr(data, name) for name in _LABEL_ARRAYS}
    arrays["text"] = np.frombuffer(json.dumps(text).encode(), np.uint8)
    content = safetensors.numpy.save(
        {name: np.ascontiguousarray(array) for name, array in arrays.items() if array is not None}
    )
    write_atomically(path, _checksum(key, content) + content, private=True)


def _load(path: Path, key: str) -> LabelledTraces | None:
    try:
        with path.open("rb", buffering=0) as file:
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _checksum(key, content):
        return None
    arrays: dict[str, Any] = {"errors": None, "objects": None} | safetensors.numpy.load(content)
    text = json.loads(arrays["text"].tobytes())
    if text["key"] != key:
        return None
    traces = Traces(
        **{name: arrays[name] for name in _TRACE_ARRAYS},
        vocabulary=tuple(text["vocabulary"]),
        error_names=tuple(text["error_names"]),
        processes=text["processes"],
        kinds=text["kinds"],
        object_table=tuple(map(Object._make, text["object_table"])),
        process_table=text["process_table"] and _unflatten(*text["process_table"]),
        sources=tuple(Source(**_with_tuples(fields)) for fields in text["sources"]),
        skipped=tuple(Skipped(**_with_tuples(fields)) for fields in text["skipped"]),
    )
    vars(traces)["sequence_ids"] = arrays["sequence_ids"]  # Fills the cached property.
    return LabelledTraces(traces, **{name: arrays[name] for name in _LABEL_ARRAYS}, digest=text["digest"])


def _flatten(table: Sequence[Process]) -> tuple[list[int], list[tuple[Any, ...]]]:
    """Each trace's row, counted from 1, and the rows of all processes, which end with their parent's."""
    rows: dict[tuple[Any, ...], int] = {}

    def number(process: Process | None) -> int:
        if process is None:
            return 0
        traits = process.workload, process.is_thread, process.is_launch
        row = process.pid, process.program, process.user, *traits, number(process.parent)
        return rows.setdefault(row, len(rows) + 1)

    return list(map(number, table)), list(rows)


def _unflatten(numbers: list[int], rows: list[tuple[Any, ...]]) -> list[Process]:
    processes: list[Process] = []
    for pid, program, user, *traits, parent in rows:
        processes.append(Process(pid, program, user, processes[parent - 1] if parent else None, *traits))
    return [processes[number - 1] for number in numbers]


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
