"""The loops behind the n-gram index.

The trie's edges live in an open-addressing hash table. An entry holds the key `context << 32 | token` and
the value `next context << 32 | node`, where a context is a node shorter than n. A value of 0 is a free slot.
A run of one call asks for the same key again and again, so the loops remember the last.
"""

import numpy as np
from numpy.typing import NDArray

from tracecrf.jit import kernel

GAP_TOKEN = -1
"""A token below it is that of an incidental call, `t`, written as `GAP_TOKEN - 1 - t`."""
_LOW = 0xFFFFFFFF
"""Masking with it also widens a 32-bit value, as shifts need."""
LANES, _CACHED_SLOTS = 32, 1 << 15


@kernel(inline="always")
def _home(table: NDArray, key: int) -> np.uint64:
    return (np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(33)) & np.uint64(len(table) - 1)


@kernel(inline="always")
def _slot(table: NDArray, key: int) -> np.uint64:
    slot, mask = _home(table, key), np.uint64(len(table) - 1)
    while table[slot, 0] != key and table[slot, 1]:
        slot = (slot + np.uint64(1)) & mask
    return slot


@kernel(inline="always")
def token_at(token: int, skipped: int, longest_skip: int) -> tuple[int, int]:
    """Counts the incidental calls in a row. Past `longest_skip`, they get their tokens like any other."""
    if token >= GAP_TOKEN:
        return token, 0
    return (token, skipped + 1) if skipped < longest_skip else (GAP_TOKEN - 1 - token, skipped)


@kernel
def _fill(table: NDArray, parents: NDArray, tokens: NDArray, contexts: NDArray) -> None:
    for node in range(1, len(parents)):
        key = np.int64(parents[node]) << 32 | tokens[node]
        slot = _slot(table, key)
        table[slot, 0], table[slot, 1] = key, np.int64(contexts[node]) << 32 | node


def hash_table(parents: NDArray, tokens: NDArray, suffixes: NDArray, orders: NDArray, n: int) -> NDArray:
    # A small index gets a sparse table: it stays in cache, and collisions are mispredicted branches.
    table = np.zeros((max(1 << (2 * len(parents) - 1).bit_length(), 1 << 14), 2), np.int64)
    contexts = np.where(orders < n, np.arange(len(parents), dtype=np.int32), suffixes)
    _fill(table, parents, tokens, contexts)
    return table


@kernel(allocates=False)
def locate(
    calls: NDArray,
    offsets: NDArray,
    token_of_call: NDArray,
    table: NDArray,
    suffixes: NDArray,
    orders: NDArray,
    n: int,
    longest_skip: int,
    cursors: NDArray,
    rows: NDArray,
) -> None:
    size, key, found = len(suffixes), -1, 0
    for trace in range(len(offsets) - 1):
        row, reach = cursors[trace].row & _LOW, cursors[trace].reach & _LOW
        node, skipped = row % size, cursors[trace].skipped & _LOW
        order = orders[node] & _LOW
        context = suffixes[node] & _LOW if order == n else node
        for position in range(np.uint64(offsets[trace]), np.uint64(offsets[trace + 1])):
            token, skipped = token_at(token_of_call[calls[position]], skipped, longest_skip)
            if token < GAP_TOKEN:
                rows[position] = 0
                continue
            if token == GAP_TOKEN:
                row = context = order = reach = 0
            else:
                order = min(order + 1, n)
                reach = min(reach + 1, n)
                if key != context << 32 | token:
                    key = context << 32 | token
                    found = table[_slot(table, key), 1]
                context, order, row = _follow(table, suffixes, found, context, token, order, reach)
            rows[position] = row
        cursors[trace].row, cursors[trace].reach, cursors[trace].skipped = row, reach, skipped


@kernel(inline="always")
def _follow(
    table: NDArray, suffixes: NDArray, value: int, context: int, token: int, order: int, reach: int
) -> tuple[int, int, int]:
    """The next context, order and row. `value` is the table's for the context and token, if it has one."""
    while not value:
        order -= 1
        if not context:
            break
        context = suffixes[context] & _LOW
        value = table[_slot(table, context << 32 | token), 1]
    return value >> 32, order, (value & _LOW) + (len(suffixes) if order < reach else 0)


@kernel(allocates=False)
def locate_in_lanes(
    tokens: NDArray, padding: int, table: NDArray, suffixes: NDArray, n: int, lanes: NDArray, rows: NDArray
) -> int:
    """`locate` for one run of tokens. Each step waits for memory, so several parts of it take turns.

    The result means nothing: it keeps the compiler from dropping the reads that fetch each turn's slots.
    """
    length, fetched = -(-len(tokens) // LANES), 0
    contexts, orders, reaches, turn = lanes[0], lanes[1], lanes[2], lanes[3]
    for step in range(1 - n, length):
        for lane in range(LANES):
            position = lane * length + step
            turn[lane] = tokens[position] if 0 <= position < len(tokens) else padding
        for lane in range(LANES if len(table) > _CACHED_SLOTS else 0):
            fetched ^= table[_home(table, contexts[lane] << 32 | turn[lane]), 1]
            fetched ^= table[_home(table, (suffixes[contexts[lane]] & _LOW) << 32 | turn[lane]), 1]
        for lane in range(LANES):
            context, token, order, reach, row = contexts[lane], turn[lane], 0, 0, 0
            if token != padding:
                value, reach = table[_slot(table, context << 32 | token), 1], min(reaches[lane] + 1, n)
                context, order, row = _follow(
                    table, suffixes, value, context, token, min(orders[lane] + 1, n), reach
                )
            contexts[lane], orders[lane], reaches[lane] = context if reach else 0, order, reach
            if step >= 0 and lane * length + step < len(tokens):
                rows[lane * length + step] = row
    return fetched


@kernel
def overlap(windows: NDArray, padding: int) -> tuple[NDArray, NDArray]:
    """One run of tokens that holds the windows, and where each ends. Neighbours share what they can."""
    n, written = windows.shape[1], 0
    tokens, ends = np.empty(len(windows) * (n + 1), np.uint16), np.empty(len(windows), np.int64)
    for window in range(len(windows)):
        differs = 0 if window else 1
        for place in range(n - 1 if window else 0):
            differs |= windows[np.uint64(window), place] ^ windows[np.uint64(window - 1), place + 1]
        if differs:
            tokens[written] = padding
            for place in range(n - 1):
                tokens[np.uint64(written + 1 + place)] = windows[window, place]
            written += n
        tokens[np.uint64(written)], ends[window] = windows[window, n - 1], written
        written += 1
    return tokens[:written], ends


@kernel
def known_suffixes(nodes: NDArray, suffixes: NDArray, orders: NDArray, table: NDArray) -> None:
    for window in range(len(nodes)):
        node = np.uint32(nodes[window])
        for place in range(orders[node] - 1, -1, -1):
            table[window, np.uint64(place)] = node
            node = np.uint32(suffixes[node])


def renumber(ids: NDArray[np.int32], size: int) -> NDArray[np.int64]:
    """Numbers the ids that occur from 0, in place, and gives their old numbers."""
    used = np.zeros(size, bool)
    _mark(ids, used)
    translate(ids, np.cumsum(used, dtype=np.int32) - 1)
    return np.flatnonzero(used)


@kernel
def _mark(values: NDArray, used: NDArray) -> None:
    for value in values:
        used[np.uint32(value)] = True


@kernel
def translate(values: NDArray, table: NDArray) -> None:
    for position in range(len(values)):
        values[position] = table[np.uint32(values[position])]


@kernel
def count_windows(rows: NDArray, offsets: NDArray, width: int) -> tuple[NDArray, NDArray, NDArray]:
    """How often each trace holds each row, as the `(data, indices, indptr)` of a CSR matrix.

    Within a trace, rows come in order of first appearance.
    """
    counts, columns = np.empty(len(rows), np.int32), np.empty(len(rows), np.int32)
    starts = np.zeros(len(offsets), np.int64)
    tally = np.zeros(width, np.int32)
    filled = 0
    for trace in range(len(offsets) - 1):
        for position in range(np.uint64(offsets[trace]), np.uint64(offsets[trace + 1])):
            row = np.uint32(rows[position])
            if not tally[row]:
                columns[filled] = row
                filled += 1
            tally[row] += 1
        for entry in range(starts[trace], filled):
            counts[entry] = tally[columns[entry]]
            tally[columns[entry]] = 0
        starts[trace + 1] = filled
    return counts[:filled].copy(), columns[:filled].copy(), starts


@kernel
def count_groups(
    columns: NDArray, starts: NDArray, traces: NDArray, groups: NDArray, suffixes: NDArray
) -> NDArray:
    """In how many groups each n-gram occurs. `traces` are rows of a CSR matrix, with each group together."""
    totals = np.zeros(len(suffixes), np.int32)
    last_group = np.full(len(suffixes), -1)
    for place in range(len(traces)):
        trace, group = traces[place], groups[place]
        for entry in range(starts[trace], starts[trace + 1]):
            node = columns[entry]
            while node and last_group[node] != group:
                last_group[node] = group
                totals[node] += 1
                node = suffixes[node]
    return totals
