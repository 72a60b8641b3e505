import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, load_iris, load_wine
from sklearn.neighbors import KNeighborsRegressor

from corral.validation.dependence import Dependence, find_dependence
from corral.validation.flattery import flattery_warning
from corral.validation.splits import make_splits, row_structure


def partition(units):
    return pd.factorize(units)[0].tolist()


def growth(shuffled=False):
    """Animals weighed eight times. Age explains most of the weight, and the animal most of the rest."""
    rng = np.random.default_rng(0)
    animal, age = np.divmod(rng.permutation(320) if shuffled else np.arange(320), 8)
    return animal, age, age + 0.7 * rng.normal(size=40)[animal] + 0.2 * rng.normal(size=320)


def random_walks(n_rows=400):
    walks = np.random.default_rng(0).normal(size=(n_rows, 5)).cumsum(axis=0)
    return walks[:, :4], walks[:, 4]


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_column_of_units_is_found_as_numbers_or_as_categories(shuffled):
    animal, age, weight = growth(shuffled)
    for numbers, codes in ((np.c_[age, (animal - 20) / 7], None), (age[:, None], animal[:, None] + 2)):
        (found,) = find_dependence(numbers, codes, weight, False, ["a", "b"])
        assert (found.kind, found.column) == ("groups", "b")
        assert partition(found.groups) == partition(animal)


@pytest.mark.parametrize("shuffled", [False, True])
def test_units_are_found_by_their_constant_columns(shuffled):
    rng = np.random.default_rng(0)
    patient = (rng.permutation(600) if shuffled else np.arange(600)) // 4
    traits = np.c_[rng.integers(20, 80, 150), rng.normal(170, 10, 150).round(), rng.integers(50, 110, 150)]
    numbers = np.c_[rng.normal(size=(600, 3)).round(1), traits[patient]]
    (found,) = find_dependence(numbers, None, rng.integers(2, size=150)[patient], None, "uvwxyz")
    assert partition(found.groups) == partition(patient)
    assert found.column is None
    assert "150 groups by 'x', 'y', 'z'" in found.description


def test_units_are_found_when_cases_come_before_controls():
    rng = np.random.default_rng(0)
    patient = np.arange(360) // 6
    numbers = rng.normal(size=(60, 6))[patient] + 0.5 * rng.normal(size=(360, 6))
    (found,) = find_dependence(np.c_[numbers, patient], None, patient < 30, None)
    assert partition(found.groups) == partition(patient)
    (found,) = find_dependence(numbers, None, patient < 30, None)
    assert partition(found.groups) == partition(patient // 5)


def test_an_amount_in_whole_numbers_and_an_idle_identifier_are_not_units():
    rng = np.random.default_rng(0)
    age, clerk = rng.integers(18, 80, (2, 1000))
    assert (
        find_dependence(np.c_[age, clerk], None, np.sin(age / 5) + 0.05 * rng.normal(size=1000), False) == []
    )


def test_time_order_is_found_in_the_rows_or_in_a_column():
    numbers, y = random_walks()
    (found,) = find_dependence(numbers, None, y, False)
    assert (found.kind, found.column, found.times.tolist()) == ("time", None, list(range(400)))
    for step in (np.arange(400), np.arange(400)[::-1], np.random.default_rng(0).permutation(400)):
        (found,) = find_dependence(np.c_[numbers[step], step], None, y[step], False, "abcdt")
        assert (found.column, found.times.tolist()) == ("t", step.tolist())


def test_a_running_total_is_in_time_order_only_beside_a_date():
    numbers = np.c_[np.random.default_rng(0).normal(size=100), np.arange(100)]
    assert find_dependence(numbers, None, np.arange(100.0) ** 2, False, "ab") == []
    assert find_dependence(numbers, None, np.arange(100.0) ** 2, False, "ab", dates="b")[0].column == "b"


def test_rows_that_share_a_date_are_a_matter_of_time():
    day, hour, y = growth(shuffled=True)
    (found,) = find_dependence(np.c_[hour, day], None, y, False, ["a", "b"], dates=["b"])
    assert (found.kind, found.column) == ("time", "b")


@pytest.mark.parametrize("load", [load_breast_cancer, load_diabetes, load_digits, load_iris, load_wine])
def test_ordinary_tables_raise_no_suspicion_and_sorting_is_not_time(load):
    numbers, y = load(return_X_y=True)
    classes = load is not load_diabetes
    assert find_dependence(numbers, None, y, classes) == []

    rng = np.random.default_rng(0)
    category = rng.integers(5, size=len(y))
    numbers = numbers + category[:, None] * numbers.std(axis=0)
    y = y if classes else y + 100 * category
    for keys in ([y], [category], [y, category], [numbers[:, 2]]):
        order = np.lexsort([rng.permutation(len(y)), *keys])
        found = find_dependence(numbers[order], category[order, None] + 2, y[order], classes)
        assert "time" not in [each.kind for each in found]


def test_copies_raise_no_suspicion():
    numbers, y = (np.repeat(each, 3, axis=0) for each in load_diabetes(return_X_y=True))
    assert find_dependence(numbers, None, y, False, units=row_structure(numbers).units) == []


WINDOWS = sliding_window_view(random_walks()[0], 12, axis=0)  # [rows, channels, steps]
TOKENS = np.random.default_rng(0).integers(30, size=3000)


@pytest.mark.parametrize(
    ("inputs", "embargo"),
    [
        (WINDOWS, 11),
        (WINDOWS.transpose(0, 2, 1), 11),
        (WINDOWS.reshape(-1, 48), 11),
        (WINDOWS.transpose(0, 2, 1).reshape(-1, 48), 11),
        (WINDOWS[:, 0, ::-1], 11),
        (WINDOWS[::5, 0], 2),
        (WINDOWS[::6], 1),
        (sliding_window_view(TOKENS, 64)[::16], 3),
    ],
)
def test_the_overlap_of_windows_is_the_embargo(inputs, embargo):
    (found,) = find_dependence(inputs, None, None, None)
    assert (found.kind, found.embargo, found.times.tolist()) == ("windows", embargo, list(range(len(inputs))))


def test_shuffled_windows_are_put_in_order_and_disjoint_ones_pass():
    kept = np.random.default_rng(0).permutation(len(WINDOWS))[:300]
    (found,) = find_dependence(WINDOWS[kept], None, None, None)
    assert found.times.argsort().tolist() == kept.argsort().tolist()
    for train, validation in make_splits(found.structure(row_structure(np.empty((300, 0)))), 6, 0):
        assert kept[train].max() + 12 <= kept[validation].min()
    assert find_dependence(TOKENS.reshape(-1, 30), None, TOKENS.reshape(-1, 30), True) == []


@pytest.mark.parametrize(
    ("numbers", "targets"),
    [
        (np.empty((50, 0)), np.arange(50)),
        (np.ones((50, 5)), np.arange(50.0)),
        (np.arange(50.0), np.ones(50)),
        (np.full((50, 4), np.nan), np.arange(50) % 2),
        (np.r_[np.inf, np.arange(49.0)][:, None], np.full(50, np.nan)),
    ],
)
def test_degenerate_tables_raise_no_suspicion(numbers, targets):
    assert find_dependence(numbers, None, targets, None) == []


def validation_losses(numbers, y, structure):
    losses = np.full(len(y), np.nan)
    for train, validation in make_splits(structure, 6, 0):
        predictions = KNeighborsRegressor(2).fit(numbers[train], y[train]).predict(numbers[validation])
        losses[validation] = (predictions - y[validation]) ** 2
    return losses


def test_the_warning_shows_both_figures_and_the_remedy():
    animal, age, weight = growth()
    numbers = np.c_[age / 3, animal]
    usual = row_structure(numbers, targets=weight)
    (found,) = find_dependence(numbers, None, weight, False, ["age", "Chick"])
    losses = [validation_losses(numbers, weight - age, each) for each in (usual, found.structure(usual))]
    warning = flattery_warning(found, *losses, figure=lambda loss: f"RMSE {loss**0.5:.2f}")
    assert (
        f"RMSE {losses[0].mean() ** 0.5:.2f} on random rows, but RMSE {losses[1].mean() ** 0.5:.2f}"
        in warning
    )
    assert "groups=X['Chick'] (--group 'Chick'" in warning
    assert flattery_warning(found, *losses[::-1]) is None


def test_forward_losses_are_compared_on_the_rows_that_both_validated():
    numbers, y = random_walks()
    usual = row_structure(numbers, targets=y)
    (found,) = find_dependence(numbers, None, y, False)
    losses = [validation_losses(numbers, y, each) for each in (usual, found.structure(usual))]
    assert f"loss {losses[0][200:].mean():.3g} on random rows" in flattery_warning(found, *losses)


def test_chance_and_small_increases_seldom_warn():
    rng = np.random.default_rng(0)
    groups = np.arange(400) // 20
    found = Dependence("groups", "", groups=groups)
    draws = rng.exponential(size=(200, 2, 20))[..., groups]  # the rows of a group err together
    assert np.mean([flattery_warning(found, *pair) is not None for pair in draws]) < 0.07
    assert flattery_warning(found, draws[0, 0], 1.1 * draws[0, 0]) is None
    assert flattery_warning(found, draws[0, 0], 1.3 * draws[0, 0]) is not None
