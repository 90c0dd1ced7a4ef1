"""What every detector provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tracecrf.errors import TracecrfError
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.models.corpus import Corpus
from tracecrf.schemas import check_options
from tracecrf.traces import Traces, batches

INCIDENTAL_CALLS = ("brk", "futex", "sched_yield")
"""Where these fall depends on the heap's layout and on the scheduler, not on what a program is doing."""

_HEAVY_INDEX = 100_000

Fitted = TypeVar("Fitted", bound="Model")


class Solver(Protocol):
    """What the training loop lends a model while it fits."""

    @property
    def device(self) -> torch.device: ...

    def minimize(
        self, parameters: Sequence[Tensor], loss: Callable[[], Tensor], iterations: int = 200
    ) -> None:
        """Runs L-BFGS until the loss stops falling, or for about this many iterations."""

    def report(self, loss: float) -> None:
        """Records a step of a model's own optimiser."""

    def train(self, kind: type[Fitted], options: Mapping[str, Any], corpus: Corpus) -> Fitted:
        """Trains taggers in epochs, under Lightning's Trainer, and gives the last with its thresholds set."""


class Model(nn.Module, ABC):
    """Scores processes as their calls arrive. Higher is more intrusive, and 0 is the model's own threshold.

    A model takes traces, and makes its own features of them. Scoring gives NumPy arrays, and all that it
    needs beyond the vocabulary and the constructor's options must be in the state dict.
    """

    supervised: ClassVar[bool] = True
    """If not, `fit` sees normal traces only, and the alarm budget sets the threshold."""

    needs_attacks: ClassVar[bool] = True
    """Whether it cannot do without them, if it is supervised."""

    incidental: ClassVar[tuple[str, ...]] = ()
    """Calls that the model's windows pass over."""

    iterative: ClassVar[bool] = False
    """Whether fitting passes over the data many times, and so can repay starting a GPU."""

    scores_on_device: ClassVar[bool] = False
    """Whether it can score on a GPU too. If not, it is moved to the CPU once it is fitted."""

    monotone: ClassVar[bool] = False
    """Whether a process's score is never below a level that it reached earlier."""

    actions: ClassVar[tuple[str, ...]] = ()
    """If any, the detector also gets a profile of each program, which judges the objects of these."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.normal_scores: NDArray[np.float64] | None = None
        """A fit can spare further fits with these: its normal traces' scores, as if each were left out."""

    @classmethod
    def read_options(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """The options for `for_corpus`, from those of the config. Raises if one is wrong."""
        check_options("model", cls, given, 1)
        return dict(given)

    @classmethod
    def repays_a_gpu(cls, corpus: Corpus, options: Mapping[str, Any]) -> bool:
        """A full-batch fit on few distinct n-grams ends before CUDA has started."""
        return cls.scores_on_device or (cls.iterative and corpus.index.size >= _HEAVY_INDEX)

    @classmethod
    def for_corpus(cls, corpus: Corpus, **options: Any) -> Self:
        """A model that is ready to be fitted."""
        return cls(corpus.index.vocabulary, **options)

    @classmethod
    def fitted(cls, corpus: Corpus, solver: Solver, **options: Any) -> Self:
        """All that training asks of a model. One that validates itself may fit several, and keep one."""
        model = cls.for_corpus(corpus, **options).to(solver.device)
        model.fit(corpus, solver)
        return model

    @classmethod
    def for_saved(cls, vocabulary: Vocabulary, features: dict[str, NDArray], **options: Any) -> Self:
        """A model that is ready for its state dict. `features` are what `saved_features` gave."""
        return cls(vocabulary, **cls.read_options(options))

    def saved_features(self) -> dict[str, NDArray]:
        """What the constructor needs from the training data, apart from the vocabulary."""
        return {}

    def saved_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The constructor's options as the detector file keeps them: JSON, with no import path."""
        return dict(options)

    @property
    @abstractmethod
    def state_type(self) -> np.dtype:
        """All that is kept per process, as a structured type. Zeros are a fresh start."""

    def fit(self, corpus: Corpus, solver: Solver) -> None:
        """Sets the weights, on `solver.device`."""
        raise TracecrfError(f"{type(self).__name__} has no way to be fitted")

    @abstractmethod
    def advance(self, states: NDArray, traces: Traces) -> NDArray[np.float64]:
        """Moves each process's state over its new calls, in place. Returns the level of alarm at each."""

    @abstractmethod
    def score(self, states: NDArray) -> NDArray[np.float64]:
        """Each process's score, if it ended here."""

    @abstractmethod
    def evidence(self, traces: Traces) -> NDArray[np.float64]:
        """How strongly each call of whole traces speaks for an intrusion (above 0) or against one."""

    def tags(self, traces: Traces, threshold: float) -> NDArray[np.bool_]:
        """The intrusive calls of whole traces. Where a trace has none, its strongest stretch is its span."""
        return np.zeros(len(traces.calls), bool)

    def marginals(self, traces: Traces, threshold: float = 0.0) -> NDArray[np.float64]:
        """Each call's chance of being intrusive, in whole traces."""
        raise TracecrfError("this model gives no chance for each call: train model=crf")

    def kinds(self, traces: Traces) -> list[str] | None:
        """The kind of attack that each trace is like, or "" if it is like none. None if no kind is known."""
        return None

    def likeliest_kinds(self, traces: Traces) -> list[str] | None:
        """The same, for traces that are known to be of one of the kinds."""
        return None

    def describe(self) -> dict[str, Any]:
        """What the fitted model holds, as JSON."""
        weights = sum(tensor.numel() for tensor in self.state_dict().values())
        return {"calls": len(self.vocabulary.names), "weights": weights}

    @property
    def reads_objects(self) -> bool:
        return False

    def telling_ngrams(self, count: int) -> list[tuple[str, float]]:
        """The known n-grams that speak most for an intrusion, with their weights."""
        return []

    def transitions(self) -> NDArray[np.float64] | None:
        return None

    def with_headroom(self, threshold: float) -> float:
        """A threshold clear of the scores near this one, for when the user names no alarm budget."""
        return threshold

    def cautious_threshold(self) -> float:
        """The lowest threshold to use when there are too few normal traces for the alarm budget."""
        return 0.0

    def highest_score(self) -> float:
        """No trace scores above it."""
        return np.inf

    def score_whole(self, traces: Traces) -> NDArray[np.float64]:
        scores = np.empty(len(traces))
        for part in batches(traces.offsets):
            states = np.zeros(part.stop - part.start, self.state_type)
            self.advance(states, traces.part(part))
            scores[part] = self.score(states)
        return scores


class WholeTraceModel(Model):
    """For a model that must see a whole trace at once, such as a BiLSTM. Write `fit` and `forward`.

    `watch` keeps a process's calls, four bytes each, and judges it when it ends.
    """

    state_type = np.dtype([("pieces", object)])
    monotone = True
    scores_on_device = True

    @abstractmethod
    def forward(self, tokens: Tensor) -> Tensor:
        """The score of one trace, from the tokens of its calls."""

    def advance(self, states: NDArray, traces: Traces) -> NDArray[np.float64]:
        pieces = np.split(self.vocabulary.tokens(traces).astype(np.int32), traces.offsets[1:-1])
        for state, piece in zip(states, pieces, strict=False):
            state["pieces"] = state["pieces"] or bytearray()
            state["pieces"] += piece.tobytes()
        return np.full(len(traces.calls), -np.inf)

    @torch.no_grad()
    def score(self, states: NDArray) -> NDArray[np.float64]:
        device = next(iter(self.state_dict().values()), torch.empty(0)).device
        return np.array(
            [
                float(self(torch.frombuffer(calls, dtype=torch.int32).to(device, torch.long)))
                if calls
                else 0.0
                for calls in states["pieces"]
            ]
        )

    def evidence(self, traces: Traces) -> NDArray[np.float64]:
        """Every call alike, so that the span is the whole trace."""
        return np.ones(len(traces.calls))
