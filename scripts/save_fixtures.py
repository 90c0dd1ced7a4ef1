"""Saves a small detector of each model, and its scores, for later releases to be tested against.

Run it when the format version rises. The fixtures of a released version are never rewritten.
"""

import json
from pathlib import Path

import numpy as np

from tracecrf.datasets.loading import load_dataset
from tracecrf.detection.storage import FORMAT_VERSION
from tracecrf.packaged import packaged_config
from tracecrf.training.fitting import Fitter

FOLDER = Path(__file__).parents[1] / "tests/detection/saved"


def main() -> None:
    data = load_dataset("sample")
    train, test = np.arange(0, len(data.labels), 4), np.arange(1, len(data.labels), 15)
    scores = {"traces": test.tolist()}

    def save(label: str, model: str, ngram: int, **options: object) -> None:
        fitter = Fitter(data, model={"name": model, **options}, ngram=ngram, error_names=model == "markov")
        detector = fitter.fit(train)
        fitter.prepare_to_watch(detector, train)
        detector.save(FOLDER / f"{label}-{FORMAT_VERSION}.safetensors")
        scores[label] = detector.score(data.traces.take(test)).tolist()

    for model in ("crf", "crf_copied", "nb", "svm", "markov", "stide", "knn"):
        save(model, model, 3)
    # The chain is enough for the sample, and would be left to work alone.
    poolings = [packaged_config("model", "pooling", name) for name in ("mix", "marginals", "attention")]
    pooling = {name: part for parts in poolings for name, part in parts.items() if name != "stretch"}
    for name in ("kernel", "neighbours"):
        pooling[name]["landmarks"] = 16
    save("poolings", "crf", 2, embedding_size=4, pooling=pooling)
    for name in ("gru", "lstm", "transformer", "none"):
        save(name, "crf", 2, embedding_size=4, encoder=packaged_config("model", "encoder", name))
    (FOLDER / f"scores-{FORMAT_VERSION}.json").write_text(json.dumps(scores) + "\n")


if __name__ == "__main__":
    main()
