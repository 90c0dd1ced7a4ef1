"""Saves small detectors, and their scores, for later releases to be tested against.

When the format version rises, make this save what is new in it. The fixtures of a released version are never
rewritten.
"""

import json
import sys
import tempfile
from pathlib import Path

from tracecrf.detection.accepting import accepted
from tracecrf.detection.storage import FORMAT_VERSION
from tracecrf.readers.reading import read_traces

TESTS = Path(__file__).parents[1] / "tests"
FOLDER = TESTS / "detection/saved"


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
    (FOLDER / f"scores-{FORMAT_VERSION}.json").write_text(json.dumps(scores) + "\n")


if __name__ == "__main__":
    main()
