"""Synthetic traces, the bundled sample, and detectors fitted on them."""

import csv
import gzip
import sys
from functools import cache
from importlib.resources import files
from pathlib import Path

import numpy as np

from tracecrf import Traces
from tracecrf.datasets.loading import load_dataset
from tracecrf.datasets.memory import from_memory
from tracecrf.datasets.splits import grouped_holdout
from tracecrf.packaged import packaged_config
from tracecrf.training.fitting import Fitter

MODELS = ["crf", "ensemble", "crf_copied", "nb", "svm", "markov", "stide", "knn"]
ENCODERS = ["conv", "gru", "lstm", "transformer", "none"]
CONTEXTS = ["context/tcn", "context/gru", "context/transformer", "context/none"]
POOLINGS = ["stretch", "marginals", "damped_mean", "attention", "tfidf", "kernel"]
TRACECRF = str(Path(sys.executable).with_name("tracecrf"))
JOBS = [
    ["openat", "fstat", "read", "read", "close"],
    ["poll", "recvfrom", "sendto"],
    ["openat", "write", "write", "fsync", "close"],
    ["poll", "poll", "getpid"],
]
ATTACK = ["socket", "connect", "dup2", "dup2", "dup2", "execve", "brk", "mmap", "mmap", "read", "write"] * 2


def normal_calls(generator, jobs=40):
    return [call for job in generator.integers(len(JOBS), size=jobs) for call in JOBS[job]]


def attacked_calls(generator):
    return normal_calls(generator, generator.integers(5, 30)) + ATTACK + normal_calls(generator, 10)


def labelled(normal, attacks):
    labels = [0] * len(normal) + [1] * len(attacks)
    return from_memory(Traces.from_calls([*normal, *attacks]), labels)


def synthetic(seed=0, normal=120, attacks=12):
    generator = np.random.default_rng(seed)
    return labelled(
        [normal_calls(generator, generator.integers(20, 60)) for _ in range(normal)],
        [attacked_calls(generator) for _ in range(attacks)],
    )


def shifted_mix(seed=0, normal=60, attacks=40, length=100):
    """Normal traces read and then write. Intrusions keep to one of the two, so no stretch gives them away."""
    generator = np.random.default_rng(seed)

    def phase(call):
        return generator.choice([call, "poll", "close"], length, p=[0.8, 0.1, 0.1]).tolist()

    return labelled(
        [phase("read") + phase("write") for _ in range(normal)],
        [phase(call) + phase(call) for call in np.resize(["read", "write"], attacks).tolist()],
    )


def fit(data, model="crf", ngram=4, chosen=None, options=None, **settings):
    quick = {"validation": {"most_fits": 1}, "batch_size": 64} if model == "crf" else {}
    fitter = Fitter(data, model={"name": model, **quick, **(options or {})}, ngram=ngram, **settings)
    chosen = np.arange(len(data.labels)) if chosen is None else np.asarray(chosen)
    detector = fitter.fit(chosen)
    fitter.prepare_to_watch(detector, chosen)
    return detector


@cache
def fitted(variant):
    """A model, a part of the tagger, or the ensemble's `mix` on data that the chain cannot tell apart."""
    if variant in MODELS:
        return fit(synthetic(), variant)
    if variant == "mix":
        return fit(shifted_mix(), "ensemble", 1)
    options = part(variant) | ({"batch_size": 24} if variant in CONTEXTS else {})
    return fit(data_for(variant), ngram=2 if variant in POOLINGS else 4, options=options)


def part(variant):
    group = "encoder" if variant in ENCODERS else "context" if variant in CONTEXTS else "pooling"
    return {group: packaged_config("model", group, variant.removeprefix("context/"))}


def data_for(variant, *arguments):
    return (shifted_mix if variant == "mix" else synthetic)(*arguments)


def busy(seed=0, normal=150, attacks=50):
    """Both classes have every window. An attack has more `read` than usual, for some hundred calls."""
    generator = np.random.default_rng(seed)

    def run(reads):
        shares = [reads, *[(1 - reads) / 3] * 3]
        return generator.choice(
            ["read", "poll", "close", "write"], generator.integers(200, 400), p=shares
        ).tolist()

    return labelled([run(0.25) for _ in range(normal)], [run(0.55) for _ in range(attacks)])


def sample_holdout(seed):
    data = load_dataset("sample")
    held_out = grouped_holdout(data.labels, data.groups, seed)
    return data, np.flatnonzero(~held_out), np.flatnonzero(held_out)


def foreign_marks():
    """By process name, whether each call of the sample is foreign."""
    marks = {}
    with gzip.open(files("tracecrf.datasets") / "sample" / "sample.csv.gz", "rt") as table:
        for row in csv.DictReader(table):
            marks.setdefault(row["process"], []).append(row["foreign"] == "1")
    return marks


def strace_log(processes, exits=True):
    """Interleaves the processes, whose PIDs count from 100."""
    lines = []
    for position in range(max(map(len, processes)) + 1):
        for pid, calls in enumerate(processes, 100):
            start = f"{pid} {1700000000 + len(lines) / 1000:.6f}"
            if position < len(calls):
                lines.append(f'{start} {calls[position]}(3, "secret") = 0\n')
            elif position == len(calls) and exits:
                lines.append(f"{start} +++ exited with 0 +++\n")
    return "".join(lines)
