"""The kind of each attack, where the data names it."""

import re
from collections.abc import Sequence
from os.path import commonpath, realpath
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from tracecrf.errors import TracecrfError
from tracecrf.traces import Traces

_MOST_FOLDERS = 50
_RUN_NUMBER = re.compile(r"(?<=[A-Za-z])_?\d{1,3}$")
_NO_KIND = re.compile(r"[\W\d_]*|.*\.(zip|tar|tgz|gz|bz2|xz|zst)", re.IGNORECASE)


def attack_kinds(
    traces: Traces, intrusive: NDArray[np.bool_], is_test: NDArray[np.bool_], pattern: re.Pattern[str] | None
) -> NDArray[np.object_]:
    """The names come from a `pattern` over paths, or else from a table's labels, or else from folders."""
    kinds = np.full(len(intrusive), "", object)
    if not pattern and traces.kinds is not None:
        kinds[intrusive] = np.array(traces.kinds, object)[intrusive]
        return kinds
    # The folders that set test data apart from training data name no kind.
    for part in [intrusive] if pattern else [intrusive & is_test, intrusive & ~is_test]:
        sources, source_of_trace = np.unique(traces.source_ids[part], return_inverse=True)
        if paths := [traces.sources[source].path for source in sources]:
            names = _by_pattern(paths, pattern) if pattern else _by_folder(paths)
            kinds[part] = np.array(names, object)[source_of_trace]
    return kinds


def _by_pattern(paths: Sequence[str], pattern: re.Pattern[str]) -> list[str]:
    if not any(matches := list(map(pattern.search, paths))):
        raise TracecrfError("data.kind_pattern matches no file of intrusions")
    return [match[match.lastindex or 0] if match else "" for match in matches]


def _by_folder(paths: Sequence[str]) -> list[str]:
    """The first folder in which the paths differ, as with `attack/SSH` or `attack/Adduser_2`."""
    parents = [PurePath(path).parent for path in paths]
    folders = {parent: PurePath(realpath(parent)) for parent in set(parents)}
    shared = len(PurePath(commonpath(list(folders.values()))).parts)
    own = ["".join(folders[parent].parts[shared : shared + 1]) for parent in parents]
    names = ["" if _NO_KIND.fullmatch(name) else _RUN_NUMBER.sub("", name) for name in own]
    return names if 2 <= len(set(names) - {""}) <= _MOST_FOLDERS else [""] * len(paths)
