"""The tagger's options: which parts it is asked to have, and which it gets."""

from collections.abc import Iterator, Mapping
from inspect import signature
from typing import Any

import numpy as np

from tracecrf.errors import TracecrfError
from tracecrf.models.corpus import Corpus
from tracecrf.models.registry import (
    CONTEXTS,
    ENCODERS,
    NO_PART,
    POOLINGS,
    class_of_part,
    is_registered,
    portable_part,
    with_classes,
)
from tracecrf.models.tagger.counts import Counts
from tracecrf.models.tagger.encoders import Concatenation, Convolution
from tracecrf.models.tagger.poolings import AnyStretch
from tracecrf.models.tagger.settings import Settings
from tracecrf.packaged import packaged_config
from tracecrf.schemas import check_names

_PARTS = ("encoder", "context", "pooling")
_MOST_KINDS = 50
_DEEP = 25
"""How many times the convolution's time a GRU takes over a window."""
_HEAVY_STEP = 25_000
"""A step of fewer windows gains nothing from more threads, and is no faster on an H100 than on one core."""


def read_options(config: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults of `conf/model/CONFIG.yaml`, and with their classes imported.

    A part that is given replaces the default one. Other options are merged.
    """
    known = {key: value for key, value in packaged_config("model", config).items() if key != "name"}
    check_names("model", given, known)
    options = known | dict(given)
    for key, value in given.items():
        if key not in _PARTS and isinstance(known[key], Mapping):
            if not isinstance(value, Mapping):
                raise TracecrfError(f"model.{key} has options of its own, and cannot be {value!r}")
            check_names(f"model.{key}", value, known[key])
            options[key] = {**known[key], **value}
    options = with_classes(options)
    options |= {part: _own_part(part, options[part]) for part in ("encoder", "context")}
    pooling_weights(options["pooling"])
    Settings.of(options)
    return options


def _own_part(part: str, config: Any) -> dict[str, Any]:
    """Where a user sets `_target_` over one of our configs, its name and the options of our class go."""
    if not isinstance(config, Mapping):
        raise TracecrfError(f"model.{part} has options of its own: choose one with model/{part}={config}")
    try:
        ours = with_classes(packaged_config("model", part, str(config.get("name"))))
    except FileNotFoundError:
        return dict(config)
    if config.get("_target_") in (None, ours.get("_target_")):
        return dict(config)
    taken = {"_target_", "span", *signature(config["_target_"]).parameters}
    return {key: value for key, value in config.items() if key in taken or key not in ours}


def pooling_weights(poolings: Mapping[str, Any]) -> dict[str, float]:
    """Of those that have any."""
    for name, part in poolings.items():
        if not isinstance(part, Mapping) or type(part.get("weight")) not in (int, float):
            raise TracecrfError(f"model.pooling.{name} needs a _target_, and a number as its weight")
    weights = {name: float(part["weight"]) for name, part in poolings.items() if part["weight"]}
    if not weights or not all(0 < weight < np.inf for weight in weights.values()):
        raise TracecrfError("model.pooling needs weights of 0 or more, and at least one above 0")
    return weights


def for_network(options: Mapping[str, Any], corpus: Corpus) -> dict[str, Any]:
    """The constructor's options, without the parts that nothing reads or that this corpus cannot train."""
    classes = {
        name: class_of_part(POOLINGS, f"model.pooling.{name}", options["pooling"][name])
        for name in pooling_weights(options["pooling"])
    }
    has_attacks, is_cut = corpus.labels.any(), corpus.is_cut
    # Pieces of traces would teach every part but the chain that normal processes are short.
    trained = {
        name: kind
        for name, kind in classes.items()
        if issubclass(kind, AnyStretch) or not (is_cut or (kind.supervised and not has_attacks))
    } or classes
    context = options["context"]
    if (
        is_cut
        or not any(issubclass(kind, AnyStretch) for kind in trained.values())
        or not (has_attacks or context.get("_target_") is Counts)
    ):
        context = {"name": NO_PART}
    is_read = any(kind.reads_encoder for kind in trained.values())
    priors, has_rules = dict(options["priors"]), corpus.traces.process_table is not None
    if options["new_call"] and not has_rules and _makes_no_rare_call(corpus):  # Rules judge new calls.
        priors["unknown_call"] = [options["new_call"], 0.0]
    return _without_settings(options) | {
        "priors": priors,
        "kinds": _kinds(corpus, context) if options["tags"] == "kinds" else [],
        "encoder": options["encoder"]
        if is_read
        else with_classes(packaged_config("model", "encoder", NO_PART)),
        "context": context,
        "pooling": {name: options["pooling"][name] for name in trained},
    }


def _makes_no_rare_call(corpus: Corpus) -> bool:
    """Whether each call of the normal traces is made by two groups or more, so that new ones hardly come."""
    calls = corpus.index.level(1)
    is_rare = corpus.statistics.normal[calls] == 1
    return not (is_rare.any() and corpus.group_frequencies(corpus.comparable())[calls][is_rare].any())


def _kinds(corpus: Corpus, context: Mapping[str, Any]) -> list[str]:
    kinds = [] if corpus.kinds is None else sorted(set(corpus.kinds[corpus.labels == 1]) - {""})
    if not 2 <= len(kinds) <= _MOST_KINDS:
        raise TracecrfError(
            f"model.tags=kinds needs 2 to {_MOST_KINDS} kinds of attack to train on, and there are "
            f"{len(kinds)}: keep each kind in a folder of its own, name it in a table's label column, or set "
            "data.kind_pattern"
        )
    if context.get("name") == NO_PART:
        raise TracecrfError("model.tags=kinds needs a context, and so five groups of normal traces or more")
    return kinds


def unused_parts(asked: Mapping[str, Any], held: Mapping[str, Any]) -> list[str]:
    return [part for part in ("encoder", "context") if asked[part] != held[part]]


def notes(asked: Mapping[str, Any], held: Mapping[str, Any]) -> Iterator[str]:
    """On the parts that a fitted tagger lacks, and on those that a detector file could not yet name."""
    for part in unused_parts(asked, held):
        yield f"The {part}, {portable(asked)[part]['name']}, is unused with this data and pooling."
    if unused := [name for name in pooling_weights(asked["pooling"]) if name not in held["pooling"]]:
        yield f"These poolings are unused, since this data cannot train them: {', '.join(unused)}."
    parts = [(ENCODERS, held["encoder"]), (CONTEXTS, held["context"])]
    for group, part_config in parts + [(POOLINGS, each) for each in held["pooling"].values()]:
        if "_target_" in part_config and not is_registered(group, part_config):
            name, target = portable_part(group, part_config)["name"], part_config["_target_"]
            yield (
                "The saved detector opens only where a package has the entry point "
                f'{name} = "{target.__module__}:{target.__qualname__}" in the group {group}.'
            )


def portable(options: Mapping[str, Any]) -> dict[str, Any]:
    """The constructor's options, with each part named by its entry point."""
    return _without_settings(options) | {
        "encoder": portable_part(ENCODERS, options["encoder"]),
        "context": portable_part(CONTEXTS, options["context"]),
        "pooling": {name: portable_part(POOLINGS, part) for name, part in options["pooling"].items()},
    }


def is_heavy(corpus: Corpus, options: Mapping[str, Any]) -> bool:
    """By the arithmetic of a step: roughly its batch's distinct windows, times the cost of one."""
    index, per_trace = corpus.index, np.diff(corpus.sequences.counts.indptr).mean()
    windows = min(per_trace * options["batch_size"], index.size - index.level(index.n).start)
    is_shallow = options["encoder"].get("_target_") in (Convolution, Concatenation)
    is_shallow &= options["context"].get("_target_") in (Counts, None)
    return windows * (1 if is_shallow else _DEEP) >= _HEAVY_STEP


def _without_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in Settings.model_fields}
