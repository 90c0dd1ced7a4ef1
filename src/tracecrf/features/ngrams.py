"""The n-gram index: a trie of every 1- to n-gram seen in training, walked like an Aho-Corasick automaton."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tracecrf.errors import TracecrfError
from tracecrf.features import ngram_kernels as kernels
from tracecrf.features.history import per_call, tokenise
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.features.windows import distinct_windows
from tracecrf.traces import GAP, Traces

MAX_NGRAM = 64

CURSOR = np.dtype([("row", np.int32), ("reach", np.int32), ("skipped", np.int32)])
"""A process's last window, its length, and the incidental calls since. Zeros are a fresh start."""


@dataclass(frozen=True)
class Windows:
    """The window that ends at each call, as a row of a table with `2 * index.size` rows.

    A window that the index knows has its node as its row. Any other has `index.size` plus the node of its
    longest known suffix. Near the start of a trace, or after a gap, windows are shorter than n.
    A gap, and an incidental call that windows pass over, have row 0.
    """

    rows: NDArray[np.int32]
    offsets: NDArray[np.int64]
    rows_before: NDArray[np.int32]
    """Per trace, the row of the call before these; 0 at the start of a process."""

    def __len__(self) -> int:
        return len(self.offsets) - 1


@dataclass(frozen=True, eq=False)
class NgramIndex:
    """Node 0 is the empty n-gram, and node `i` is `parents[i]` followed by the call `tokens[i]`.

    Nodes are sorted by length and then by name, so the numbering depends on nothing but the set of n-grams.
    """

    vocabulary: Vocabulary
    parents: NDArray[np.int32]
    tokens: NDArray[np.int32]

    @classmethod
    def build(
        cls, traces: Traces, n: int, incidental: tuple[str, ...] = ()
    ) -> tuple["NgramIndex", NDArray[np.int32]]:
        """The index of these traces, and the node of the window at each of their calls."""
        if not 1 <= n <= MAX_NGRAM:
            raise TracecrfError(f"ngram must be from 1 to {MAX_NGRAM}, not {n}")
        vocabulary = Vocabulary(tuple(sorted(set(traces.vocabulary) - {GAP})), n, incidental)
        if vocabulary.padding >= 1 << 16:
            raise TracecrfError(f"there are more than {(1 << 16) - 2:,} different calls")
        tokens, offsets, kept = tokenise(traces, vocabulary)
        windows, nodes = distinct_windows(tokens, offsets, vocabulary)
        parents, last_tokens, node_of_window = _trie_of(windows, vocabulary.padding)
        kernels.translate(nodes, node_of_window)
        return cls(vocabulary, parents, last_tokens), per_call([nodes], kept, np.int32(0))

    @property
    def n(self) -> int:
        return self.vocabulary.ngram

    @property
    def size(self) -> int:
        return len(self.parents)

    @cached_property
    def _level_starts(self) -> list[int]:
        starts = [0, 1]
        for _ in range(self.n):
            starts.append(1 + int(np.searchsorted(self.parents[1:], starts[-1])))
        return starts

    def level(self, order: int) -> slice:
        """The nodes of the n-grams of this length."""
        return slice(*self._level_starts[order : order + 2])

    @cached_property
    def orders(self) -> NDArray[np.int32]:
        return np.repeat(np.arange(self.n + 1, dtype=np.int32), np.diff(self._level_starts))

    @cached_property
    def _keys(self) -> NDArray[np.int64]:
        return self.parents[1:].astype(np.int64) << 32 | self.tokens[1:]

    @cached_property
    def suffixes(self) -> NDArray[np.int32]:
        """Each n-gram without its first call."""
        suffixes = np.zeros(self.size, np.int32)
        for order in range(2, self.n + 1):
            level = self.level(order)
            keys = suffixes[self.parents[level]].astype(np.int64) << 32 | self.tokens[level]
            suffixes[level] = 1 + np.searchsorted(self._keys, keys)
        return suffixes

    def check(self) -> None:
        """Raises ValueError unless this is a whole index. The kernels rely on it, and check no bounds."""
        if not (
            1 <= self.n <= MAX_NGRAM
            and self.parents.dtype == self.tokens.dtype == np.int32
            and self.parents.shape == self.tokens.shape == (max(self.size, 1),)
            and (self.parents[1:] < np.arange(1, self.size)).all()
            and self.parents[0] == self.parents.min() == 0
            and self.tokens.min() >= 0
            and self.tokens[1:].max(initial=-1) < len(self.vocabulary.names)
            and (np.diff(self._keys) > 0).all()
            and self._level_starts[-1] == self.size
            and (self.suffixes[1:] < np.arange(1, self.size)).all()
            and (self.orders[self.suffixes[1:]] == self.orders[1:] - 1).all()
        ):
            raise ValueError("the n-gram index is inconsistent")

    def calls_of(self, node: int) -> list[str]:
        calls = []
        while node:
            calls.append(self.vocabulary.names[self.tokens[node]])
            node = self.parents[node]
        return calls[::-1]

    def longest_suffix(self, allowed: NDArray[np.bool_]) -> NDArray[np.int32]:
        """For each node, its longest suffix that is allowed, itself included; 0 if there is none."""
        longest = np.arange(self.size, dtype=np.int32)
        for order in range(1, self.n + 1):
            level = self.level(order)
            longest[level] = np.where(allowed[level], longest[level], longest[self.suffixes[level]])
        return longest

    def sum_into_suffixes(self, values: NDArray) -> NDArray[np.float64]:
        """Turns counts of windows into counts of the n-grams of every length that end them."""
        totals = values.astype(np.float64)
        for order in range(self.n, 0, -1):
            level = self.level(order)
            totals[: level.start] += np.bincount(self.suffixes[level], totals[level], level.start)
        return totals

    def sum_over_suffixes(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """For each n-gram, the sum of its own value and those of its suffixes. Node 0 is none of them."""
        totals = values.copy()
        for order in range(2, self.n + 1):
            level = self.level(order)
            totals[level] += totals.take(self.suffixes[level])
        return totals

    def restrict(self, used: NDArray[np.bool_]) -> tuple["NgramIndex", NDArray[np.int32]]:
        """The index that the used windows alone would give, and the row in it of each node of this one."""
        kept = used.copy()
        kept[0] = True
        for order in range(self.n, 0, -1):
            level = self.level(order)
            kept[self.suffixes[level][kept[level]]] = True
            kept[self.parents[level][kept[level]]] = True
        renumbered = np.cumsum(kept, dtype=np.int32) - 1
        known = self.tokens[self.level(1)][kept[self.level(1)]]
        index = NgramIndex(
            replace(self.vocabulary, names=tuple(self.vocabulary.names[token] for token in known)),
            renumbered[self.parents[kept]],
            np.searchsorted(known, self.tokens[kept]).astype(np.int32),
        )
        return index, renumbered[self.longest_suffix(kept)] + np.int32(index.size) * ~kept

    @cached_property
    def _table(self) -> NDArray[np.int64]:
        return kernels.hash_table(self.parents, self.tokens, self.suffixes, self.orders, self.n)

    def windows(self, traces: Traces, cursors: NDArray | None = None) -> Windows:
        """Looks up every window. With `cursors`, one per trace, it goes on from them and moves them."""
        cursors = np.zeros(len(traces), CURSOR) if cursors is None else cursors
        rows_before = cursors["row"].copy()
        token_of_call = self.vocabulary.kernel_tokens(traces.vocabulary)
        rows = np.empty(len(traces.calls), np.int32)
        automaton = (self._table, self.suffixes, self.orders, self.n, self.vocabulary.longest_skip)
        kernels.locate(traces.calls, traces.offsets, token_of_call, *automaton, cursors, rows)
        return Windows(rows, traces.offsets, rows_before)

    def rows_of(self, windows: NDArray[np.int32]) -> NDArray[np.int32]:
        """The rows of windows that are given as their tokens, padded in front."""
        tokens, ends = kernels.overlap(windows, self.vocabulary.padding)
        rows, lanes = np.empty(len(tokens), np.int32), np.zeros((4, kernels.LANES), np.int64)
        automaton = self._table, self.suffixes, self.n
        kernels.locate_in_lanes(tokens, self.vocabulary.padding, *automaton, lanes, rows)
        return rows[ends]

    def nodes_of(self, rows: NDArray[np.int32]) -> NDArray[np.int32]:
        """Each window's longest known suffix."""
        return rows - np.int32(self.size) * (rows >= self.size)

    def windows_of(self, nodes: NDArray[np.int32]) -> NDArray[np.int32]:
        """The tokens of some nodes, padded in front to whole windows."""
        windows = np.empty((len(nodes), self.n), np.int32)
        for place in reversed(range(self.n)):
            windows[:, place] = np.where(nodes, self.tokens[nodes], self.vocabulary.padding)
            nodes = self.parents[nodes]
        return windows


def _trie_of(windows: NDArray[np.int32], padding: int) -> tuple[NDArray[np.int32], ...]:
    """The parent and token of each suffix of the windows, and each window's node.

    An n-gram's key is its first token and its suffix's node, so that the order of keys is that of names.
    """
    nodes, parents, tokens = np.zeros(len(windows), np.int32), np.zeros(1, np.int64), np.zeros(1, np.int64)
    shorter = np.zeros(0, np.int64)
    for column in windows.T[::-1]:
        is_filled = column != padding
        keys = column[is_filled].astype(np.int64) << 32 | nodes[is_filled]
        keys, places = np.unique(keys, return_inverse=True)
        nodes[is_filled] = len(parents) + places
        firsts, suffixes = np.divmod(keys, 1 << 32)
        # Its parent has the same first token, and its suffix's parent. A single call's is the root.
        places = np.searchsorted(shorter, firsts << 32 | parents[suffixes])
        parents = np.append(parents, np.where(suffixes, len(parents) - len(shorter) + places, 0))
        tokens, shorter = np.append(tokens, np.where(suffixes, tokens[suffixes], firsts)), keys
    return parents.astype(np.int32), tokens.astype(np.int32), nodes
