"""Hashes that tell whether earlier work still holds."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tracecrf.errors import TracecrfError

PACKAGE = Path(__file__).parent


def hash_values(*values: Any) -> str:
    """Of arrays, and of anything that JSON can hold."""
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            digest.update(f"{value.dtype}{value.shape}".encode())
            digest.update(np.ascontiguousarray(value).data)
        else:
            digest.update(json.dumps([value], sort_keys=True, default=repr).encode())
    return digest.hexdigest()


def hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise TracecrfError(f"cannot read {path}: {error.strerror}") from error


@cache
def hash_code(*patterns: str) -> str:
    """Of the package's files that match the globs."""
    return hash_values([hash_file(path) for pattern in patterns for path in sorted(PACKAGE.glob(pattern))])
