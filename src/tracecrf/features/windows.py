"""Finds the distinct windows of a run of tokens."""

import numpy as np
from numpy.typing import NDArray

from tracecrf.features.vocabulary import Vocabulary
from tracecrf.jit import kernel

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_FIRST_ROOM = 1 << 12


def distinct_windows(
    tokens: NDArray[np.uint16], offsets: NDArray[np.int64], vocabulary: Vocabulary, highest: int = 0
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The windows in order of first appearance, padded in front, and the number of that at each token.

    `highest` is the highest token, if there are any beyond the vocabulary's.
    """
    n, padding = vocabulary.ngram, vocabulary.padding
    bits = max(padding, highest + 1).bit_length()
    words = -(-n // (64 // bits))
    ids, room = np.empty(len(tokens), np.int32), _FIRST_ROOM
    while True:
        slots = np.zeros(1 << (4 * room - 1).bit_length(), np.int32)
        keys = np.zeros((room + 1, words), np.uint64)
        count, reached = _number(tokens, offsets, n, padding, bits, slots, keys, ids)
        if reached == len(tokens):
            windows = np.empty((count, n), np.int32)
            _unpack(keys, padding, bits, windows)
            return windows, ids
        # Room for new windows to go on coming at the same rate, within reason.
        room = min(max(room * len(tokens) // reached + 1, 4 * room), 64 * room, len(tokens))


@kernel
def _number(
    tokens: NDArray,
    offsets: NDArray,
    n: int,
    padding: int,
    bits: int,
    slots: NDArray,
    keys: NDArray,
    ids: NDArray,
) -> tuple[int, int]:
    """A window's key holds `token + 1` in so many bits each, the last token lowest, and 0 for padding.

    `slots` is a hash table of window numbers from 1. Stops where `keys` has no more room.
    """
    words, per_word = keys.shape[1], 64 // bits
    width, top = np.uint64(bits), np.uint64(bits * (per_word - 1))
    masks = np.empty(words, np.uint64)
    for word in range(words):
        masks[word] = ~np.uint64(0) >> np.uint64(64 - bits * min(per_word, n - word * per_word))
    wrap, count, key, low_mask = np.uint64(len(slots) - 1), 0, np.zeros(words, np.uint64), masks[0]
    for trace in range(len(offsets) - 1):
        key[:], low = 0, np.uint64(0)
        for position in range(np.uint64(offsets[trace]), np.uint64(offsets[trace + 1])):
            token, carry, mixed = tokens[position], low >> top, np.uint64(0)
            low = np.uint64(0) if token == padding else (low << width | np.uint64(token + 1)) & low_mask
            for word in range(1, words):
                moved = (key[word] << width | carry) & masks[word]
                carry, key[word] = key[word] >> top, moved if low else low
                mixed = (mixed ^ key[word]) * _MIXER
                mixed ^= mixed >> np.uint64(32)
            mixed = (mixed ^ low) * _MIXER
            slot = ((mixed ^ mixed >> np.uint64(32)) * _MIXER >> np.uint64(32)) & wrap
            found = np.uint64(slots[slot])
            while found:
                differs = keys[found, 0] ^ low
                for word in range(1, words):
                    differs |= keys[found, word] ^ key[word]
                if not differs:
                    break
                slot = (slot + np.uint64(1)) & wrap
                found = np.uint64(slots[slot])
            if not found:
                if count + 1 == len(keys):
                    return count, np.int64(position)  # type: ignore[return-value]
                count += 1
                found, slots[slot] = np.uint64(count), count
                keys[found, 0] = low
                for word in range(1, words):
                    keys[found, word] = key[word]
            ids[position] = found - np.uint64(1)
    return count, len(tokens)


@kernel
def _unpack(keys: NDArray, padding: int, bits: int, windows: NDArray) -> None:
    n, mask, per_word = windows.shape[1], np.uint64((1 << bits) - 1), 64 // bits
    for window in range(len(windows)):
        word, rank, key = 0, 0, keys[window + 1, 0]
        for place in range(n - 1, -1, -1):
            if rank == per_word:
                word, rank, key = word + 1, 0, keys[window + 1, word + 1]
            code, key, rank = np.int64(key & mask), key >> np.uint64(bits), rank + 1
            windows[window, np.uint64(place)] = code - 1 if code else padding
