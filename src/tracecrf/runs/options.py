"""A run's options: checked, and turned into its name."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from tracecrf.errors import TracecrfError
from tracecrf.evaluation.results import Run
from tracecrf.hashing import hash_values

_SPLITS = ("holdout", "cv", "paper", "given")
_ACCELERATORS = ("auto", "cpu", "cuda")


def plan_run(config: DictConfig, overrides: Sequence[str] = ()) -> Run:
    options = {
        str(key): OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        if OmegaConf.is_config(value := config[cast(str, key)])
        else value
        for key in config
        if key != "hydra"
    }
    for group in ("model", "data", "split"):
        if not isinstance(section := options.get(group), dict) or "name" not in section:
            raise TracecrfError(f"the {group} config needs a name, as in `name: mine`")
    overridden = [override.partition("=")[0].lstrip("+") for override in overrides]
    return Run(_name(options), options, overridden)


def _name(options: Mapping[str, Any]) -> str:
    """Ends with a hash of all options, so that runs that differ in any of them never share a folder."""
    model, data, split = (options[group]["name"] for group in ("model", "data", "split"))
    words = [model, f"n{options['ngram']}", data, split, f"seed{options['seed']}", hash_values(options)[:8]]
    return "_".join(re.sub(r"[^\w-]", "-", str(word), flags=re.ASCII)[:32] for word in words)


def check_options(options: Mapping[str, Any]) -> None:
    def require(option: str, value: Any, valid: bool, expected: str) -> None:
        if not valid:
            raise TracecrfError(f"{option} must be {expected}, not {value!r}")

    ngram, seed, budget = options["ngram"], options["seed"], options["alarm_budget"]
    split, folds = options["split"]["name"], options["split"]["folds"]
    accelerator, error_names = options["trainer"]["accelerator"], options["error_names"]
    require("ngram", ngram, type(ngram) is int and ngram >= 1, "a whole number, 1 or more")
    require("seed", seed, type(seed) is int, "a whole number")
    require("split.name", split, split in _SPLITS, f"one of {', '.join(_SPLITS)}")
    require("split.folds", folds, type(folds) is int and folds >= 2, "a whole number, 2 or more")
    require("trainer.accelerator", accelerator, accelerator in _ACCELERATORS, "auto, cpu or cuda")
    require("error_names", error_names, type(error_names) is bool, "true or false")
    is_share = type(budget) in (int, float) and 0 <= budget < 1
    require("alarm_budget", budget, budget is None or is_share, "a fraction below 1, such as 0.01")
