"""An epoch of the tagger, beside the same network on pytorch-crf in plain Lightning.

The peer's batches are sorted by length, which spares it most of the padding. It is timed on a sample of them,
spread evenly over the lengths, and scaled. FHIDS is looked for in the data folder, unpacked, as `FHIDS`.
"""

import logging
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from benchmarks.harness import Row, data_folder, require
from benchmarks.plain import PlainTagger, padded_batch
from tracecrf import TaggerModule, TraceDataModule
from tracecrf.training.datamodule import Batch
from tracecrf.training.devices import threads
from tracecrf.training.examples import Examples
from tracecrf.training.inputs import Prepared

EPOCHS, PEER_BATCHES = 4, 8


def now(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def fit(module: LightningModule, loader: DataLoader, device: str, epochs: int, hook: str) -> list[float]:
    """The time at each call of a callback's hook."""
    times: list[float] = []
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    timer = LambdaCallback(**{hook: lambda *_: times.append(now(device))})
    Trainer(
        accelerator=device, devices=1, max_epochs=epochs, limit_val_batches=0, callbacks=timer, **quiet
    ).fit(module, loader)
    return times


def peer_epoch(module: TaggerModule, batches: list[Batch], examples: Examples, device: str) -> float:
    """`examples` are those of the batches."""
    tagger, total_weight = module.tagger.to(device), batches[0].total_weight
    longest = np.maximum.reduceat(np.diff(examples.ranges).ravel(), examples.offsets[:-1])
    parts = np.array_split(np.argsort(longest, kind="stable"), len(batches))
    sample = [examples.take(parts[int((at + 0.5) * len(parts) / PEER_BATCHES)]) for at in range(PEER_BATCHES)]
    ours = [Prepared(Batch(part, True, total_weight), tagger, module.settings) for part in sample]
    peer = PlainTagger(tagger, module.settings, total_weight).to(device)
    padded = [padded_batch(each, peer.emitter) for each in ours]
    with torch.no_grad():
        log_odds = peer(padded[1])[0], tagger.network(ours[1].inputs)["stretch"]
    # pytorch-crf loses the digits of a log Z near 0.
    require(torch.allclose(*(each.clamp(min=-20) for each in log_odds), 1e-3, 1e-2), "the log-odds differ")
    times = fit(peer, DataLoader([padded[0], *padded], batch_size=None), device, 1, "on_train_batch_end")
    return (times[-1] - times[0]) / len(padded) * len(parts)


def own_epoch(data: TraceDataModule, device: str, **options: object) -> tuple[TaggerModule, float, str]:
    """The trained module, the median seconds of an epoch, and a note on its steps."""
    module, loader = TaggerModule.for_data(data, **options), data.train_dataloader()
    first, *later = np.diff(fit(module, loader, device, EPOCHS + 1, "on_train_epoch_start"))
    seconds = float(np.median(later))
    steps = f"{len(loader)} steps of {1e3 * seconds / len(loader):.1f} ms"
    return module, seconds, f"{steps}; the first epoch, which builds the batches, takes {first:.1f} s"


def epochs(name: str, data: TraceDataModule, context: str, device: str) -> Iterator[Row]:
    """On a GPU, also beside one core, and with CUDA graphs."""
    work, (module, seconds, note) = f"An epoch on {name}, {context}", own_epoch(data, device, context=context)
    batches = list(data.train_dataloader())
    places = {start: place for place, start in enumerate(first_positions(data.examples))}
    dealt = np.array([places[start] for batch in batches for start in first_positions(batch.examples)])
    peer_seconds = peer_epoch(module, batches, data.examples.take(dealt), device)
    yield Row(work, seconds, "pytorch-crf", peer_seconds, note)
    if device == "cuda":
        with threads(1):
            yield Row(work, seconds, "one core", *own_epoch(data, "cpu", context=context)[1:])
        _, seconds, note = own_epoch(data, device, context=context, cuda_graphs=True)
        yield Row(f"{work}, CUDA graphs", seconds, "pytorch-crf", peer_seconds, note)


def first_positions(examples: Examples) -> list[int]:
    return examples.ranges[examples.offsets[:-1], 0].tolist()


def run(device: str) -> Iterator[Row]:
    sets: dict[str, object] = {"ADFA-LD": "adfa_ld"}
    if (fhids := Path(os.environ.get("FHIDS", data_folder() / "FHIDS"))).is_dir():
        sets["FHIDS"] = {"normal": f"{fhids}/normal", "intrusion": f"{fhids}/attack"}
    warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
    logging.getLogger("pytorch_lightning.utilities.rank_zero").setLevel(logging.ERROR)
    for name, data in sets.items():
        for context in ("counts", "tcn"):
            yield from epochs(name, TraceDataModule(data=data), context, device)
