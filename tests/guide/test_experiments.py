"""Theory and measurement agree in every section. The tolerances are those that the reader is shown."""

import pytest
import torch

from corral.guide import PHRASES, all_sections, find_section
from corral.guide.comparisons import above, below, close
from corral.guide.running import run_experiment


@pytest.mark.parametrize("section", all_sections(), ids=lambda section: section.number)
def test_prediction_and_measurement_agree(section):
    outcome = run_experiment(section)
    assert [row for row in outcome.comparisons if not row.agrees] == []
    assert any(row.relation == "=" for row in outcome.comparisons)
    assert all(axes.has_data() for axes in outcome.figure.axes)
    for language in PHRASES:
        text = section.text(language)
        assert set(text.rows) == {row.name for row in outcome.comparisons}
        assert len(text.table(outcome.comparisons)) == 1 + len(outcome.comparisons)


def test_a_seed_gives_one_result_and_global_state_is_left_alone():
    section, state, threads = find_section("7.13"), torch.get_rng_state(), torch.get_num_threads()
    first, again, other = (run_experiment(section, seed).comparisons for seed in (1, 1, 2))
    assert first == again != other
    assert all(row.agrees for row in first + other)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    "row",
    [
        close("speed", 1, 1.2, 0.1, degrees=2),
        close("speed", 1, float("nan"), 0.1, degrees=2),
        below("speed", 1, 1, degrees=2),
        above("speed", 1, 0.9, degrees=2),
    ],
)
def test_a_disagreement_is_shown(row):
    assert not row.agrees
    assert "not as predicted" in find_section("7.14").text("en").table([row])[1][2]
