"""What a search shows of itself: its metric, its trials, and the means to train its model again."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import get_scorer, roc_auc_score
from torch import nn
from torch.nn.utils import prune

import corral
from corral.tuning.rates import rate_against_adam
from tests.tuning.problems import Perceptron, noisy

quick = partial(corral.search, epochs=4, rounds=1, n_jobs=1)


@pytest.mark.parametrize("metric", ["roc_auc", get_scorer("roc_auc")], ids=["name", "scorer"])
def test_a_metric_carries_its_direction_and_is_estimated(metric):
    seen, (x, y) = [], noisy(3000, seed=1)
    found = quick(Perceptron, noisy(400), metric=metric, lr=(1e-5, 0.03), callback=seen.append)
    truth = roc_auc_score(y, found.model(x).softmax(1)[:, 1].detach())
    assert truth > 0.7
    assert found.metric.low < truth < found.metric.high < found.metric.low + 0.3
    trials = found.trials
    assert trials.score[trials.winner].min() > trials.score.median() > 0.5
    assert (trials[["seconds", "standard_error", "loss"]] > 0).all(axis=None)
    assert sorted(each["score"] for each in seen) == sorted(trials.score)


def test_an_unknown_metric_gets_a_suggestion():
    with pytest.raises(corral.CorralError, match="Did you mean 'roc_auc'"):
        quick(Perceptron, noisy(), metric="auc")


def test_its_settings_train_such_a_model_again():
    found, (x, y) = quick(Perceptron, noisy(400), epochs=10), noisy(3000, seed=1)
    torch.manual_seed(0)
    again = corral.train(Perceptron(), noisy(400), **found.settings).model
    expected = F.cross_entropy(found.model(x), y).item()
    assert F.cross_entropy(found.sharpness * again(x), y).item() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(
    ("optimizer", "factor"),
    [
        (lambda parameters, lr: torch.optim.AdamW(parameters, lr), 1),
        (lambda parameters, lr: torch.optim.Adam(parameters, 4 * lr), 0.25),
        (partial(torch.optim.SGD, momentum=0.9), None),
        (torch.optim.LBFGS, None),
    ],
)
def test_the_rates_go_by_how_an_optimizer_steps_not_by_its_name(optimizer, factor):
    assert rate_against_adam(optimizer) == factor


class WithItsOwnLoss(Perceptron):
    def forward(self, x):
        logits = super().forward(x)
        return {"loss": logits.square().mean(), "logits": logits}


def changed(change):
    model = Perceptron()
    change(model.body[0])
    return model


def autoencoder():
    model = nn.Sequential(nn.Linear(20, 2), nn.Linear(2, 20), nn.Linear(20, 2))
    corral.share(model, model[0], model[1], transposed=True)
    return model


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "make_model",
    [
        WithItsOwnLoss,
        autoencoder,
        partial(changed, nn.utils.weight_norm),
        partial(changed, nn.utils.spectral_norm),
        partial(changed, partial(prune.l1_unstructured, name="weight", amount=0.3)),
    ],
    ids=["scalar first", "transposed", "weight norm", "spectral norm", "pruned"],
)
def test_awkward_models_are_searched(make_model):
    assert quick(make_model, noisy(), lr=0.03).loss.value < 0.68


def test_filters_train_under_muon_unless_a_part_needs_adams_steps():
    def make_model():
        return nn.Sequential(nn.Conv2d(2, 8, 2), nn.ReLU(), nn.Conv2d(8, 8, 2), nn.Flatten(), nn.Linear(8, 2))

    x, y = noisy(columns=18)
    run = partial(quick, make_model, (x.view(-1, 2, 3, 3), y), epochs=8)
    found = run(space=corral.Space(corral.WeightDecay(0.1)))
    assert found.settings["optimizer"] is corral.MuonAdam
    assert found.loss.value < 0.6
    assert "optimizer" not in run(space=corral.Space(corral.L1(1e-4)), epochs=1).settings


def test_a_final_training_that_diverges_is_tried_again_at_a_lower_rate():
    x, _ = noisy()
    options = {"loss": "mse", "optimizer": torch.optim.SGD, "lr": (1e-4, 1e4), "space": corral.Space()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corral.tuning.study.Study, "run_race", lambda *_: None)
        found = quick(partial(Perceptron, outputs=1), (10 * x, x[:, 0]), **options)
    assert found.lr < 1
