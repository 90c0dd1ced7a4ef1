"""Tokens for what calls touch: a call with its action, object, error, program and previous object."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from posixpath import dirname
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tracecrf.features.ngram_kernels import renumber
from tracecrf.jit import kernel
from tracecrf.traces import Traces

OBJECT_STATE = np.dtype([("previous", np.uint64), ("program", np.uint64)])
"""The hashes of a process's last object and of its program. Zeros are a fresh start."""

_FIELDS = ("action", "error", "name", "folder", "program", "pair")
_LEVELS = (6, 4, 2)
"""A token has all fields or, if that one is rare, only the first few."""
_MOST_TOKENS = 1 << 14
_NUMBERED = re.compile(r"[0-9a-f]*[0-9][0-9a-f]*")
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class ObjectVocabulary:
    """Holds only hashes, and only of what two groups of training traces have, so a one-off teaches nothing.

    An object that is not known goes by its name with the numbers folded, or else by its folder. Its tokens
    follow those of bare calls, which a call keeps if nothing more is known of it.
    """

    names: NDArray[np.uint64]
    keys: NDArray[np.uint64]
    """Sorted. Token `first + i` has key `i`."""
    calls: NDArray[np.int32]
    """The bare call of every token, those of bare calls too."""
    fields: NDArray[np.int32]
    """Tokens by fields: a number for each value of a field, or 0 for none."""

    @classmethod
    def learn(cls, traces: Traces, tokens: NDArray, kept: NDArray, first: int, groups: NDArray) -> Self:
        """`groups` has each trace's lowest and highest group, and `first` is the number of bare tokens."""
        groups = np.repeat(groups, traces.lengths, axis=0)
        used, forms = _forms(traces)
        names = _shared(forms[used, 1:].ravel(), groups.repeat(3, axis=0))[0]
        values = _fields(traces, names, np.zeros(len(traces), OBJECT_STATE))[kept]
        is_call, keys, calls, fields, counts = tokens < first - 1, [], [], [], []  # The last is for gaps.
        for level, level_keys in zip(_LEVELS, _keys(tokens, values), strict=True):
            shared, places, frequencies = _shared(level_keys[is_call], groups[kept][is_call])
            keys.append(shared)
            calls.append(tokens[is_call][places])
            fields.append(values[is_call][places] * (np.arange(len(_FIELDS)) < level))
            counts.append(frequencies)
        chosen = np.argsort(-np.concatenate(counts), kind="stable")[: min(_MOST_TOKENS, (1 << 16) - first)]
        chosen = chosen[np.argsort(np.concatenate(keys)[chosen])]
        table = np.vstack([np.zeros((first, len(_FIELDS)), np.uint64), np.vstack(fields)[chosen]])
        by_field = np.where(table, _mixed(table, np.arange(len(_FIELDS), dtype=np.uint64)), 0)
        numbers = np.unique(by_field, return_inverse=True)[1].reshape(table.shape).astype(np.int32)
        bare = np.append(np.arange(first), np.concatenate(calls)[chosen]).astype(np.int32)
        return cls(names, np.concatenate(keys)[chosen], bare, numbers)

    @classmethod
    def from_saved(cls, features: Mapping[str, NDArray], first: int) -> Self | None:
        if "objects.keys" not in features:
            return None
        loaded = cls(*(features[f"objects.{name}"] for name in cls.__annotations__))
        size = first + len(loaded.keys)
        if not (
            size <= 1 << 16
            and (loaded.calls.shape, loaded.fields.shape) == ((size,), (size, len(_FIELDS)))
            and 0 <= loaded.calls.min() <= loaded.calls.max() < first
            and 0 <= loaded.fields.min() <= loaded.fields.max() <= loaded.fields.size
        ):
            raise ValueError("the tokens of objects are inconsistent")
        return loaded

    def saved(self) -> dict[str, NDArray]:
        return {f"objects.{name}": array for name, array in vars(self).items()}

    @property
    def values(self) -> int:
        """How many numbers the fields have."""
        return int(self.fields.max()) + 1

    def tokens(
        self, traces: Traces, bare: NDArray, kept: NDArray, states: NDArray | None
    ) -> NDArray[np.uint16]:
        """From the bare tokens of the `kept` calls. Each process's state is moved on."""
        if traces.objects is None or not len(self.keys):
            return bare
        values = _fields(
            traces, self.names, np.zeros(len(traces), OBJECT_STATE) if states is None else states
        )
        tokens, left = bare.copy(), np.arange(len(bare))
        for keys in _keys(bare, values if kept.all() else values[kept]):
            places = np.searchsorted(self.keys, keys[left]).clip(max=len(self.keys) - 1)
            is_known = self.keys[places] == keys[left]
            tokens[left[is_known]] = len(self.calls) - len(self.keys) + places[is_known]
            left = left[~is_known]
        return tokens


@lru_cache(1 << 12)
def _hash(text: str) -> int:
    content = text.encode(errors="surrogatepass")
    return int.from_bytes(blake2b(content, digest_size=8).digest()) if text else 0


def _hashes(texts: Iterable[str]) -> NDArray[np.uint64]:
    return np.fromiter(map(_hash, texts), np.uint64)


@kernel
def _mixed(hashes: NDArray[np.uint64], others: NDArray[np.uint64]) -> NDArray[np.uint64]:
    mixed = (hashes ^ hashes >> np.uint64(29)) * _MIXER + others
    return (mixed ^ mixed >> np.uint64(32)) * _MIXER


def _forms(traces: Traces) -> tuple[NDArray[np.int32], NDArray[np.uint64]]:
    """Each call's row in a table of the hashes of its object's forms."""
    assert traces.objects is not None
    rows = traces.objects.astype(np.int32)
    used = map(traces.object_table.__getitem__, renumber(rows, len(traces.object_table)).tolist())
    return rows, np.array([_forms_of(*each[:2]) for each in used], np.uint64).reshape(-1, 4)


@lru_cache(1 << 16)
def _forms_of(action: str, name: str) -> tuple[int, ...]:
    """The action, the name, the name with its numbers folded, and the folder."""
    folded = _NUMBERED.sub("#", name)
    return tuple(map(_hash, (action, name, folded, f"{dirname(folded)}/" if "/" in name else "")))


def _fields(traces: Traces, names: NDArray[np.uint64], states: NDArray) -> NDArray[np.uint64]:
    """Calls by fields, as hashes."""
    rows, forms = _forms(traces)
    action, exact, folded, folder = forms.T
    is_known = np.isin(forms, names)
    folder = folder * is_known[:, 3]
    name = np.select([is_known[:, 1], is_known[:, 2]], [exact, folded], folder)
    errors = np.zeros(len(rows), np.uint16) if traces.errors is None else traces.errors
    moved = states.copy()
    if traces.process_table is not None:
        given = _hashes(process.program for process in traces.process_table)
        moved["program"] = np.where(moved["program"], moved["program"], given)
    runs = exact[rows] * ((action[rows] == _hash("run")) & (errors == 0))
    marks = np.where(action, _mixed(action, name), 0)[rows]
    previous, programs = _follow(moved, marks, runs, traces.offsets)
    states[:] = moved
    pairs = np.where(marks, _mixed(previous, marks), 0)
    columns = action[rows], _hashes(traces.error_names)[errors], name[rows], folder[rows], programs, pairs
    return np.array(columns).T


def _keys(bare: NDArray, values: NDArray[np.uint64]) -> list[NDArray[np.uint64]]:
    """Of each call's token, at each level."""
    keys = [bare.astype(np.uint64) + np.uint64(1)]
    for column in values.T:
        keys.append(_mixed(keys[-1], column))
    return [keys[level] for level in _LEVELS]


def _shared(hashes: NDArray[np.uint64], groups: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Those that are in two groups or more, a place where each is, and how often each occurs."""
    distinct, places, numbers, counts = np.unique(hashes, True, True, True)
    differs = (groups != groups[places[numbers], :1]).any(axis=1)
    is_shared = (np.bincount(numbers, differs, len(distinct)) > 0) & (distinct != 0)
    return distinct[is_shared], places[is_shared], counts[is_shared]


@kernel
def _follow(states: NDArray, marks: NDArray, runs: NDArray, offsets: NDArray) -> tuple[NDArray, NDArray]:
    """Before each call: the process's last object, and its program."""
    previous, programs = np.empty_like(marks), np.empty_like(marks)
    for trace in range(len(states)):
        state = states[trace]
        for call in range(offsets[trace], offsets[trace + 1]):
            previous[call], programs[call] = state.previous, state.program
            if marks[call]:
                state.previous = marks[call]
            if runs[call]:
                state.program = runs[call]
    return previous, programs
