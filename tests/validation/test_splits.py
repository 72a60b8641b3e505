import datetime

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import TimeSeriesSplit

from corral.errors import CorralError
from corral.validation.splits import make_splits, row_structure


def random_rows(n_rows):
    return np.random.default_rng(0).normal(size=(n_rows, 3))


def folds_of(numbers, n_folds, seed=0, **options):
    folds = np.full(len(numbers), -1)
    for fold, split in enumerate(
        make_splits(row_structure(numbers, n_folds=n_folds, **options), n_folds, seed)
    ):
        assert sorted([*split.train, *split.validation]) == list(range(len(numbers)))
        folds[split.validation] = fold
    return folds


def stay_together(folds, keys):
    return pd.Series(folds).groupby(keys).nunique().max() == 1


LABELS = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [72, 20, 8]))
RARE = LABELS == 2


@pytest.mark.parametrize(
    "targets",
    [
        LABELS,
        np.where(LABELS == 1, -100, LABELS),
        np.array(["a", "b", "c"])[LABELS],
        RARE.astype(np.float32)[:, None],
        np.eye(3)[LABELS],
        np.eye(3)[LABELS] * 0.7 + 0.1,
        np.c_[np.arange(100) % 2, RARE],
    ],
)
def test_a_rare_class_is_spread_evenly_however_it_is_written(targets):
    for seed in range(3):
        assert np.bincount(folds_of(random_rows(100), 4, seed, targets=targets)[RARE]).tolist() == [2] * 4


def test_amounts_are_stratified_by_quantile_and_sequences_not_at_all():
    amounts = np.random.default_rng(0).lognormal(size=100)
    folds = folds_of(random_rows(100), 5, targets=amounts)
    assert np.bincount(folds[amounts.argsort()[-10:]]).tolist() == [2] * 5
    assert row_structure(random_rows(100), targets=np.arange(700).reshape(100, 7)).strata is None


def test_the_seed_decides():
    folds, again, other = (folds_of(random_rows(100), 4, seed) for seed in (0, 0, 1))
    assert np.bincount(folds).tolist() == [25] * 4
    assert (folds == again).all()
    assert (folds != other).any()


def test_the_only_example_of_a_class_is_always_trained_on():
    labels = np.r_[np.arange(11) % 2, 2]
    assert np.flatnonzero(folds_of(random_rows(12), 3, targets=labels) < 0).tolist() == [11]
    assert folds_of(random_rows(12), 3, targets=np.arange(12.0)).min() == 0


def test_copies_stay_together_even_with_missing_values():
    source = np.random.default_rng(0).integers(3000, size=6000)
    numbers = random_rows(3000)[source]
    numbers[:, 0] = np.where(np.arange(6000) % 2, np.nan, -np.nan)
    folds = folds_of(numbers, 5, targets=source % 2)
    assert stay_together(folds, source)
    assert np.ptp(np.bincount(folds)) < 30


@pytest.mark.parametrize("form", [list, torch.tensor, pd.Categorical, lambda ids: [f"g{id}" for id in ids]])
def test_groups_and_copies_across_groups_stay_together(form):
    source, groups = np.r_[np.arange(199), 0], np.arange(200) // 5
    for seed in range(3):
        folds = folds_of(random_rows(200)[source], 4, seed, groups=form(groups))
        assert stay_together(folds, groups)
        assert stay_together(folds, source)
        assert np.ptp(np.bincount(folds)) <= 5


def test_too_few_rows_or_groups_give_fewer_folds():
    assert sorted(folds_of(random_rows(3), 5)) == [0, 1, 2]
    assert set(folds_of(random_rows(9), 5, groups=[0] * 8 + [1])) == {0, 1}
    assert folds_of(random_rows(1), 5).tolist() == [-1]


@pytest.mark.parametrize(
    ("times", "embargo"),
    [
        (torch.arange(120), 5),
        (np.arange(120) / 2, "2.5"),
        (pd.date_range("2024", periods=120, freq="h", tz="Asia/Tokyo"), datetime.timedelta(hours=5)),
        (list(pd.date_range("2024", periods=120).strftime("%d/%m/%Y")), "5 days"),
    ],
)
def test_forward_splits_match_scikit_learn(times, embargo):
    splits = make_splits(row_structure(random_rows(120), times=times, embargo=embargo), 6, 0)
    expected = TimeSeriesSplit(3, test_size=20, gap=5).split(range(120))
    for split, (train, validation) in zip(splits, expected, strict=True):
        assert split.train.tolist() == train.tolist()
        assert split.validation.tolist() == validation.tolist()


def test_unordered_times_keep_their_ties_and_give_contiguous_units():
    times = np.random.default_rng(0).integers(50, size=1000)
    structure = row_structure(random_rows(1000), times=times)
    for split in make_splits(structure, 6, 0):
        assert times[split.train].max() + 1 == times[split.validation].min()
    assert stay_together(structure.independent_units, times)
    assert set(np.diff(structure.independent_units[np.argsort(times)])) == {0, 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [0, 1]}, "each of 9 rows"),
        ({"times": 3}, "each of 9 rows"),
        ({"targets": [0, 1]}, "need 9 rows"),
        ({"groups": [0] * 9}, "two or more groups"),
        ({"times": [0] * 9}, "two or more times"),
        ({"times": [1, None, *range(7)]}, "row 2"),
        ({"groups": range(9), "times": range(9)}, "both were given"),
        ({"embargo": 2}, "Pass times"),
        ({"times": range(9), "embargo": 9}, "Shorten"),
        ({"times": range(9), "embargo": -1}, "from 0 up"),
        ({"times": range(9), "embargo": "48h"}, "a number in their units"),
        ({"times": pd.date_range("2024", periods=9), "embargo": 2}, "a duration"),
        ({"times": pd.date_range("2024", periods=9), "embargo": "soon"}, "a duration"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(CorralError, match=message):
        folds_of(random_rows(9), 3, **options)
