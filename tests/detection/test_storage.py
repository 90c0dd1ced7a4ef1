import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from examples import MODELS, fitted, synthetic
from fuzz_detector import run_case

from tracecrf import Detector, TracecrfError
from tracecrf.datasets.loading import load_dataset

SAVED = Path(__file__).with_name("saved")


@pytest.mark.parametrize("name", [*MODELS, "profile"])
def test_detectors_of_format_1_score_as_they_did(name):
    expected = json.loads((SAVED / "scores-1.json").read_text())
    traces = load_dataset("sample").traces.take(expected["traces"])
    scores = Detector.load(SAVED / f"{name}-1.safetensors").score(traces)
    np.testing.assert_allclose(scores, expected[name], rtol=1e-4, atol=1e-4)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    safetensors.numpy.save_file({}, tmp_path / "detector", {"format_version": "3"})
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
