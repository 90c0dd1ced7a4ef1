import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from examples import ENCODERS, MODELS, fitted, synthetic
from fuzz_detector import run_case
from services import SHELL, service_log

from tracecrf import Detector, TracecrfError, read_traces
from tracecrf.datasets.loading import load_dataset
from tracecrf.detection import storage

SAVED = Path(__file__).with_name("saved")


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, name) for name in (*MODELS, "profile") if name not in ("knn", "ensemble")]
    + [(2, name) for name in (*MODELS, *ENCODERS[1:], "poolings") if name != "ensemble"],
)
def test_saved_detectors_score_as_they_did_and_can_be_saved_again(version, name, tmp_path):
    expected = json.loads((SAVED / f"scores-{version}.json").read_text())
    traces = load_dataset("sample").traces.take(expected["traces"])
    Detector.load(SAVED / f"{name}-{version}.safetensors").save(tmp_path / "again")
    for path in (SAVED / f"{name}-{version}.safetensors", tmp_path / "again"):
        np.testing.assert_allclose(Detector.load(path).score(traces), expected[name], rtol=1e-4, atol=1e-4)


def test_saving_replaces_a_released_detector_and_no_other_tensors(tmp_path):
    for earlier in ("crf-1", "stide-3"):
        (path := tmp_path / earlier).write_bytes((SAVED / f"{earlier}.safetensors").read_bytes())
        fitted("nb").save(path)
        assert Detector.load(path).name == "nb"
    safetensors.numpy.save_file({"weights": np.ones(2)}, tmp_path / "theirs", {"description": "A network"})
    with pytest.raises(TracecrfError, match="will not replace"):
        fitted("nb").save(tmp_path / "theirs")


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (3, "crf"),
        (3, "stide"),
        *((4, name) for name in ("crf", "stide", "rules", "kinds", "tcn", "ensemble")),
    ],
)
def test_saved_detectors_of_recordings_score_as_they_did(version, name, tmp_path):
    expected = json.loads((SAVED / f"scores-{version}.json").read_text())[name]
    Detector.load(SAVED / f"{name}-{version}.safetensors").save(tmp_path / "again")
    scores = Detector.load(tmp_path / "again").score(read_traces(SAVED / f"log-{version}.strace"))
    np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-4)


def test_a_detector_file_cannot_name_a_class_to_import(detector, tmp_path):
    description, arrays = storage.read(detector)
    description["options"]["encoder"] = {"_target_": "this.Encoder"}
    storage.write(tmp_path / "detector", description, arrays)
    with pytest.raises(TracecrfError, match="is not a detector"):
        Detector.load(tmp_path / "detector")
    assert "this" not in sys.modules


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    safetensors.numpy.save_file(
        {}, tmp_path / "detector", {"format_version": str(storage.FORMAT_VERSION + 1)}
    )
    with pytest.raises(TracecrfError, match="upgrade tracecrf"):
        Detector.load(tmp_path / "detector")


def test_damage_is_refused_or_changes_nothing(detector, tmp_path):
    content, generator, traces = detector.read_bytes(), np.random.default_rng(0), synthetic(1, 2, 2).traces
    refused = 0
    for trial in range(300):
        damaged, place = bytearray(content), generator.integers(len(content) if trial % 2 else 1500)
        damaged[place] ^= 1 << generator.integers(8)
        (tmp_path / "detector").write_bytes(damaged if trial % 5 else content[:place])
        try:
            loaded = Detector.load(tmp_path / "detector")
        except TracecrfError:
            refused += 1
        else:
            assert loaded.score(traces).tolist() == fitted("crf").score(traces).tolist()
    assert refused > 290


def test_nonsense_with_a_right_checksum_is_refused_or_scans(tmp_path):
    outcomes = Counter(run_case(seed, tmp_path / "detector") for seed in range(300))
    assert outcomes["refused"] > outcomes["scanned"] > 0


@pytest.mark.parametrize("name", ["crf", "stide"])
def test_a_detector_of_format_3_can_still_accept(name, tmp_path, command):
    fine, other = (tmp_path / "fine", tmp_path / "other")
    fine.write_text(service_log("web", 7, SHELL, requests=20))
    other.write_text(service_log("store", 7, SHELL, requests=20))
    old, new = SAVED / f"{name}-3.safetensors", tmp_path / "new"
    assert [command("scan", old, fine)[0], command("accept", old, fine, "--output", new)[0]] == [1, 0]
    assert [command("scan", new, log)[0] for log in (fine, other)] == [0, 1]
