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
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback
from torch.utils.data import DataLoader
from tracecrf.training.settings import Settings

from benchmarks.harness import Row, data_folder, require
from benchmarks.plain import PlainTagger, padded_batch
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.models.tagger.model import Tagger
from tracecrf.packaged import packaged_config
from tracecrf.training.context import FitContext
from tracecrf.training.datamodule import Batch, TraceDataModule
from tracecrf.training.examples import Examples
from tracecrf.training.fitting import Fitter
from tracecrf.training.tagger_fit import train_tagger

EPOCHS, PEER_BATCHES = 4, 8


def now(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peer_epoch(tagger: Tagger, data: TraceDataModule, settings: Settings, device: str) -> float:
    examples, members = data.train.examples, np.concatenate(data.train.members)
    longest = np.maximum.reduceat(examples.frames.lengths, examples.offsets[:-1])
    parts = np.array_split(members[np.argsort(longest[members], kind="stable")], len(data.train))
    sample = [examples.take(parts[int((at + 0.5) * len(parts) / PEER_BATCHES)]) for at in range(PEER_BATCHES)]
    peer = PlainTagger(tagger, settings, data.total_weight).to(device).eval()

    ours = Batch(sample[1], tagger.network, training=True)
    with torch.no_grad():
        expected = torch.stack(list(tagger.network(ours.inputs).values()))
        log_odds, _ = peer(padded_batch(sample[1], tagger, peer.emitter, ours))
    # pytorch-crf loses the digits of a log Z near 0.
    require(
        torch.allclose(log_odds.clamp(min=-20), expected.clamp(min=-20), atol=1e-4), "the log-odds differ"
    )

    tagger.float()
    batches = [padded_batch(part, tagger, peer.emitter, Batch(part, tagger.network, True)) for part in sample]
    times: list[float] = []
    logging.getLogger("pytorch_lightning.utilities.rank_zero").setLevel(logging.ERROR)
    Trainer(
        accelerator=device,
        devices=1,
        max_epochs=1,
        callbacks=LambdaCallback(on_train_batch_end=lambda *_: times.append(now(device))),
        **dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        ),
    ).fit(peer.float().train(), DataLoader([batches[0], *batches], batch_size=None))
    return (times[-1] - times[0]) / len(batches) * len(parts)


def epoch(name: str, data: LabelledTraces, encoder: str, device: str) -> Row:
    fitter = Fitter(
        data, model={"name": "crf", "encoder": packaged_config("model", "encoder", encoder)}, ngram=6
    )
    corpus, settings = fitter.corpus.take(np.arange(len(data.labels))), fitter.learner.settings
    tagger, times = Tagger.for_corpus(corpus, **fitter.learner.options), [now(device)]
    context = FitContext(device=torch.device(device), on_epoch=lambda _: times.append(now(device)))
    train_tagger(tagger, corpus, None, settings, context, EPOCHS)
    dealt = TraceDataModule(Examples.of(corpus, tagger, settings.max_frames), None, settings, context.seed)
    first, *later = np.diff(times)
    note = f"{len(dealt.train)} batches; the first epoch, which builds them, ends after {first:.1f} s"
    peer_seconds = peer_epoch(tagger, dealt, settings, device)
    return Row(f"An epoch on {name}, {encoder}", float(np.median(later)), "pytorch-crf", peer_seconds, note)


def run(device: str) -> Iterator[Row]:
    fhids = Path(os.environ.get("FHIDS", data_folder() / "FHIDS"))
    sets: dict[str, object] = {"ADFA-LD": "adfa_ld"}
    if fhids.is_dir():
        sets["FHIDS"] = {"normal": f"{fhids}/normal", "intrusion": f"{fhids}/attack"}
    warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
    for encoder in ("conv", "gru"):
        for name, data in sets.items():
            yield epoch(name, data, encoder, device)
