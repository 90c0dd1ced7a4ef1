"""Saves small detectors, and their scores, for later releases to be tested against.

When the format version rises, make this save what is new in it. The fixtures of a released version are never
rewritten.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from tracecrf import Detector, train
from tracecrf.detection.accepting import accepted
from tracecrf.detection.learning import learn
from tracecrf.detection.storage import FORMAT_VERSION
from tracecrf.readers.reading import read_traces

TESTS = Path(__file__).parents[1] / "tests"
FOLDER = TESTS / "detection/saved"


def learned(folder: Path) -> Detector:
    from services import normal_logs

    logs = normal_logs("web")
    paths = [folder / f"learned-{number}.strace" for number in range(len(logs))]
    for path, text in zip(paths, logs, strict=True):
        path.write_text(text)
    learn(list(map(str, paths)), folder / "learned.safetensors")
    return Detector.load(folder / "learned.safetensors")


def taggers(folder: Path) -> dict[str, Detector]:
    """Trained with attacks, and with no say for the rules, which would hide their scores."""
    from services import INTRUSIONS, service_log

    deeds = {"normal": [], **{name: calls for name, (calls, _) in list(INTRUSIONS.items())[:2]}}
    for name, calls in deeds.items():
        (kind := folder / ("normal" if name == "normal" else f"attacks/{name}")).mkdir(parents=True)
        for seed in range(8):
            (kind / f"{seed}.strace").write_text(service_log("web", seed, calls, requests=5 + seed))
    data = {"normal": folder / "normal", "intrusion": folder / "attacks"}
    models = {"kinds": {"tags": "kinds"}, "tcn": {"context": "tcn"}, "ensemble": "ensemble"}
    options = {"data": data, "ngram": 3, "trainer.max_epochs": 1}
    return {
        name: replace(train(model=model, **options).detector, profile=None) for name, model in models.items()
    }


def main() -> None:
    sys.path.append(str(TESTS / "support"))
    from services import DATE, INTRUSIONS, fit_logs, normal_logs, read_logs, service_log

    log = FOLDER / f"log-{FORMAT_VERSION}.strace"
    log.write_text(
        "".join(
            service_log("web", 5, calls, requests=3)
            for calls, _ in [(DATE, ""), ([], ""), *INTRUSIONS.values()]
        )
    )
    scores = {}
    with tempfile.TemporaryDirectory() as folder:
        fine = read_logs(Path(folder), service_log("web", 3, DATE))
        for model in ("crf", "stide"):
            detector, _ = accepted(fit_logs(Path(folder), normal_logs("web", "store"), model), fine)
            detector.save(FOLDER / f"{model}-{FORMAT_VERSION}.safetensors")
            scores[model] = detector.score(read_traces(log)).tolist()
        for name, detector in {"rules": learned(Path(folder)), **taggers(Path(folder))}.items():
            detector.save(FOLDER / f"{name}-{FORMAT_VERSION}.safetensors")
            scores[name] = detector.score(read_traces(log)).tolist()
    (FOLDER / f"scores-{FORMAT_VERSION}.json").write_text(json.dumps(scores) + "\n")


if __name__ == "__main__":
    main()
