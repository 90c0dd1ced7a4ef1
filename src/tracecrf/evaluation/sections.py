"""Sorts runs into sections that may be compared, and names what sets each apart."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tracecrf.evaluation.results import Run, Sweep

_SHOWN_ELSEWHERE = ("data", "split", "ngram", "seed", "label")


@dataclass(frozen=True)
class Row:
    """Runs that differ only in their seed."""

    runs: list[Run]
    options: str
    """Their label, and the options that were overridden or that differ among the runs of this model."""

    @property
    def series(self) -> str:
        return f"{self.runs[0].model} {self.options}".strip()

    @property
    def ngram(self) -> Any:
        return self.runs[0].config["ngram"]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.metrics]

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return [run.metrics for run in self.finished]

    def mean(self, key: str) -> float | None:
        values: list[Any] = [metrics.get(key) for metrics in self.metrics]
        return None if None in values or not values else fmean(values)

    def score(self) -> float:
        """For ranking rows: the validation objective if there is one, so that no search picks by its F1."""
        objectives = [run.objective for run in self.finished if run.objective is not None]
        return fmean(objectives) if objectives else self.mean("f1") or 0


@dataclass(frozen=True)
class Section:
    """Runs on the same data and split."""

    title: str
    rows: list[Row]

    @property
    def name(self) -> str:
        """For files. It ends with the data's hash."""
        return re.sub(r"\W+", "_", self.title.replace("split=", ""), flags=re.ASCII).strip("_")[-100:]

    @property
    def finished(self) -> list[Row]:
        return [row for row in self.rows if row.finished]

    @property
    def has_seeds(self) -> bool:
        return any(len(row.runs) > 1 for row in self.rows)

    @property
    def trials(self) -> list[Row]:
        """The rows that were validated, best first."""
        validated = [row for row in self.finished if row.finished[0].objective is not None]
        return sorted(validated, key=Row.score, reverse=True)


def sections_of(sweep: Sweep) -> list[Section]:
    hash_of_config = {json.dumps(run.config["data"]): run.data_hash for run in sweep.finished}
    members = defaultdict(list)
    for run in (*sweep.finished, *sweep.missing):
        data = run.config["data"]
        data_hash = run.data_hash or hash_of_config.get(json.dumps(data), "")
        members[str(data["name"]), describe_split(run.config["split"]), data_hash].append(run)
    return [
        Section(f"{data}, {split}" + (f" (data {data_hash[:8]})" if data_hash else ""), _rows(runs))
        for (data, split, data_hash), runs in sorted(members.items())
    ]


def describe_split(split: Mapping[str, Any]) -> str:
    folds = f", {split['folds']} folds" if split["name"] in ("cv", "paper") else ""
    sample = f", {split['sample']} traces" if split.get("sample") else ""
    padding = f", amid {split['padding']} normal calls" if split.get("padding") else ""
    return f"split={split['name']}{folds}{sample}{padding}"


def _rows(runs: Sequence[Run]) -> list[Row]:
    families = defaultdict(list)
    for run in runs:
        families[run.model, str(run.config.get("label") or "")].append(run)
    rows = defaultdict[tuple, dict[str, Run]](dict)
    for (model, label), family in families.items():
        # A missing run has no list of unused options, so it takes what all finished ones left unused.
        unused = [set(run.unused) for run in family if run.metrics] or [set()]
        options = [_in_use(run, run.unused if run.metrics else set.intersection(*unused)) for run in family]
        overridden = {key for run in family for key in run.overridden}
        shown = {key for own in options for key in own if key in overridden or _differs(key, options)}
        for run, own in zip(family, options, strict=True):
            words = [f"{key.removeprefix('model.')}={_text(own[key])}" for key in own if key in shown]
            key = model, " ".join(filter(None, [label, *words])), in_order(run.config["ngram"])
            rows[key].setdefault(str(run.config["seed"]), run)
    return [
        Row(sorted(seeds.values(), key=lambda run: in_order(run.config["seed"])), key[1])
        for key, seeds in sorted(rows.items())
    ]


def _in_use(run: Run, unused: Iterable[str]) -> dict[str, Any]:
    ignored = tuple(f"{key}." for key in (*unused, "logger"))
    return {key: value for key, value in flat_options(run.config) if not f"{key}.".startswith(ignored)}


def _differs(key: str, options: Sequence[Mapping[str, Any]]) -> bool:
    """An option of one encoder, say, does not differ just because runs with another encoder lack it."""
    is_of_part = key.count(".") > 1
    return len({_text(own.get(key)) for own in options if key in own or not is_of_part}) > 1


def _text(value: Any) -> str:
    if isinstance(value, float):  # A search draws all sixteen digits.
        value = float(f"{value:.6g}")
    return value if isinstance(value, str) else json.dumps(value)


def in_order(value: Any) -> tuple[float, str]:
    """A sort key for options that should be numbers, but may not be in a run that failed."""
    return (value, "") if isinstance(value, int) else (float("inf"), str(value))


def flat_options(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        key = f"{prefix}{name}"
        is_identity = name in ("name", "_target_") and not key.startswith("model.peer.")
        if key in _SHOWN_ELSEWHERE or is_identity:
            continue
        if (
            prefix == "model."
            and name != "peer"
            and isinstance(value, Mapping)
            and value.keys() & {"name", "_target_"}
        ):
            yield key, str(value.get("name") or value.get("_target_")).rpartition(".")[2]
        if key in ("model.pooling", "callbacks", "logger") and isinstance(value, Mapping):
            yield key, "+".join(value) or "none"
        if isinstance(value, Mapping):
            yield from flat_options(value, f"{key}.")
        else:
            yield key, value
