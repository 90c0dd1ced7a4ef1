"""Turns calls into tokens as they arrive, and keeps each process's latest in a ring, and its counts."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tracecrf.features.ngram_kernels import GAP_TOKEN, token_at
from tracecrf.features.objects import OBJECT_STATE, ObjectVocabulary
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.jit import kernel
from tracecrf.traces import Traces, offsets_of

_ENTRY = np.dtype([("column", np.int32), ("count", np.float64)])


def history_type(length: int) -> np.dtype:
    """`count` tokens so far, the last `length` of them, the incidental calls since, and the last object."""
    return np.dtype(
        [
            ("count", np.int64),
            ("skipped", np.int64),
            ("objects", OBJECT_STATE),
            ("ring", np.uint16, (max(length, 1),)),
        ]
    )


def tokenise(
    traces: Traces,
    vocabulary: Vocabulary,
    objects: ObjectVocabulary | None = None,
    histories: NDArray | None = None,
) -> tuple[NDArray[np.uint16], NDArray[np.int64], NDArray[np.bool_]]:
    """The tokens of the calls that windows do not pass over, their offsets, and which calls those are.

    A gap becomes padding. With `histories`, each trace goes on from its own.
    """
    tokens, kept = np.empty(len(traces.calls), np.uint16), np.empty(len(traces.calls), bool)
    offsets = traces.offsets.copy()
    runs = np.zeros(len(traces), np.int64) if histories is None else histories["skipped"].copy()
    table = vocabulary.kernel_tokens(traces.vocabulary)
    _tokenise(traces.calls, offsets, table, vocabulary.longest_skip, vocabulary.padding, runs, tokens, kept)
    if histories is not None:
        histories["skipped"] = runs
    tokens = tokens[: offsets[-1]]
    if objects:
        tokens = objects.tokens(traces, tokens, kept, None if histories is None else histories["objects"])
    return tokens, offsets, kept


def per_call(pieces: Sequence[NDArray], kept: NDArray[np.bool_], otherwise: Any) -> NDArray:
    """Values at the tokens, spread out to the calls. A call that is passed over gets `otherwise`."""
    at_tokens = pieces[0] if len(pieces) == 1 else np.concatenate([np.full(0, otherwise), *pieces])
    if kept.all():
        return at_tokens
    values = np.full(len(kept), otherwise)
    values[kept] = at_tokens
    return values


def extend(
    histories: NDArray, recalled: NDArray[np.int64], tokens: NDArray[np.uint16], offsets: NDArray[np.int64]
) -> tuple[NDArray[np.uint16], NDArray[np.int64]]:
    """Each process's last `recalled` tokens, then its new ones. The new ones also enter its history."""
    joined_offsets = offsets_of(recalled + np.diff(offsets))
    joined = np.empty(joined_offsets[-1], np.uint16)
    _extend(histories["ring"], histories["count"].copy(), recalled, tokens, offsets, joined)
    histories["count"] += np.diff(offsets)
    return joined, joined_offsets


def counts_so_far(packed: NDArray[np.object_], width: int) -> csr_array:
    """Processes by features. Each process keeps the bytes of its columns and counts, or 0 at its start."""
    rows = [row or b"" for row in packed.tolist()]
    entries = np.frombuffer(b"".join(rows), _ENTRY)
    starts = offsets_of([len(row) for row in rows]) // _ENTRY.itemsize
    return csr_array((entries["count"].copy(), entries["column"].copy(), starts), (len(rows), width))


def add_counts(packed: NDArray[np.object_], added: csr_array) -> None:
    total = added + counts_so_far(packed, added.shape[1]) if packed.any() else added
    entries = np.empty(total.nnz, _ENTRY)
    entries["column"], entries["count"] = total.indices, total.data
    content, bounds = entries.tobytes(), (total.indptr.astype(np.int64) * _ENTRY.itemsize).tolist()
    packed[:] = np.fromiter((content[start:stop] for start, stop in pairwise(bounds)), object)


@kernel
def _tokenise(
    calls: NDArray,
    offsets: NDArray,
    token_of_call: NDArray,
    longest_skip: int,
    padding: int,
    runs: NDArray,
    tokens: NDArray,
    kept: NDArray,
) -> None:
    start = written = 0
    for trace in range(len(runs)):
        run = runs[trace]
        for position in range(np.uint64(start), np.uint64(offsets[trace + 1])):
            token, run = token_at(token_of_call[calls[position]], run, longest_skip)
            tokens[np.uint64(written)] = padding if token == GAP_TOKEN else token
            kept[position] = token >= GAP_TOKEN
            written += token >= GAP_TOKEN
        start, offsets[trace + 1], runs[trace] = offsets[trace + 1], written, run


@kernel
def _extend(
    rings: NDArray, counts: NDArray, recalled: NDArray, tokens: NDArray, offsets: NDArray, joined: NDArray
) -> None:
    size, written = rings.shape[1], 0
    for trace in range(len(counts)):
        count, first, stop = counts[trace], offsets[trace], offsets[trace + 1]
        place = (count - recalled[trace]) % size
        for _ in range(recalled[trace]):
            joined[np.uint64(written)] = rings[trace, place]
            written, place = written + 1, place + 1 if place + 1 < size else 0
        for position in range(np.uint64(stop - first)):
            joined[np.uint64(written) + position] = tokens[np.uint64(first) + position]
        written += stop - first
        latest = max(first, stop - size)
        place = (count + latest - first) % size
        for position in range(latest, stop):
            rings[trace, place] = tokens[np.uint64(position)]
            place = place + 1 if place + 1 < size else 0
