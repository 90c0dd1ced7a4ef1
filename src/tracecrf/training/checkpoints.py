"""Lightning's checkpoints, read without running any code from them."""

import pickle
from pathlib import Path

import torch

from tracecrf.errors import TracecrfError

FINGERPRINT_KEY = "tracecrf_fingerprint"


def fingerprint_of(path: Path) -> str:
    """Of the data and options that a checkpoint was trained with."""
    if not path.is_file():
        raise TracecrfError(f"there is no checkpoint at {path}")
    try:
        return str(torch.load(path, "cpu", weights_only=True, mmap=True)[FINGERPRINT_KEY])
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, ValueError) as error:
        raise TracecrfError(f"{path} is damaged, holds code, or is not a checkpoint of tracecrf") from error


def remove_earlier_checkpoints(folder: Path) -> None:
    """Ours alone. Lightning would number the new ones, and `last.ckpt` would be that of another run."""
    for path in folder.glob("*.ckpt"):
        try:
            fingerprint_of(path)
        except TracecrfError:
            continue
        if not path.is_symlink():
            path.unlink()
