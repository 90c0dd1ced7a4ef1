import numpy as np
import pytest

from tracecrf import Traces
from tracecrf.features.frames import Frames
from tracecrf.features.history import tokenise
from tracecrf.features.ngrams import NgramIndex
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.traces import offsets_of


def plain_windows(tokens, offsets, n, padding):
    for trace in np.split(tokens, offsets[1:-1]):
        window = (padding,) * n
        for token in trace.tolist():
            window = (padding,) * n if token == padding else (*window[1:], token)
            yield window


@pytest.mark.parametrize(
    ("names", "kinds", "n"), [(2, 2, 1), (6, 3, 21), (6, 2, 22), (254, 9, 8), (255, 2, 8), (65_000, 2, 64)]
)
def test_each_distinct_window_is_held_once(names, kinds, n):
    generator, vocabulary = np.random.default_rng(n), Vocabulary(tuple(map(str, range(names))), n)
    once = generator.integers(names + 1 - kinds, names + 1, 9000).astype(np.uint16)
    once[generator.integers(len(once), size=20)] = vocabulary.padding
    tokens, offsets = np.tile(once, 2), offsets_of([0, 3, 8000, 0, 1, 9996])
    frames, expected = (
        Frames.of(tokens, offsets, vocabulary),
        list(plain_windows(tokens, offsets, n, names + 1)),
    )
    assert list(map(tuple, frames.windows.tolist())) == list(dict.fromkeys(expected))
    assert np.array_equal(frames.windows[frames.ids], expected)


@pytest.mark.parametrize("n", [1, 2, 5])
def test_windows_have_the_same_rows_in_any_order(n):
    generator = np.random.default_rng(0)
    known, new = (Traces.from_calls(generator.integers(-1, top, (9, 60)).tolist()) for top in (3, 4))
    index, _ = NgramIndex.build(known, n)
    frames = Frames.of(*tokenise(new, index.vocabulary)[:2], index.vocabulary)
    rows, order = index.rows_of(frames.windows), generator.permutation(len(frames.windows))
    assert np.array_equal(rows[frames.ids], index.windows(new).rows)
    assert np.array_equal(index.rows_of(frames.windows[order]), rows[order])
