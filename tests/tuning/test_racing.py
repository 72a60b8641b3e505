import numpy as np
import pytest

import corral
from corral.tuning.racing import Race, Standing
from corral.tuning.sampler import Candidate, Sampler, combined
from corral.tuning.space import Scale
from corral.validation.calibration import choose_stop

SPACE = corral.Space(corral.Range(corral.Dropout(0.2), 0.05, 0.6), corral.Range(corral.Mirror(0.5), 0.5, 0.5))
USUAL, WEAK, STRONG, UNMIRRORED = (
    Candidate(0.01, each) for each in [(0.2, 0.5), (0.05, 0.5), (0.6, 0.5), (0.2, None)]
)


def race_after(scores, shortfall):
    """``scores`` gives each candidate's validation and training score. Differences err by about 0.01."""
    random, race = np.random.default_rng(0), Race(Sampler(SPACE, Scale(0.001, 0.1), 0), USUAL)
    trials = {}
    for point, (score, training) in scores.items():
        noise = random.normal(0, 0.032, 20)
        trials[point] = Standing(100, 100, score, training, score, score + noise - noise.mean(), 1.0)
    race.record(100, trials, shortfall)
    return race


@pytest.mark.parametrize(("shortfall", "leader"), [(0.9, USUAL), (0.0, WEAK)])
def test_a_weak_recipe_that_only_fits_faster_wins_no_short_round(shortfall, leader):
    assert race_after({USUAL: (0.5, 0.45), WEAK: (0.45, 0.3)}, shortfall).leader == leader


@pytest.mark.parametrize(("shortfall", "leader"), [(0.9, USUAL), (0.5, WEAK)])
def test_a_weak_recipe_that_already_overfits_wins_no_very_short_round(shortfall, leader):
    assert race_after({USUAL: (0.5, 0.25), WEAK: (0.3, 0.05)}, shortfall).leader == leader


def test_a_weak_recipe_wins_where_nothing_overfits():
    assert race_after({USUAL: (0.5, 0.5), WEAK: (0.4, 0.4)}, 0.7).leader == WEAK


@pytest.mark.parametrize(
    ("leader", "challenger"),
    [((1.63, 1.62), (0.616, 0.1)), ((0.672, 0.716), (0.492, 0.499))],
    ids=["leader at chance", "gaps that are noise"],
)
def test_a_plain_trial_that_is_far_better_takes_the_lead_however_short_the_round(leader, challenger):
    assert race_after({USUAL: leader, WEAK: challenger}, 0.9).leader == WEAK


def test_a_strong_recipe_that_trails_early_goes_on():
    others = {Candidate(rate, USUAL.strengths): (0.505, 0.3) for rate in (0.002, 0.004, 0.02, 0.04)}
    race = race_after({USUAL: (0.5, 0.3), STRONG: (0.56, 0.55), **others}, 0.9)
    assert race.leader == USUAL
    assert STRONG in race.entrants(4, 200)


@pytest.mark.parametrize(("score", "leader"), [(0.485, USUAL), (0.3, UNMIRRORED)])
def test_a_switch_goes_only_on_clear_evidence(score, leader):
    assert race_after({USUAL: (0.5, 0.4), UNMIRRORED: (score, score - 0.1)}, 0.0).leader == leader


def test_a_rate_that_won_is_pushed_further():
    faster = USUAL._replace(lr=0.02)
    race = race_after({USUAL: (0.5, 0.5), faster: (0.4, 0.4)}, 0.5)
    assert race.entrants(4, 200)[:2] == [faster, USUAL._replace(lr=0.04)]


def test_gains_too_small_for_one_round_add_up_over_many():
    parts = corral.Dropout(0.05), corral.InputNoise(0.05), corral.Mixup(0.05)
    moves = Sampler(corral.Space(*(corral.Range(part, 0.05, 0.6) for part in parts)), Scale(0.001, 0.1), 0)

    def truth(point):
        places = np.array([moves.rates.position(point.lr), *moves.positions(point)])
        return 0.5 + 0.02 * np.square(places - [0.7, 0.8, 0.0, 0.8]).sum()

    random, first = np.random.default_rng(0), moves.first(np.inf)
    race = Race(moves, first)
    for _ in range(6):
        fold, trials = random.normal(0, 0.05), {}
        for point in race.entrants(16, 100):
            blocks = truth(point) + fold + random.normal(0, 0.015, 20)
            trials[point] = Standing(100, 100, blocks.mean(), 0.4, blocks.mean(), blocks, 1.0)
        race.record(100, trials, 0.0)
    assert truth(race.leader) - 0.5 < 0.25 * (truth(first) - 0.5)


def test_changes_that_each_won_are_combined():
    assert combined(USUAL, STRONG, Candidate(0.03, (0.1, 0.5))) == Candidate(0.03, (0.6, 0.5))


def test_training_stops_early_only_for_a_measurable_gain():
    noise = np.random.default_rng(0).normal(0, 0.2, (3, 1, 100))
    noise -= noise.mean(-1, keepdims=True)
    for means, stop in (([1.0, 0.5, 0.505], 2), ([1.0, 0.5, 0.6], 1)):
        assert choose_stop(np.array(means)[:, None, None] + noise, np.ones(100)) == (stop, 0)


def test_a_space_can_be_narrowed_extended_and_fixed():
    space = corral.Space(SPACE, corral.Dropout(0.3), corral.Range(corral.MaxNorm(2.0), 1.0, 4.0))
    assert space.recipe([None, 1.0]) == corral.Recipe(corral.Dropout(0.3), corral.MaxNorm(1.0))
    assert space.ranges[1].scale.value(1.0) == 1.0  # a bound is strongest where it is lowest
    assert list(SPACE.only(corral.Mirror)) == list(SPACE.without(corral.Dropout)) == [SPACE.ranges[1]]
    assert list(eval(repr(space))) == list(space)


@pytest.mark.parametrize(
    "arguments",
    [(corral.Dropout, 0.1, 0.5), (corral.Dropout(0.7), 0.1, 0.5), (corral.Dropout(0.2), 0.1, 1.5)],
)
def test_a_bad_range_is_refused(arguments):
    with pytest.raises(corral.CorralError):
        corral.Range(*arguments)


def test_an_earlier_stop_must_win_by_the_patience():
    noise = np.tile([1.0, -1.0], 50)
    losses = np.stack([np.full((1, 100), 5.0), (5.15 + noise)[None]])  # 1.5 standard errors apart
    assert [choose_stop(losses, np.ones(100), patience)[0] for patience in (1.0, 2.0)] == [0, 1]
