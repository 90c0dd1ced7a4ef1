"""64-bit hashes of calls, windows and names."""

from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]


def key_of(parent: int, label: str) -> int:
    text = parent.to_bytes(8) + label.encode(errors="surrogatepass")
    return int.from_bytes(blake2b(text, digest_size=8).digest())


def failure_key(salt: int, name: str) -> int:
    return key_of(salt, "failed " + name)


def as_text(keys: Keys) -> list[str]:
    """As alerts and exceptions name a window."""
    return [f"{key:016x}" for key in keys.tolist()]


def contains(known: Keys, keys: Keys) -> NDArray[np.bool_]:
    """`known` is sorted."""
    if not len(known):
        return np.zeros(len(keys), bool)
    return known.take(np.searchsorted(known, keys), mode="clip") == keys
