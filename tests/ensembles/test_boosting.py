import pytest
import torch
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import AdaBoostClassifier, GradientBoostingRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from torch import nn
from torch.testing import assert_close

import corral
from tests.ensembles.learners import Fitted, amounts, classes, perceptron


def tree(depth, count=3):
    return lambda: Fitted(DecisionTreeClassifier(max_depth=depth, random_state=0), count)


@pytest.mark.parametrize("shrinkage", [1.0, 0.5])
def test_samme_with_the_same_trees_is_adaboost(exact, shrinkage):
    x, y = classes()
    peer = AdaBoostClassifier(tree(1)().estimator, n_estimators=8, learning_rate=shrinkage).fit(x, y)
    ensemble = corral.boost(tree(1), (x, y), method="samme", rounds=8, shrinkage=shrinkage)
    assert_close(ensemble.weights, torch.tensor(peer.estimator_weights_))
    assert ensemble(x).argmax(1).tolist() == peer.predict(x).tolist()
    assert_close(ensemble.predict(x).mean.sum(1), torch.ones(120).double())


def test_additive_boosting_with_the_same_trees_is_gradient_boosting(exact):
    x, y = amounts()
    weight = torch.linspace(0.5, 2, 120).double()
    peer = GradientBoostingRegressor(n_estimators=8, learning_rate=0.3, max_depth=2).fit(x, y, weight)
    ensemble = corral.boost(
        lambda: Fitted(DecisionTreeRegressor(max_depth=2)),
        (x, y, weight),
        loss="mse",
        rounds=8,
        shrinkage=0.3,
    )
    mean, spread = ensemble.predict(x)
    stages = torch.stack([torch.tensor(each) for each in peer.staged_predict(x)])
    assert_close(mean[:, 0], stages[-1])
    assert_close(spread[:, 0], stages.std(0, correction=0))


def test_samme_ends_at_a_perfect_member_and_refuses_one_at_chance(exact):
    x, y = classes()
    perfect = corral.boost(tree(None), (x, y), method="samme")
    assert len(perfect.members) == 1
    assert perfect(x).isfinite().all()
    with pytest.raises(corral.CorralError, match="beat chance"):
        corral.boost(
            lambda: Fitted(DummyClassifier(strategy="constant", constant=0), 3),
            (x, y.clamp_min(1).index_fill(0, torch.tensor(0), 0)),
            method="samme",
        )


@pytest.mark.parametrize("method", ["additive", "samme"])
@pytest.mark.parametrize(("loss", "outputs"), [("cross_entropy", 3), ("binary_cross_entropy", 1)])
def test_weak_networks_add_up_to_a_stronger_one(method, loss, outputs):
    x, y = classes(200, count=max(outputs, 2))
    incomplete = y.index_fill(0, torch.arange(10), -100)

    def errors(rounds):
        options = {"method": method, "loss": loss, "epochs": 25, "batch_size": 200, "lr": 0.1}
        output = corral.boost(perceptron(outputs, 2), (x, incomplete), rounds=rounds, **options)(x)
        return ((output.argmax(1) if outputs > 1 else output[:, 0] > 0) != y)[10:].sum()

    assert errors(8) < 0.8 * errors(1)


def test_validation_chooses_how_many_members_to_keep(exact):
    (x, y), (x_valid, y_valid) = amounts(), amounts(seed=1)
    options = {
        "make_model": lambda: Fitted(DecisionTreeRegressor(max_depth=3, random_state=0)),
        "loss": "mse",
    }
    whole = corral.boost(data=(x, y), rounds=12, **options)
    stages = y.mean() + torch.stack([member(x_valid)[:, 0] for member in whole.members]).cumsum(0)
    best = int((stages - y_valid).square().mean(1).argmin()) + 1
    assert len(corral.boost(data=(x, y), valid=(x_valid, y_valid), rounds=12, **options).members) == best < 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "ada"}, "method="),
        ({"shrinkage": 0}, "shrinkage"),
        ({"rounds": 0}, "rounds"),
        ({"method": "samme", "loss": "mse"}, "cross-entropy"),
        ({"loss": nn.L1Loss(reduction="none")}, "cross-entropy"),
        ({"data": (torch.zeros(5, 4).double(), torch.full((5,), -100))}, "labelled example"),
        ({"data": (torch.zeros(5, 4).double(), torch.full((5,), 3))}, "from 0 to 2"),
        ({"valid": (torch.zeros(5, 4).double(), torch.full((5,), -100))}, "labelled example"),
        (
            {
                "method": "samme",
                "loss": "binary_cross_entropy",
                "data": (torch.zeros(5, 4).double(), torch.ones(5, 3)),
            },
            "one label an example",
        ),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(corral.CorralError, match=message):
        corral.boost(**{"make_model": perceptron(3), "data": classes(), "epochs": 1} | change)
