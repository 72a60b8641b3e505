import numpy as np
import pandas as pd
import pytest

from corral.data.features import Features
from corral.data.splits import assign_folds, forward_blocks
from corral.errors import CorralError


def features_of(numbers):
    return Features(np.asarray(numbers, np.float32), np.zeros((len(numbers), 0), np.int32))


def random_features(n_rows):
    return features_of(np.random.default_rng(0).normal(size=(n_rows, 3)))


def stay_together(folds, keys):
    return pd.Series(folds).groupby(keys).nunique().max() == 1


def test_strata_are_spread_evenly_and_the_seed_decides():
    strata = np.repeat([5, 9, -1], [70, 29, 1])
    folds, again, other = (
        assign_folds(random_features(100), n_folds=4, seed=s, strata=strata) for s in (0, 0, 1)
    )
    assert np.ptp(pd.crosstab(strata, folds).to_numpy(), axis=1).max() == 1
    assert np.bincount(folds).tolist() == [25] * 4
    assert (folds == again).all()
    assert (folds != other).any()


def test_copies_stay_together_even_with_gaps():
    source = np.random.default_rng(0).integers(3000, size=6000)
    features = random_features(3000)[source]
    features.numbers[:, 0] = np.where(np.arange(6000) % 2, np.nan, -np.nan)
    folds = assign_folds(features, n_folds=5, seed=0, strata=source % 2)
    assert stay_together(folds, source)
    assert np.ptp(np.bincount(folds)) < 30


def test_natural_repeats_are_split():
    numbers = np.random.default_rng(0).integers(3, size=(900, 3))
    assert not stay_together(assign_folds(features_of(numbers), n_folds=3, seed=0), numbers @ [1, 3, 9])


def test_groups_and_copies_across_groups_stay_together():
    source = np.r_[np.arange(199), 0]
    groups = np.array([f"g{row // 5}" for row in range(200)])
    for seed in range(5):
        folds = assign_folds(random_features(200)[source], n_folds=4, seed=seed, groups=groups)
        assert stay_together(folds, groups)
        assert stay_together(folds, source)
        assert np.ptp(np.bincount(folds)) <= 5


def test_too_few_rows_or_groups_give_fewer_folds():
    assert sorted(assign_folds(random_features(3), n_folds=5, seed=0)) == [0, 1, 2]
    assert set(assign_folds(random_features(9), n_folds=5, seed=0, groups=[0] * 8 + [1])) == {0, 1}
    with pytest.raises(CorralError, match="each of 9 rows"):
        assign_folds(random_features(9), n_folds=5, seed=0, groups=[0, 1])


def test_blocks_run_forward_and_keep_ties():
    times = np.random.default_rng(0).integers(50, size=1000)
    blocks = forward_blocks(times, 5)
    assert stay_together(blocks, times)
    assert (np.diff(blocks[np.argsort(times)]) >= 0).all()
    assert np.ptp(np.bincount(blocks)) < 50
    assert forward_blocks(["02/03/2024", "13/01/2024", "01/04/2024"], 5).tolist() == [1, 0, 2]
    with pytest.raises(CorralError, match="row 2"):
        forward_blocks([1, None, 3], 2)
