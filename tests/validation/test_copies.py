import numpy as np
import pandas as pd
import pytest

from corral.validation.splits import row_structure

SOURCE = np.random.default_rng(0).permutation(np.r_[np.arange(300), np.arange(100), np.arange(50)])


def copied(columns=8, levels=None):
    """Rows and random labels, a third of them repeated once or twice."""
    rng = np.random.default_rng(1)
    originals = rng.integers(levels, size=(300, columns)) if levels else rng.normal(size=(300, columns))
    return originals[SOURCE].astype(float), rng.integers(2, size=300)[SOURCE]


def jitter(numbers, size):
    return numbers + size * np.random.default_rng(2).normal(size=numbers.shape)


def partition(units):
    return pd.factorize(units)[0].tolist()


@pytest.mark.parametrize(("columns", "size"), [(3, 1e-4), (8, 1e-6), (8, 0.02), (40, 0.05), (1500, 0.05)])
def test_jittered_copies_are_one_unit(columns, size):
    numbers, labels = copied(columns)
    numbers = jitter(numbers, size) * np.linspace(1, 3, columns) + 100
    numbers[SOURCE % 7 == 0, 0] = np.nan
    assert partition(row_structure(numbers, targets=labels).units) == partition(SOURCE)


@pytest.mark.parametrize("numbers", [copied()[0], copied(15, levels=4)[0], jitter(copied()[0], 0.001)])
def test_copies_with_a_serial_number_are_one_unit(numbers):
    tickets = 70_000 + np.random.default_rng(3).permutation(len(SOURCE))
    assert partition(row_structure(np.c_[numbers, tickets]).units) == partition(SOURCE)


def test_copies_with_a_serial_number_and_a_timestamp_are_found_in_a_large_table(monkeypatch):
    monkeypatch.setattr("corral.validation.copies._SAMPLE_CELLS", 1)
    numbers, labels = copied()
    stamps = np.random.default_rng(3).exponential(size=len(SOURCE))
    units = row_structure(np.c_[np.arange(len(SOURCE)), numbers, stamps], targets=labels).units
    assert partition(units) == partition(SOURCE)


def test_rows_with_different_codes_or_targets_are_different_cases():
    numbers, _ = copied()
    own = np.arange(len(SOURCE))
    assert row_structure(jitter(numbers, 0.001), own[:, None]).units.tolist() == own.tolist()
    doses = np.random.default_rng(3).normal(size=len(SOURCE))
    assert row_structure(np.c_[numbers, doses], targets=doses).units.tolist() == own.tolist()


def test_rows_of_one_category_are_not_copies_when_it_is_also_read_as_a_number():
    noise = np.random.default_rng(3).normal(size=len(SOURCE))
    units = row_structure(np.c_[SOURCE, noise], SOURCE[:, None], targets=copied()[1]).units
    assert units.tolist() == list(range(len(SOURCE)))


RNG = np.random.default_rng(0)
ORDINARY = {
    "line": RNG.random((2000, 1)),
    "plane": RNG.normal(size=(2000, 2)),
    "curve": RNG.random((2000, 1)) ** np.arange(1, 13),
    "heavy tails": RNG.lognormal(0, 2, (2000, 3)),
    "tight clusters": jitter(RNG.normal(size=(4, 5))[RNG.integers(4, size=2000)], 0.01),
    "grid": np.indices((12, 12, 12)).reshape(3, -1).T,
    "few combinations": RNG.integers(3, size=(900, 3)),
    "ratings and an amount": np.c_[RNG.integers(6, size=(2000, 6)), RNG.normal(size=2000)],
    "no columns": np.empty((50, 0)),
    "nothing but missing values": np.full((50, 2), np.nan),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_mere_neighbours_are_not_joined(name):
    assert row_structure(ORDINARY[name]).units.tolist() == list(range(len(ORDINARY[name])))


def test_a_very_common_row_is_not_a_set_of_copies():
    numbers, _ = copied()
    units = row_structure(np.r_[numbers, np.zeros((100, 8))]).units
    assert partition(units) == partition(np.r_[SOURCE, 300 + np.arange(100)])
