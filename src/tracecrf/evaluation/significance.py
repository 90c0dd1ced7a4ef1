"""Whether two models differ on the same folds: a paired bootstrap over whole groups."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tracecrf.evaluation.metrics import Predictions
from tracecrf.traces import sorted_unique

RESAMPLES = 2000
METRICS = ("f1", "average_precision")
_CELLS_AT_ONCE = 1 << 22

HeldOut = Mapping[str, NDArray]
"""A run's `index`, `fold`, `group`, `sequence`, `label` and `score` for each held-out trace."""


@dataclass(frozen=True)
class Difference:
    value: float
    low: float
    high: float
    p: float


def on_same_folds(first: HeldOut, second: HeldOut) -> bool:
    return all(np.array_equal(first[key], second[key]) for key in ("index", "fold", "group", "label"))


def per_sequence(run: HeldOut) -> HeldOut:
    """Each distinct sequence once, in the group of its first copy, with the score of its worst."""
    first = np.unique(2 * run["sequence"] + run["label"], return_index=True)[1]
    worst = Predictions(run["label"], run["score"]).per_sequence(run["sequence"])
    return {key: column[first] for key, column in run.items()} | {"score": worst.scores}


class Bootstrap:
    """Every run gets the same resamples, so that any two can be compared.

    Groups with and without an intrusion are drawn apart, so that each resample has both. The seeds of a
    model share the draws too: they test the same groups again, and are no new evidence.
    """

    def __init__(self, runs: Mapping[str, HeldOut]) -> None:
        self._runs = runs
        groups = sorted_unique(np.concatenate([run["group"] for run in runs.values()]))
        intrusive = np.isin(
            groups, np.concatenate([run["group"][run["label"] == 1] for run in runs.values()])
        )
        counters = {key: _GroupCounts(run, groups) for key, run in runs.items()}
        parts: dict[str, list[NDArray]] = {key: [] for key in runs}
        for weights in _draws(intrusive):
            for key, counter in counters.items():
                parts[key].append(counter.metrics(weights))
        self._metrics = {key: np.concatenate(columns, axis=1) for key, columns in parts.items()}

    def compare(self, pairs: Sequence[tuple[str, str]]) -> dict[str, Difference]:
        """The first run of a pair less the second, averaged over the pairs, which are one per seed."""
        differences = np.array([self._metrics[first] - self._metrics[second] for first, second in pairs])
        # A resample may lack all the intrusions that one seed held out.
        means = np.nansum(differences, axis=0) / np.isfinite(differences).sum(axis=0).clip(min=1)
        disputed, attacked = set[int](), set[int]()
        for first, second in ((self._runs[first], self._runs[second]) for first, second in pairs):
            disputed.update(first["group"][(first["score"] > 0) != (second["score"] > 0)].tolist())
            attacked.update(first["group"][first["label"] == 1].tolist())
        return {
            metric: _difference(values[0], values[1:], len(groups))
            for metric, values, groups in zip(METRICS, means, (disputed, attacked), strict=True)
        }


def _difference(observed: float, resampled: NDArray, groups: int) -> Difference:
    """With few groups a bootstrap is too bold, so p is at least what a sign test of them all would give."""
    tail = min(np.count_nonzero(resampled <= 1e-9), np.count_nonzero(resampled >= -1e-9))
    p = max(2 * (tail + 1) / (len(resampled) + 1), 2.0 ** (1 - groups))
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    return Difference(float(observed), low, high, min(p, 1.0))


def _draws(intrusive: NDArray[np.bool_]) -> Iterator[NDArray[np.float32]]:
    """Groups by resamples: how often each is drawn. The first column is the data as it is."""
    generator, count = np.random.default_rng(0), len(intrusive)
    yield np.ones((count, 1), np.float32)
    step = max(_CELLS_AT_ONCE // count, 1)
    for done in range(0, RESAMPLES, step):
        columns = min(step, RESAMPLES - done)
        weights = np.empty((count, columns), np.float32)
        for members in filter(len, (np.flatnonzero(intrusive), np.flatnonzero(~intrusive))):
            size = len(members)
            drawn = generator.integers(size, size=(columns, size)) + size * np.arange(columns)[:, None]
            weights[members] = np.bincount(drawn.ravel(), minlength=columns * size).reshape(columns, size).T
        yield weights


class _GroupCounts:
    """How many traces each group has at each threshold. Both metrics follow from weighted sums of these."""

    def __init__(self, run: HeldOut, groups: NDArray) -> None:
        scores, intrusive = run["score"], run["label"] == 1
        columns = np.searchsorted(groups, run["group"])
        thresholds = sorted_unique(-scores[intrusive])
        levels = np.searchsorted(thresholds, -scores)

        def counts(rows: NDArray, chosen: NDArray[np.bool_], height: int) -> csr_array:
            ones = np.ones(chosen.sum(), np.float32)
            return csr_array((ones, (rows[chosen], columns[chosen])), shape=(height, len(groups)))

        self._hits = counts(levels, intrusive, len(thresholds))
        self._alarms = counts(levels, levels < len(thresholds), len(thresholds))
        self._flagged = counts(run["label"], scores > 0, 2)

    def metrics(self, weights: NDArray[np.float32]) -> NDArray[np.float64]:
        hits, alarms, (false_alarms, caught) = (
            (counts @ weights).astype(np.float64) for counts in (self._hits, self._alarms, self._flagged)
        )
        intrusions = np.where(hits.any(axis=0), hits.sum(axis=0), np.nan)
        precisions = hits.cumsum(axis=0) / alarms.cumsum(axis=0).clip(min=1)
        f1 = 2 * caught / (false_alarms + caught + intrusions)
        return np.array([f1, (hits * precisions).sum(axis=0) / intrusions])
