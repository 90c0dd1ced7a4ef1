"""Trains two models on traces in memory, and takes the better one to new data. It writes no files."""

import random

import tracecrf

USUAL = ["openat", "read", "read", "write", "close"]
ATTACKS = {"shell": ["dup2", "dup2", "execve"], "exfiltration": ["socket", "connect", "sendto"]}


def record(count: int, seed: int) -> tuple[list[list[str]], list[str]]:
    """Made-up traces, and each one's kind of attack. `tracecrf.read_traces` reads real ones."""
    chance = random.Random(seed)
    kinds = chance.choices(["", *ATTACKS], weights=[6, 1, 1], k=count)
    traces = [[*chance.choices(USUAL, k=20), *ATTACKS.get(kind, []), *USUAL] for kind in kinds]
    return traces, kinds


traces, kinds = record(200, seed=0)
labels = [bool(kind) for kind in kinds]
results = [
    tracecrf.train(traces, labels, kinds=kinds, model=model, ngram=3, objective="average_precision")
    for model in ({"name": "svm", "C": 10}, "nb")
]
for result in results:
    print(f"{result.metrics['model']}: held-out F1 {result.metrics['f1']:.3f}")

best = max(results, key=lambda result: result.metrics["validation"]["average_precision"])
held_out = best.predictions
print("Wrong verdicts:", held_out["index"][held_out["verdict"] != held_out["label"]].tolist())

traces, kinds = record(100, seed=1)
metrics = best.detector.evaluate(traces, [bool(kind) for kind in kinds], kinds=kinds)
for kind, counts in metrics["per_kind"].items():
    print(f"New {kind} attacks: {counts['true_positives']} of {counts['traces']} detected")
