"""Imported only by the process that a sweep's workers are forked from, so that they share its imports."""

import atexit
import gc
import os
import signal
from importlib import import_module

signal.signal(signal.SIGINT, signal.SIG_IGN)  # The sweep answers Ctrl-C, and ends its workers.
atexit.register(os._exit, 0)  # Freeing torch's million objects would keep the sweep's output open.
gc.disable()
for module in ("task", "experiment"):
    import_module(f"tracecrf.runs.{module}")
gc.freeze()
gc.set_threshold(200_000)
gc.enable()
