"""Host intrusion detection from system-call traces.

Names load on first use, so that reading traces needs no torch and scoring needs no Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tracecrf.errors import TracecrfError

if TYPE_CHECKING:
    from tracecrf.crf.layer import CRF
    from tracecrf.datasets.loading import load_dataset
    from tracecrf.evaluation.detector import Detector
    from tracecrf.readers.reading import read_traces
    from tracecrf.runs.api import train
    from tracecrf.runs.datamodule import TraceDataModule
    from tracecrf.traces import Traces
    from tracecrf.training.module import TaggerModule

__all__ = [
    "CRF",
    "Detector",
    "TaggerModule",
    "TraceDataModule",
    "TracecrfError",
    "Traces",
    "load_dataset",
    "read_traces",
    "train",
]

_HOMES = {
    "CRF": "crf.layer",
    "Detector": "evaluation.detector",
    "TaggerModule": "training.module",
    "TraceDataModule": "runs.datamodule",
    "Traces": "traces",
    "load_dataset": "datasets.loading",
    "read_traces": "readers.reading",
    "train": "runs.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tracecrf' has no attribute {name!r}")
    return getattr(import_module(f"tracecrf.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
