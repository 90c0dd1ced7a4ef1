"""Takes the model's place in a detector of rules alone, which then needs no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from tracecrf.errors import TracecrfError
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.traces import Traces

if TYPE_CHECKING:
    from tracecrf.models.base import Model

NO_MODEL = "rules"
_NORMAL = -1.0


def no_model(vocabulary: Vocabulary) -> "Model":
    return cast("Model", _NoModel(vocabulary))


@dataclass(frozen=True)
class _NoModel:
    """It finds every trace normal. The methods are those of `Model`."""

    vocabulary: Vocabulary
    state_type = np.dtype([("unused", np.uint8)])
    monotone, reads_objects, scores_on_device = True, False, False

    def advance(self, states: NDArray, traces: Traces) -> NDArray[np.float64]:
        return np.full(len(traces.calls), _NORMAL)

    def score(self, states: NDArray | Traces) -> NDArray[np.float64]:
        return np.full(len(states), _NORMAL)

    score_whole = score

    def evidence(self, traces: Traces) -> NDArray[np.float64]:
        return np.zeros(len(traces.calls))

    def tags(self, traces: Traces, threshold: float) -> NDArray[np.bool_]:
        return np.zeros(len(traces.calls), bool)

    def marginals(self, traces: Traces, threshold: float) -> NDArray[np.float64]:
        raise TracecrfError("a detector from `learn` gives no chance for each call: train model=crf")

    def kinds(self, traces: Traces) -> None:
        return None

    likeliest_kinds = kinds

    def state_dict(self) -> dict[str, Any]:
        return {}

    saved_features = describe = state_dict
