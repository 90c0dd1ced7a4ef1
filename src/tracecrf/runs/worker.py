"""A worker process of the local launcher."""

import io
import multiprocessing
import os
import pickle
import signal
from contextlib import redirect_stderr, suppress
from multiprocessing.connection import Connection
from threading import Thread

import torch
from hydra.core.singleton import Singleton
from hydra.core.utils import run_job
from omegaconf import open_dict

from tracecrf.runs.failures import CarriedError, describe_error


def serve(pipe: Connection) -> None:
    """Answers each job with its value, its error if it failed, and what it had to say."""
    Thread(target=_end_with_the_sweep, daemon=True).start()
    with suppress(KeyboardInterrupt, EOFError):
        sweep, place, threads, environment = pipe.recv()
        os.environ.clear()
        os.environ.update(environment)
        if "OMP_NUM_THREADS" not in environment:
            torch.set_num_threads(min(threads, torch.get_num_threads()))
            os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        context, task, config, state = pickle.loads(sweep)
        Singleton.set_state(state)
        while True:
            number, overrides = pipe.recv()
            value, failure = None, None
            with redirect_stderr(io.StringIO()) as messages:
                try:
                    own = context.config_loader.load_sweep_config(config, overrides)
                    with open_dict(own):
                        own.hydra.job.id, own.hydra.job.num, own.hydra.launcher.worker = number, number, place
                    result = run_job(task, own, "hydra.sweep.dir", "hydra.sweep.subdir", context)
                    with redirect_stderr(io.StringIO()):  # Hydra adds a line of its own to an error.
                        value = result.return_value
                except CarriedError as carried:
                    failure = describe_error(carried.__cause__ or carried)
                except Exception as error:
                    failure = describe_error(error)
            pipe.send((value, failure, messages.getvalue()))


def _end_with_the_sweep() -> None:
    if sweep := multiprocessing.parent_process():
        sweep.join()
        os.kill(os.getpid(), signal.SIGKILL)
