"""The tagger's network, applied to processes as their calls arrive."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tracecrf.errors import TracecrfError
from tracecrf.features.frames import Frames, strides
from tracecrf.features.history import add_counts, counts_so_far, extend, history_type, per_call, tokenise
from tracecrf.features.objects import ObjectVocabulary
from tracecrf.features.statistics import NgramStatistics
from tracecrf.models.ngram_model import IndexedModel
from tracecrf.models.registry import NO_PART
from tracecrf.models.stretches import STRETCH, best_stretches
from tracecrf.models.tagger import options as tagger_options
from tracecrf.models.tagger.contexts import STRIDE
from tracecrf.models.tagger.counts import Counts
from tracecrf.models.tagger.kinds import Kinds
from tracecrf.models.tagger.network import Network
from tracecrf.models.tagger.poolings import AnyStretch
from tracecrf.schemas import check_value, up_to
from tracecrf.traces import Traces, batches

WINDOWS, SPANS, PROCESS = "windows", "spans", "process"
"""The *paths* by which evidence reaches the score."""

_SUPPORT = 0.3
_LONGEST_FRAME = 1 << 15
_TOKENS_AT_ONCE = 1 << 18
_FRAMES_AT_ONCE = 512


class _Pace(NamedTuple):
    """A range is judged after the `first` calls, and then every `stride`. It has up to `reach` calls."""

    first: int
    stride: int
    reach: int


class Scorer(IndexedModel):
    """A process scores its strongest evidence, wherever that lies: the CRF's best stretch of windows, the
    context's highest emission, or what the context makes of the whole process. Each has its threshold.

    Poolings other than `stretch` judge each frame, and the last `frame` calls, and the worst frame counts.
    Their weighted sum then takes the place of the best stretch.
    """

    monotone = True
    scores_on_device = True
    threshold: Tensor
    """One for each of `paths`."""

    def __init__(
        self,
        statistics: NgramStatistics,
        embedding_size: int,
        frame: int,
        encoder: Mapping[str, Any],
        pooling: Mapping[str, Mapping[str, Any]],
        priors: Mapping[str, Sequence[float]],
        context: Mapping[str, Any] | None = None,
        kinds: Sequence[str] = (),
        objects: ObjectVocabulary | None = None,
    ) -> None:
        super().__init__(statistics.index)
        check_value("model.frame", frame, Annotated[int, up_to(_LONGEST_FRAME)])
        self.statistics, self.frame = statistics, frame
        context = context or {"name": NO_PART}
        self.parts: dict[str, Any] = {
            "encoder": encoder,
            "context": context,
            "pooling": pooling,
            "priors": priors,
            "kinds": list(kinds),
        }
        self.options: dict[str, Any] = {}
        """All that it was asked to be, with the settings of its training. A loaded tagger has none."""
        self.weights = tagger_options.pooling_weights(pooling)
        poolings = {name: {k: v for k, v in pooling[name].items() if k != "weight"} for name in self.weights}
        self.objects, self.kind_tags = objects, Kinds(statistics, objects, kinds) if kinds else None
        self.network = Network(statistics, objects, embedding_size, encoder, context, poolings, priors)
        chains = [name for name in self.weights if isinstance(self.network.pooling(name), AnyStretch)]
        self.chain_name = chains[0] if chains else None
        self.frame_poolings = [name for name in self.weights if name != self.chain_name]
        self.paths = [WINDOWS]
        self.paths += [SPANS] if self.network.context and statistics.intrusive.any() else []
        self.paths += [PROCESS] if self.counts else []
        self.register_buffer("threshold", torch.zeros(len(self.paths), dtype=torch.float64).squeeze())

    def finish(self) -> None:
        """Scoring is in float64, so that how the calls were cut into pieces does not show in a score."""
        self.zero_grad()
        self.double().eval().requires_grad_(False)
        for name in self.weights:
            self.network.pooling(name).finish()

    @property
    def counts(self) -> Counts | None:
        return self.network.context if isinstance(self.network.context, Counts) else None

    @property
    def thresholds(self) -> NDArray[np.float64]:
        return self.threshold.numpy(force=True).reshape(-1)

    def pooled(self, chain: Any, frames: Any) -> Any:
        """A score from the chain's log-odds and the weighted sum of the other poolings'.

        Beside those, the chain is compressed, since it has no bound.
        """
        if not self.frame_poolings:
            return chain
        compress = torch.asinh if isinstance(chain, Tensor) else np.arcsinh
        return frames + self.weights.get(self.chain_name or "", 0.0) * compress(chain)

    def weighted_sum(self, log_odds: Mapping[str, Tensor]) -> Any:
        total = sum(self.weights[name] for name in self.frame_poolings)
        return sum(log_odds[name] * (self.weights[name] / total) for name in self.frame_poolings)

    @property
    def state_type(self) -> np.dtype:
        reach = max((pace.reach for pace in self._paces.values()), default=0)
        fields: list[tuple[str, Any]] = [
            ("history", history_type(self.vocabulary.ngram - 1 + reach)),
            ("chain", STRETCH),
            # For a normal training trace, one more than its group, which is then left out.
            ("group", np.int64),
            *((path, np.float64) for path in self._paces),
        ]
        return np.dtype(fields + [("counts", object)] * bool(self.counts))

    def advance(self, states: NDArray, traces: Traces) -> NDArray[np.float64]:
        tokens, offsets, kept = tokenise(traces, self.vocabulary, self.objects, states["history"])
        levels = [self._advance(states[part], *piece) for part, *piece in _pieces(tokens, offsets)]
        return per_call(levels, kept, -np.inf)

    def score(self, states: NDArray) -> NDArray[np.float64]:
        return self.margins(self.log_odds(states)).max(axis=0)

    def margins(self, log_odds: NDArray[np.float64]) -> NDArray[np.float64]:
        """How far each path is above its threshold."""
        margins = log_odds - self.thresholds[:, None]
        self._compress(margins[0])
        return margins

    def log_odds(self, states: NDArray) -> NDArray[np.float64]:
        """Paths by processes, if those ended here."""
        history, (enter, stay) = states["history"], self._transitions()
        chain = np.where(states["chain"]["calls"] > 0, states["chain"]["peak"] - stay, 0.0) + enter
        lengths, worst = history["count"], {}
        begun = np.flatnonzero(lengths)
        for path, pace in self._paces.items():
            worst[path] = np.where(lengths == 0, enter, np.where(lengths < pace.first, -np.inf, states[path]))
            if len(begun):
                recalled = np.minimum(lengths[begun], pace.reach + self.vocabulary.ngram - 1)
                nothing = np.zeros(0, np.uint16), np.zeros(len(begun) + 1, np.int64)
                recent = Frames.of(*extend(history[begun], recalled, *nothing), self.vocabulary, self.objects)
                rows, stops = self.index.rows_of(recent.windows), recent.offsets[1:]
                for length in {pace.reach, pace.first}:
                    firsts = np.maximum(stops - length, recent.offsets[:-1])
                    last = self._judge(path, recent, rows, firsts, stops, states["group"][begun])
                    worst[path][begun] = np.maximum(worst[path][begun], last)
        worst[WINDOWS] = self.pooled(chain, worst.get(WINDOWS))
        if SPANS in worst:
            worst[SPANS] += support(chain - enter)
        if self.counts:
            counts = counts_so_far(states["counts"], self.counts.width)
            whole = self.counts.of_processes(counts, chain, _own_groups(states["group"]))
            worst[PROCESS] = np.where(lengths > 0, whole, enter)
        return np.array([worst[path] for path in self.paths])

    def whole_log_odds(self, traces: Traces, groups: NDArray[np.int64] | None = None) -> NDArray[np.float64]:
        """Give the groups of normal training traces, so that none is familiar on its own account."""
        log_odds = np.empty((len(self.paths), len(traces)))
        for part in batches(traces.offsets):
            states = np.zeros(part.stop - part.start, self.state_type)
            states["group"] = 0 if groups is None else 1 + groups[part]
            self.advance(states, traces.part(part))
            log_odds[:, part] = self.log_odds(states)
        return log_odds

    def transitions(self) -> NDArray[np.float64]:
        return self.network.crf.scores()[1].numpy(force=True)

    def gains(
        self, windows: NDArray[np.int32], rows: NDArray[np.int32], own_group: bool = False
    ) -> NDArray[np.float64]:
        """What an intrusive stretch gains by going on over each of these windows."""
        emissions = (
            self.network.emit(windows, rows, own_group).numpy(force=True) if len(rows) else np.empty(0)
        )
        if np.isnan(emissions).any():  # The maximum over stretches would pass them by.
            raise TracecrfError("the model scored some calls as NaN")
        return emissions.astype(np.float64, copy=False) + self._transitions()[1]

    @property
    def _paces(self) -> dict[str, _Pace]:
        """Of the paths that judge ranges of calls."""
        paces = {WINDOWS: _Pace(self.frame, self.frame, self.frame)} if self.frame_poolings else {}
        if (context := self.network.context) and SPANS in self.paths:
            paces[SPANS] = _Pace(context.edge, STRIDE, context.reach)
        return paces

    def _transitions(self) -> list[float]:
        return self.transitions()[:, 1].tolist()

    @property
    def _is_compressed(self) -> bool:
        """The chain has no bound, so beside a context its rare false alarm would outrank every attack."""
        return SPANS in self.paths and not self.frame_poolings

    def _compress(self, chain_margins: NDArray[np.float64]) -> None:
        if self._is_compressed:
            above = np.flatnonzero(chain_margins > 0)
            chain_margins[above] = np.log1p(chain_margins[above]) / 2

    def _advance(self, states: NDArray, tokens: NDArray, offsets: NDArray[np.int64]) -> NDArray[np.float64]:
        before, (enter, stay) = states["history"]["count"].copy(), self._transitions()
        due = {
            path: strides(before, before + np.diff(offsets), pace.stride, pace.first)
            for path, pace in self._paces.items()
        }
        wanted = np.zeros(len(states), np.int64)
        for path, (ends, traces) in due.items():
            np.maximum.at(wanted, traces, before[traces] - ends + self._paces[path].reach)
        recalled = np.minimum(before, self.vocabulary.ngram - 1 + wanted)
        joined = Frames.of(
            *extend(states["history"], recalled, tokens, offsets), self.vocabulary, self.objects
        )
        rows = self.index.rows_of(joined.windows)
        new = joined.without_first(recalled)

        gains = self.gains(new.tokens, rows, bool(states["group"].any()))
        chain = best_stretches(states["chain"], gains, new.ids, offsets)
        chain -= stay
        levels = chain + (-np.inf if self.frame_poolings else enter - self.thresholds[0])
        self._compress(levels)
        for path, (ends, traces) in due.items():
            states[path][before < self._paces[path].first] = -np.inf
            if len(ends):
                added, firsts = ends - before[traces], joined.offsets[traces]
                ranges = firsts, firsts + recalled[traces] + added, states["group"][traces]
                judged, last_calls = self._judge(path, joined, rows, *ranges), offsets[traces] + added - 1
                np.maximum.at(states[path], traces, judged)
                if path == WINDOWS:
                    judged = self.pooled(chain[last_calls] + enter, judged)
                else:
                    judged = judged + support(chain[last_calls])
                judged = judged - self.thresholds[self.paths.index(path)]
                levels[last_calls] = np.maximum(levels[last_calls], judged)
        if self.counts:
            add_counts(states["counts"], self.counts.count(new, rows))
        self._advanced(states, new, rows, levels)
        return levels

    def _advanced(self, states: NDArray, new: Frames, rows: NDArray, levels: NDArray[np.float64]) -> None:
        """For a subclass that keeps more of a process."""

    @torch.no_grad()
    def _judge(
        self, path: str, frames: Frames, rows: NDArray, firsts: NDArray, stops: NDArray, groups: NDArray
    ) -> NDArray[np.float64]:
        """The ranges that end at `stops`, in traces that start at `firsts`."""
        network = self.network
        if path == SPANS and network.context:
            vectors = cache(lambda: network.encode(network.tensors([frames.tokens])[0]))
            return network.context.emissions(frames, rows, firsts, stops, vectors).numpy(force=True)
        scores, starts = np.empty(len(stops)), np.maximum(stops - self.frame, firsts)
        for first in range(0, len(stops), _FRAMES_AT_ONCE):
            part = slice(first, first + _FRAMES_AT_ONCE)
            judged = frames.cut(starts[part], stops[part])
            inputs = network.prepare(judged, self.frame_poolings, groups=_own_groups(groups[part]))
            scores[part] = self.weighted_sum(network(inputs)).numpy(force=True)
        return scores


def support(stretches: Any) -> Any:
    """What the CRF's best stretch adds to the context's emission. A logarithm, since a sum has no bound."""
    log1p = torch.log1p if isinstance(stretches, Tensor) else np.log1p
    return _SUPPORT * log1p(stretches.clip(min=0))


def _own_groups(in_states: NDArray[np.int64]) -> NDArray[np.int64] | None:
    return in_states - 1 if in_states.any() else None


def _pieces(
    tokens: NDArray[np.uint16], offsets: NDArray[np.int64]
) -> Iterator[tuple[slice, NDArray, NDArray]]:
    """Runs of traces with their tokens and offsets, cut anywhere, so that memory stays bounded."""
    for start in range(0, len(tokens), _TOKENS_AT_ONCE):
        stop = min(start + _TOKENS_AT_ONCE, len(tokens))
        first, last = np.searchsorted(offsets, [start, stop - 1], side="right") - 1
        yield slice(first, last + 1), tokens[start:stop], offsets[first : last + 2].clip(start, stop) - start
