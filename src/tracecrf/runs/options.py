"""A run's options: checked, and turned into its name."""

import re
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from functools import cache
from importlib.resources import files
from typing import Any, Literal, cast

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from pydantic import Field, StrictFloat, StrictInt, StrictStr

from tracecrf.datasets.options import SplitOptions
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.results import Run
from tracecrf.hashing import hash_values
from tracecrf.packaged import dotted_keys, packaged_config
from tracecrf.schemas import Options, Switch, checked

_OBJECTIVES = (
    *("average_precision", "auroc", "f1", "mcc", "accuracy", "precision"),
    *("detection_rate", "detection_rate_at_1pct_fpr", "best_f1"),
)


class _RunOptions(Options):
    ngram: StrictInt = Field(ge=1, description="a whole number, 1 or more")
    seed: StrictInt = Field(description="a whole number")
    error_names: Switch
    normal_only: Switch
    arguments: Switch
    alarm_budget: StrictFloat | None = Field(ge=0, lt=1, description="a fraction below 1, such as 0.01")
    objective: Literal[*_OBJECTIVES] | None = Field(description=f"one of {', '.join(_OBJECTIVES)}")  # type: ignore[valid-type]
    ckpt_path: StrictStr | None = Field(description="a path")
    init_from: StrictStr | None = Field(description="a path")


class _TrainerOptions(Options):
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = Field(description="auto, cpu or gpu")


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
    _refuse_unread(options, config)
    if options["init_from"]:
        cast(dict, options["model"])["init_from"] = options["init_from"]
    options |= {group: options.get(group) or {} for group in ("callbacks", "logger")}
    if HydraConfig.initialized() and is_search(HydraConfig.get()):
        options["objective"] = options["objective"] or _OBJECTIVES[0]
    overridden = [override.partition("=")[0].lstrip("+").replace("/", ".") for override in overrides]
    return Run(_name(options), options, overridden)


def is_search(launch: Any) -> bool:
    """Whether Hydra's settings are those of a sweep that picks its runs by what the earlier ones gave."""
    return launch.mode == RunMode.MULTIRUN and not launch.sweeper._target_.endswith(".BasicSweeper")


def _refuse_unread(options: Mapping[str, Any], config: DictConfig) -> None:
    """Refuses an unknown key, unless an interpolation reads it. The model and Lightning check their own."""
    known = _defaults()
    unknown = [key for key in options if key not in known]
    unknown += [
        f"{group}.{key}" for group in ("data", "split") for key in options[group] if key not in known[group]
    ]
    for key in unknown:
        if not re.search(
            rf"\$\{{\.*({re.escape(key)}|{re.escape(key.split('.')[-1])})\b", OmegaConf.to_yaml(config)
        ):
            raise TracecrfError(describe_unknown(key))


@cache
def _defaults() -> dict[str, Any]:
    return {key: value for key, value in packaged_config("config").items() if key != "hydra"}


def _model_groups() -> list[str]:
    return [
        f"model/{each.name}" for each in files("tracecrf.conf").joinpath("model").iterdir() if each.is_dir()
    ]


def describe_unknown(key: str) -> str:
    """Names the real option that is nearest, by its whole name or by its last part."""
    real, wanted = [*dotted_keys(_defaults()), *_model_groups()], key.lower()
    if key in real:
        return f"{key} is an option of model=crf, and the config that is chosen has none of that name"
    last = re.split(r"[./]", wanted)[-1]

    def similarity(option: str) -> float:
        pairs = ((wanted, option), (last, re.split(r"[./]", option)[-1]))
        return sum(
            SequenceMatcher(None, *pair).ratio() * weight for pair, weight in zip(pairs, (1, 2), strict=True)
        )

    return f"there is no option {key}; the nearest is {max(real, key=similarity)}"


def _name(options: Mapping[str, Any]) -> str:
    """Ends with a hash of all options, so that runs that differ in any of them never share a folder."""
    model, data, split = (options[group]["name"] for group in ("model", "data", "split"))
    split += f"-pad{padding}" if (padding := options["split"].get("padding")) else ""
    words = [model, f"n{options['ngram']}", data, split, f"seed{options['seed']}", hash_values(options)[:8]]
    return "_".join(re.sub(r"[^\w-]", "-", str(word), flags=re.ASCII)[:32] for word in words)


def check_options(options: Mapping[str, Any]) -> None:
    checked(_RunOptions, options)
    checked(SplitOptions, options["split"], "split.")
    checked(_TrainerOptions, options["trainer"], "trainer.")
