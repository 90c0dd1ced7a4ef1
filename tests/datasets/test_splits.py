import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracecrf.datasets.splits import (
    NEVER_HELD_OUT,
    assign_folds,
    grouped_folds,
    grouped_holdout,
)
from tracecrf.errors import TracecrfError

seeded = settings(max_examples=100, deadline=None, derandomize=True, database=None)
seeds = st.integers(-(2**70), 2**70)
group_sizes = st.lists(st.integers(1, 30), min_size=2, max_size=40)


def pure_groups(normal_sizes, intrusion_sizes):
    sizes = [*normal_sizes, *intrusion_sizes]
    groups = np.repeat(np.arange(len(sizes)), sizes)
    return (groups >= len(normal_sizes)).astype(np.int8), groups


@seeded
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 15)), min_size=1), st.integers(2, 12), seeds)
def test_groups_stay_whole_even_with_both_labels(pairs, folds, seed):
    labels, groups = np.array(pairs).T
    fold = grouped_folds(labels, groups, folds, seed)
    assert set(fold) <= set(range(folds))
    assert len(set(fold)) == min(folds, len(set(groups)))
    for sides in (fold, grouped_holdout(labels, groups, seed)):
        assert len(set(zip(groups, sides, strict=True))) == len(set(groups))


@seeded
@given(group_sizes, group_sizes, st.integers(2, 10), seeds)
def test_no_move_of_a_group_from_the_fullest_fold_improves_balance(normal, intrusion, folds, seed):
    labels, groups = pure_groups(normal, intrusion)
    fold = grouped_folds(labels, groups, folds, seed)
    for label in (0, 1):
        loads = np.bincount(fold[labels == label], minlength=folds)
        _, sizes = np.unique(groups[(labels == label) & (fold == loads.argmax())], return_counts=True)
        assert np.ptp(loads) <= sizes.min()


@seeded
@given(group_sizes, group_sizes, seeds)
def test_holdout_has_both_classes_on_both_sides(normal, intrusion, seed):
    labels, groups = pure_groups(normal, intrusion)
    held_out = grouped_holdout(labels, groups, seed)
    assert set(labels[held_out]) == set(labels[~held_out]) == {0, 1}


@pytest.mark.parametrize("seed", range(10))
def test_holdout_is_a_fifth_and_not_one_sequence(seed):
    labels, groups = pure_groups([19, *[1] * 81], [1] * 20)
    held_out = grouped_holdout(labels, groups, seed)
    assert np.bincount(labels[held_out]).tolist() == [20, 4]
    assert not held_out[0]


def test_stratified_folds_are_even_and_follow_the_seed():
    labels = np.repeat([0, 1], [1003, 105])
    first, again, other = (grouped_folds(labels, np.arange(len(labels)), 10, seed) for seed in (0, 0, 1))
    assert all(np.ptp(np.bincount(first[labels == label])) == 1 for label in (0, 1))
    assert (first == again).all()
    assert (first != other).mean() > 0.8


def test_only_the_papers_split_parts_copies():
    labels, groups = pure_groups([20] * 3, [20] * 3)
    assert len(set(assign_folds("paper", labels, groups, 3, 0)[0][:20])) == 3
    assert len(set(assign_folds("cv", labels, groups, 3, 0)[0][:20])) == 1


def test_normal_traces_alone_can_be_split():
    labels, groups = pure_groups([1] * 10, [])
    assert (assign_folds("holdout", labels, groups, 10, 0)[0] == NEVER_HELD_OUT).sum() == 8


def test_too_few_groups_say_what_to_change():
    labels, groups = pure_groups([5] * 4, [5] * 3)
    with pytest.raises(TracecrfError, match=r"7 groups are too few for 10 folds: set split\.folds=3"):
        assign_folds("cv", labels, groups, 10, 0)
    assert "split.folds=3" in assign_folds("cv", labels, groups, 4, 0)[1][0]
    with pytest.raises(TracecrfError, match="two different intrusion traces"):
        assign_folds("holdout", *pure_groups([5] * 4, [5]), 10, 0)
