"""Where and how one model is fitted."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tracecrf.packaged import packaged_config


@dataclass(frozen=True)
class FitSetup:
    seed: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    trainer: Mapping[str, Any] = field(default_factory=lambda: packaged_config("trainer", "default"))
    callbacks: Mapping[str, Any] = field(
        default_factory=lambda: packaged_config("callbacks", "early_stopping")
    )
    loggers: Iterable[Any] = ()
    """Lightning's."""
    folder: Path | None = None
    """For checkpoints. With none, there are none."""
    checkpoint: Path | None = None
    """To resume from."""
    fingerprint: str = ""
    """Of the training data and options, which a checkpoint must share."""
    error_names: bool = False
    """Whether failed calls are tokens of their own, which a checkpoint must remember."""
    on_loss: Callable[[float], None] = lambda loss: None
    """Called at each step of a full-batch fit."""
    on_epoch: Callable[[str], None] = lambda state: None
    note: Callable[[str], None] = lambda note: None
