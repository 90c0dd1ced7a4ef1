"""Every Hydra program imports this file, so it imports tracecrf only when it is used."""

from collections.abc import Sequence

from hydra._internal.core_plugins import basic_sweeper  # Hydra's own config names this class.
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class BasicSweeper(basic_sweeper.BasicSweeper):
    def validate_batch_is_legal(self, batch: Sequence[Sequence[str]]) -> None:
        """The first batch plans them all."""
        from tracecrf.runs.sweeps import plan

        if self.batch_index == 1 and self.config and self.overrides and self.hydra_context:
            plan(
                self.config,
                [job for jobs in self.overrides for job in jobs],
                self.hydra_context.config_loader,
            )


class LocalLauncher(Launcher):
    def __init__(self, n_jobs: int) -> None:
        self.n_jobs = n_jobs

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.sweep = hydra_context, task_function, config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from tracecrf.runs.pool import run_jobs

        return run_jobs(*self.sweep, dict(enumerate(job_overrides, initial_job_idx)), self.n_jobs)
