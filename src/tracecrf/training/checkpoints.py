"""Lightning's checkpoints, read without running any code from them."""

import pickle
from contextlib import suppress
from pathlib import Path

import torch

from tracecrf.errors import TracecrfError

FINGERPRINT_KEY = "tracecrf_fingerprint"


def fingerprint_of(path: Path) -> str:
    """Of the data and options that a checkpoint was trained with."""
    return _read(path)[0]


def latest_checkpoint(folder: Path, fingerprint: str) -> Path | None:
    steps = {path: step for path, (own, step) in _ours(folder).items() if own == fingerprint}
    return max(steps, key=steps.__getitem__).resolve() if steps else None


def remove_earlier_checkpoints(folder: Path) -> None:
    """Ours alone. Lightning would number the new ones, and `last.ckpt` would be that of another run."""
    for path in _ours(folder):
        if path.resolve().parent == folder.resolve():
            path.unlink()


def _ours(folder: Path) -> dict[Path, tuple[str, int]]:
    found = {}
    for path in folder.glob("*.ckpt"):
        with suppress(TracecrfError):
            found[path] = _read(path)
    return found


def _read(path: Path) -> tuple[str, int]:
    """The fingerprint, and the steps done."""
    if not path.is_file():
        raise TracecrfError(f"there is no checkpoint at {path}")
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=True)
        return str(content[FINGERPRINT_KEY]), int(content["global_step"])
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, ValueError) as error:
        raise TracecrfError(f"{path} is damaged, holds code, or is not a checkpoint of tracecrf") from error
