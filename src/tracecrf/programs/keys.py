"""All that a profile knows is a set of 64-bit hashes, so that a detector file holds no readable name."""

from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]


def key_of(parent: int, label: str) -> int:
    text = parent.to_bytes(8) + label.encode(errors="surrogatepass")
    return int.from_bytes(blake2b(text, digest_size=8).digest())


def failure_key(salt: int, name: str) -> int:
    return key_of(salt, "failed " + name)


def contains(known: Keys, keys: Keys) -> NDArray[np.bool_]:
    """`known` is sorted."""
    if not len(known):
        return np.zeros(len(keys), bool)
    return known.take(np.searchsorted(known, keys), mode="clip") == keys
