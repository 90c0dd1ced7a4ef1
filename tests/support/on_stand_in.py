"""Runs the life cycle of each named model or part on the stand-in device, and prints what came of it."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import stand_in
import torch
from examples import MODELS, data_for, part

from tracecrf import Detector
from tracecrf.training.fitting import Fitter
from tracecrf.training.setup import FitSetup


def life_cycle(variant, folder):
    data, test = data_for(variant, 0, 30, 10), data_for(variant, 1, 10, 10)
    options = {} if variant in MODELS else part(variant)
    if variant in ("crf", "ensemble") or options:
        name = "ensemble" if variant in ("ensemble", "mix") else "crf"
        options = {"name": name, "min_batches": 8, "validation": {"most_fits": 1}, **options}
    fitter = Fitter(
        data, model={"name": variant} | options, ngram=1 if variant == "mix" else 3, device=stand_in.DEVICE
    )
    context = FitSetup()
    context.trainer.update(strategy=stand_in.NAME, max_epochs=2)
    before = stand_in.StandIn.operations
    detector = fitter.fit(np.arange(40), context)
    fitted = stand_in.StandIn.operations
    findings = detector.scan(test.traces)
    scored = stand_in.StandIn.operations
    detector.save(folder / "detector")
    scores = [finding["score"] for finding in findings]
    for device in ("cpu", stand_in.DEVICE):
        np.testing.assert_allclose(
            Detector.load(folder / "detector", device).score(test.traces), scores, atol=1e-9
        )
    ranked = np.mean(np.array(scores[10:])[:, None] > scores[:10])
    return {"fitted there": fitted > before, "scored there": scored > fitted, "ranked": ranked}


if __name__ == "__main__":
    with stand_in.StandIn(), tempfile.TemporaryDirectory() as scratch:
        with pytest.raises(RuntimeError, match="two devices"):
            torch.ones(2).to(stand_in.DEVICE) + torch.ones(2)
        print(json.dumps({variant: life_cycle(variant, Path(scratch)) for variant in sys.argv[1:]}))
