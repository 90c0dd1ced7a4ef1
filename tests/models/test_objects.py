"""The tagger reads what calls touch."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from examples import fit, part

from tracecrf import Detector, Traces
from tracecrf.datasets.memory import from_memory
from tracecrf.traces import NO_OBJECT, Object, Process, Source

FILES = [f"/srv/secret_{name}.db" for name in "wxyz"]


def opening(runs):
    """Each run opens these paths in turn, with more calls between them than a window holds."""
    others = ["fstat", "read", "read", "lseek", "read", "poll", "close"]
    paths = sorted({path for run in runs for path in run})
    numbers = [
        number for run in runs for path in run for number in (1 + paths.index(path), *[0] * len(others))
    ]
    return replace(
        Traces.from_calls([["openat", *others] * len(run) for run in runs]),
        objects=np.array(numbers, np.uint32),
        object_table=[NO_OBJECT, *(Object("read", path) for path in paths)],
        sources=(Source("log", "strace", has_objects=True),),
    )


def in_two_orders(seed):
    """Both classes open the same files, equally often, and a temporary one whose name never recurs."""
    generator, runs = np.random.default_rng(seed), []
    for order in [(0, 1, 2, 3)] * 40 + [(0, 2, 1, 3)] * 20:
        rounds = [FILES[at] for at in np.roll(order, generator.integers(4))] * generator.integers(3, 30)
        runs.append([f"/tmp/job{generator.integers(10**9)}", *rounds])
    return from_memory(opening(runs), [0] * 40 + [1] * 20, groups=range(60))


@cache
def by_order(context):
    options = {} if context == "counts" else part(f"context/{context}")
    return fit(in_two_orders(0), ngram=6, options={"min_batches": 8, **options})


@pytest.mark.parametrize("context", ["counts", "tcn", "none"])
def test_which_file_follows_which_tells_the_classes_apart(context, tmp_path):
    by_order(context).save(tmp_path / "detector")
    test, detector = in_two_orders(1), Detector.load(tmp_path / "detector")
    assert (detector.score(test.traces) > 0).tolist() == (test.labels == 1).tolist()
    assert detector.arguments
    assert b"secret" not in (tmp_path / "detector").read_bytes()


def test_without_objects_they_are_alike():
    detector = fit(in_two_orders(0), options={"read_objects": False, "min_batches": 1})
    same_calls = opening([FILES * 5, FILES[::-1] * 5])
    first, second = detector.score(same_calls)
    assert first == pytest.approx(second)
    assert first < 0


def test_a_new_name_counts_as_its_folder():
    def data(names):
        runs = [[*FILES, f"{folder}/{name}"] for folder in ("/srv/pages", "/etc/keys") for name in names]
        return from_memory(opening(runs), [0] * len(names) + [1] * len(names), groups=range(2 * len(names)))

    detector, test = fit(data("ghijklmnopqr")), data("stu")
    assert (detector.score(test.traces) > 0).tolist() == (test.labels == 1).tolist()


def test_objects_arrive_in_pieces_as_they_do_whole():
    tagger, whole = by_order("counts").model, opening([FILES[::-1] * 40])
    states = np.zeros(1, tagger.state_type)
    for part_ in np.split(np.arange(len(whole.calls)), [1, 13, 14, 500, 901]):
        columns = {"calls": whole.calls[part_], "objects": whole.objects[part_]}
        tagger.advance(states, replace(whole, offsets=np.array([0, len(part_)]), **columns))
    np.testing.assert_allclose(tagger.log_odds(states), tagger.whole_log_odds(whole), atol=1e-9)


def test_attacks_that_only_the_rules_can_see_do_not_make_the_tagger_flag_normal_recordings():
    def recordings(seed, normal, attacks):
        generator, runs = np.random.default_rng(seed), range(normal + attacks)
        traces = Traces.from_calls([generator.choice(["read", "poll", "close"], 200).tolist() for _ in runs])
        labels, opens = np.repeat([0, 1], [normal, attacks]), np.zeros(len(traces.calls), np.uint32)
        opens[traces.offsets[:-1]] = 1 + labels
        traces = replace(
            traces,
            objects=opens,
            object_table=[NO_OBJECT, Object("read", FILES[0]), Object("read", "/etc/shadow")],
            sources=tuple(Source(f"{run}.log", "strace", capture=run, has_objects=True) for run in runs),
            source_ids=np.array(runs, np.int32),
            process_table=[Process(str(run), "/bin/server") for run in runs],
        )
        return from_memory(traces, labels, groups=runs)

    detector = fit(recordings(0, 60, 120), options={"read_objects": False, "min_batches": 16})
    test = recordings(1, 100, 20)
    flagged = detector.score(test.traces) > 0
    assert flagged[100:].all()
    assert flagged[:100].mean() <= 0.02
