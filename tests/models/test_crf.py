from dataclasses import replace

import numpy as np
import pytest
import torch
from examples import (
    ATTACK,
    attacked_calls,
    fit,
    fitted,
    foreign_marks,
    labelled,
    normal_calls,
    sample_holdout,
    shifted_mix,
    synthetic,
)

from tracecrf import Traces
from tracecrf.models.profile import FRAME


def test_the_score_is_above_zero_just_where_viterbi_tags_an_intrusion():
    detector, generator = fitted("crf"), np.random.default_rng(5)
    traces = Traces.from_calls([normal_calls(generator, 9) + ATTACK[:length] for length in range(12)])
    chain, windows = detector.model.chain, detector.model.index.windows(traces)
    emissions = torch.from_numpy(np.c_[np.zeros(len(windows.rows)), chain.gains[windows.rows] - chain.stay])
    tags = chain.crf.decode(emissions, offsets=torch.from_numpy(traces.offsets)).numpy()
    flagged = np.add.reduceat(tags, traces.offsets[:-1]) > 0
    assert 0 < flagged.sum() < len(traces)
    assert flagged.tolist() == (detector.score(traces) > 0).tolist()
    assert detector.model.tags(traces, 0.0).tolist() == tags.astype(bool).tolist()


@pytest.mark.parametrize("model", ["crf", "stide"])
def test_length_neither_raises_an_alarm_nor_hides_a_late_attack(model):
    short = Traces.from_calls([normal_calls(np.random.default_rng(1), 250), ATTACK])
    body, attack = np.split(short.calls, short.offsets[1:2])
    long = np.tile(body, 10_000_000 // len(body))
    calls = np.concatenate([long, long, attack])
    traces = replace(short, calls=calls, offsets=np.array([0, len(long), len(calls)]))
    assert (fitted(model).score(traces) > 0).tolist() == [False, True]


def test_calls_that_training_never_saw_count_as_evidence():
    assert fitted("crf").score(Traces.from_calls([["ptrace"] * 30])) > 0


def test_a_heap_layout_that_only_the_attacks_had_is_no_evidence():
    generator = np.random.default_rng(0)
    usual, shifted = (
        ["mmap", "brk", "lseek", "ioctl", "mmap"],
        ["mmap", "lseek", "brk", "ioctl", "brk", "mmap"],
    )
    normal = [usual + normal_calls(generator) for _ in range(30)]
    detector = fit(labelled(normal, [shifted + attacked_calls(generator) for _ in range(30)]))
    calls = shifted + normal_calls(generator)
    assert (detector.score(Traces.from_calls([calls, calls + ["brk"] * 60])) > 0).tolist() == [False, True]


def test_one_stray_call_is_no_intrusion():
    calls = normal_calls(np.random.default_rng(3))
    assert fitted("crf").score(Traces.from_calls([[*calls, "ptrace", *calls]])) < 0


@pytest.mark.parametrize("model", ["crf", "svm", "nb", "markov"])
def test_innocent_processes_of_an_intrusive_capture_teach_nothing(model):
    generator = np.random.default_rng(0)
    captured = [attacked_calls(generator) if at % 10 == 0 else normal_calls(generator) for at in range(100)]
    data = labelled([normal_calls(generator) for _ in range(100)], captured)
    captures = np.arange(200) // 10
    detector = fit(replace(data, groups=captures, captures=captures), model, 3)
    test = synthetic(seed=9)
    assert (detector.score(test.traces) > 0).tolist() == (test.labels == 1).tolist()


def test_the_profile_is_fitted_only_where_the_chain_falls_short():
    assert not len(fitted("crf").model.profile)
    assert len(fitted("profile").model.profile)
    test = shifted_mix(seed=1)
    assert ((fitted("profile").score(test.traces) > 0) == test.labels).mean() > 0.98


def test_the_profile_judges_every_frame_of_a_long_trace():
    detector = fit(shifted_mix(length=FRAME // 2), ngram=1)
    usual, odd = shifted_mix(1, 1, 1, FRAME // 2).traces
    traces = Traces.from_calls(
        [usual * 9 + usual[:99], usual * 9 + odd + usual * 9, usual * 9 + usual[:999] + odd]
    )
    assert (detector.model.profile.score(states_after(detector, traces)) > 0).tolist() == [False, True, True]


def states_after(detector, traces):
    states = np.zeros(len(traces), detector.model.state_type)
    detector.model.advance(states, traces)
    return states


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_spans_find_the_foreign_stretch_of_held_out_sample_runs(seed):
    data, train, test = sample_holdout(seed)
    held_out, marks = data.traces.take(test), foreign_marks()
    found = []
    for process, finding in zip(held_out.processes, fit(data, "crf", 6, train).scan(held_out), strict=True):
        if any(foreign := marks[process]):
            spanned = [
                at for span in finding["spans"] for at in range(span["first_call"], span["last_call"] + 1)
            ]
            found.append(any(foreign[at] for at in spanned) and len(spanned) <= 2 * sum(foreign))
    assert len(found) >= 5
    assert np.mean(found) >= 0.9
