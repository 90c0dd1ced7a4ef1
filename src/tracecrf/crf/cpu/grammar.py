"""Finds the stretches that sequences repeat, so that each stretch's matrix product is computed once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracecrf.jit import kernel

# Bounds the memory and time spent on input that never repeats.
MOST_RULES = 2**20
# A rule costs about as much as this many steps along a sequence.
FEWEST_USES = 4
# Pairing stops once this share of a round's pairs is new: longer stretches would hardly ever repeat.
MOST_NOVELTY = 0.7

_MIXER = np.uint64(0x9E3779B97F4A7C15)
Ints = NDArray[np.int32]
Longs = NDArray[np.int64]


class Grammar(NamedTuple):
    """A straight-line grammar. Symbols from 0 up are rows, and symbol `~r` is the pair `rules[r]`.

    A rule refers to earlier rules only, and the first symbol of a sequence is always a row.
    """

    symbols: NDArray[np.int32]
    offsets: NDArray[np.int64]
    rules: NDArray[np.int32]


def compress(rows: NDArray[np.int32], offsets: NDArray[np.int64]) -> Grammar:
    capacity = min(len(rows) + 1, MOST_RULES)
    rules = np.empty((capacity, 2), np.int32)
    slots = np.zeros(2 << (capacity - 1).bit_length(), np.int32)
    source, symbols, offsets, count = rows, np.empty_like(rows), offsets.copy(), 0
    while True:
        length, known = int(offsets[-1]), count
        count = _pair(source, symbols, offsets, rules, count, slots)
        source, pairs = symbols, length - offsets[-1]
        if pairs <= length // 64 or count - known > MOST_NOVELTY * pairs or count == capacity:
            break

    symbols, rules = symbols[: offsets[-1]], rules[:count]
    kept = np.zeros(count, np.bool_)
    length = _choose_rules(symbols, rules, np.zeros(count, np.int64), kept)
    renumbered = ~(np.cumsum(kept, dtype=np.int32) - 1)
    expanded = np.empty(length, np.int32)
    _expand(Grammar(symbols, offsets, rules), kept, renumbered, np.empty(count + 1, np.int32), expanded)
    rules = rules[kept]
    rules[rules < 0] = renumbered[~rules[rules < 0]]
    return Grammar(expanded, offsets, rules)


@kernel
def _pair(source: Ints, target: Ints, offsets: Longs, rules: Ints, count: int, slots: Ints) -> int:
    """One round: replaces pairs with rules, moves `offsets` to match, and returns the number of rules.

    Whether two neighbours pair depends on their hashes, not on their position, so every copy of a stretch is
    cut in the same places and no counting pass is needed. `slots` is a hash table of rule symbols.
    """
    wrap = np.uint64(len(slots) - 1)
    read = written = 0
    for sequence in range(1, len(offsets)):
        stop = offsets[sequence]
        target[written] = source[read]
        read, written = read + 1, written + 1
        while read < stop:
            symbol = left = source[np.uint64(read)]
            read += 1
            if read < stop:
                right = source[np.uint64(read)]
                left_hash, right_hash = np.uint64(left) * _MIXER, np.uint64(right) * _MIXER
                if left_hash >= right_hash:
                    slot = ((left_hash ^ (right_hash >> np.uint64(29))) * _MIXER >> np.uint64(32)) & wrap
                    found = slots[slot]
                    while found and (
                        rules[np.uint64(~found), 0] != left or rules[np.uint64(~found), 1] != right
                    ):
                        slot = (slot + np.uint64(1)) & wrap
                        found = slots[slot]
                    if not found and count < len(rules):
                        rules[count, 0], rules[count, 1] = left, right
                        found = slots[slot] = np.int32(~count)
                        count += 1
                    if found:
                        symbol, read = found, read + 1
            target[np.uint64(written)] = symbol
            written += 1
        offsets[sequence] = written
    return count


@kernel
def _choose_rules(symbols: Ints, rules: Ints, uses: Longs, kept: NDArray[np.bool_]) -> int:
    """Marks the rules that pay, and their parts. Returns the length with the others written out."""
    length = len(symbols)
    for symbol in symbols:
        if symbol < 0:
            uses[~symbol] += 1
    for rule in range(len(rules) - 1, -1, -1):
        kept[rule] = uses[rule] >= FEWEST_USES
        if not kept[rule]:
            length += uses[rule]
        for side in range(2):
            if rules[rule, side] < 0:
                uses[~rules[rule, side]] += FEWEST_USES if kept[rule] else uses[rule]
    return length


@kernel
def _expand(grammar: Grammar, kept: NDArray[np.bool_], renumbered: Ints, stack: Ints, expanded: Ints) -> None:
    symbols, offsets, rules = grammar
    read = written = 0
    for sequence in range(1, len(offsets)):
        for position in range(read, offsets[sequence]):
            stack[0], depth = symbols[position], 1
            while depth:
                depth -= 1
                symbol = stack[depth]
                if symbol < 0 and not kept[~symbol]:
                    stack[depth], stack[depth + 1] = rules[~symbol, 1], rules[~symbol, 0]
                    depth += 2
                else:
                    expanded[written] = renumbered[~symbol] if symbol < 0 else symbol
                    written += 1
        read, offsets[sequence] = offsets[sequence], written
