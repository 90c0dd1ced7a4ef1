"""Lightning's loggers and callbacks from their config groups, and a fit's view of its run's loggers."""

from collections.abc import Iterator, Mapping
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from pytorch_lightning.loggers import Logger, TensorBoardLogger
from pytorch_lightning.utilities import rank_zero_only

from tracecrf.errors import TracecrfError
from tracecrf.models.registry import with_classes
from tracecrf.schemas import check_names, check_options


def build_each(group: str, configs: Mapping[str, Any], own: Mapping[str, str]) -> Iterator[Any]:
    """Where a config leaves one of the keys of `own` as null, it gets that value."""
    for name, config in configs.items():
        if config is None:
            continue
        if not isinstance(config, Mapping) or "_target_" not in config:
            complete = [
                key for key, other in configs.items() if isinstance(other, Mapping) and "_target_" in other
            ]
            check_names(group, [name], complete)
        target = with_classes({"_target_": config["_target_"]})["_target_"]
        options = {key: value for key, value in config.items() if not key.startswith("_")}
        check_options(f"{group}.{name}", target, options, 0)
        filled = {key: value for key, value in own.items() if key in config and config[key] is None}
        try:
            yield instantiate({**config, **filled}, _convert_="all")
        except InstantiationException as error:
            raise TracecrfError(f"the options of {group}.{name} are wrong: {error.__cause__}") from error


class FitLogger(Logger):
    """Writes one fit's curves into its run's logger, by epoch, and leaves that logger open for the next.

    `tag` is a template for the names of metrics, such as `per_fold/{}/3`. Such a fit logs only its losses.
    """

    def __init__(self, logger: Logger, tag: str) -> None:
        self.logger, self.tag = logger, tag

    @property
    def name(self) -> str | None:
        return self.logger.name

    @property
    def version(self) -> int | str | None:
        return self.logger.version

    @property
    def experiment(self) -> Any:
        return self.logger.experiment  # type: ignore[attr-defined]

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        kept = metrics.keys() - {"epoch"} if self.tag == "{}" else metrics.keys() & {"train/loss", "val/loss"}
        named = {self.tag.format(name): metrics[name] for name in kept}
        self.logger.log_metrics(named, int(metrics["epoch"]) if "epoch" in metrics else step)

    def log_hyperparams(self, *arguments: Any, **options: Any) -> None:
        """The run logs them, once."""

    @rank_zero_only
    def finalize(self, status: str) -> None:
        """A process of DDP ends here, and would take what is buffered with it."""
        if isinstance(self.logger, TensorBoardLogger):
            self.logger.experiment.flush()
        else:
            self.logger.save()
