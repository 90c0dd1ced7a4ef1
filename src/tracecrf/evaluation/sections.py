"""Sorts runs into sections that may be compared, and names what sets each apart."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tracecrf.evaluation.paper import follows_paper
from tracecrf.evaluation.results import Run, Sweep

_SHOWN_ELSEWHERE = ("data", "split", "ngram", "seed", "model.name", "model.encoder.name")


@dataclass(frozen=True)
class Row:
    run: Run
    options: str
    """The options that were overridden, or that differ among the section's runs of this model."""
    series: str
    """The model, those options, and the seed if the section has several."""

    @property
    def ngram(self) -> Any:
        return self.run.config["ngram"]


@dataclass(frozen=True)
class Section:
    """Runs on the same data and split."""

    title: str
    rows: list[Row]

    @property
    def finished(self) -> list[Row]:
        return [row for row in self.rows if row.run.metrics]

    @property
    def beside_paper(self) -> bool:
        return any(follows_paper(row.run) for row in self.finished)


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
    return f"split={split['name']}" + (
        f", {split['folds']} folds" if split["name"] in ("cv", "paper") else ""
    )


def _rows(runs: Sequence[Run]) -> list[Row]:
    several_seeds = len({str(run.config["seed"]) for run in runs}) > 1
    options = [dict(flat_options(run.config)) for run in runs]
    rows = []
    for run, own in zip(runs, options, strict=True):
        siblings = [
            (other, theirs) for other, theirs in zip(runs, options, strict=True) if other.model == run.model
        ]
        shown = " ".join(
            f"{key.removeprefix('model.')}={value}"
            for key, value in own.items()
            if any(key in other.overridden or theirs.get(key, value) != value for other, theirs in siblings)
        )
        seed = f"seed={run.config['seed']}" if several_seeds else ""
        rows.append(Row(run, shown, " ".join(filter(None, [run.model, shown, seed]))))
    return sorted(
        rows,
        key=lambda row: (row.run.model, row.options, *map(in_order, (row.run.config["seed"], row.ngram))),
    )


def in_order(value: Any) -> tuple[float, str]:
    """A sort key for options that should be numbers, but may not be in a run that failed."""
    return (value, "") if isinstance(value, int) else (float("inf"), str(value))


def flat_options(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in config.items():
        key = f"{prefix}{name}"
        if key in _SHOWN_ELSEWHERE or name == "_target_":
            continue
        if key == "model.encoder" and isinstance(value, Mapping):
            yield key, str(value.get("name") or value.get("_target_")).rpartition(".")[2]
        if key == "model.pooling" and isinstance(value, Mapping):
            yield key, "+".join(value)
        if isinstance(value, Mapping):
            yield from flat_options(value, f"{key}.")
        else:
            yield key, value if isinstance(value, str) else json.dumps(value)
