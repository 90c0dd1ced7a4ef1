"""What a run has done so far, so that one which is killed can go on from there."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from tracecrf.evaluation.results import Run
from tracecrf.training.checkpoints import latest_checkpoint, remove_earlier_checkpoints


class Progress:
    """Only a run with the same options, data and code finds it."""

    def __init__(self, folder: Path, run: Run) -> None:
        self._folder = folder
        self._prefix = "" if run.name in folder.name else f"{run.name}_"
        self._own = folder / f".unfinished-{run.fingerprint}"
        self.resumed = self._own.is_dir()

    def folder_of(self, fit: str) -> Path:
        return self._folder / (self._prefix + fit.replace(" ", "_"))

    def start(self, fit: str, fingerprint: str, keep_checkpoints: bool) -> Path | None:
        """The checkpoint to go on from, if the fit was started before."""
        started, checkpoints = self._own / f"{fit}.started", self.folder_of(fit) / "checkpoints"
        if started.exists() and (latest := latest_checkpoint(checkpoints, fingerprint)):
            return latest
        if not keep_checkpoints:
            remove_earlier_checkpoints(checkpoints)
        self._own.mkdir(exist_ok=True)
        started.touch()
        return None

    def finish(self, fit: str, outcomes: dict[str, Any], notes: list[str]) -> None:
        np.savez(self._own / f"{fit}.npz", **outcomes, notes=np.array(notes, str))

    def finished(self, fit: str) -> tuple[dict[str, NDArray], list[str]] | None:
        """The outcomes of the held-out traces, and the notes so far."""
        with (
            suppress(OSError, ValueError, EOFError, KeyError, BadZipFile),
            np.load(self._own / f"{fit}.npz") as saved,
        ):
            return {name: saved[name] for name in saved if name != "notes"}, saved["notes"].tolist()
        return None

    def clear(self) -> None:
        for path in self._folder.glob(".unfinished-" + "[0-9a-f]" * 64):
            shutil.rmtree(path)
