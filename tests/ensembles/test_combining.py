import copy
import pickle

import pytest
import torch
from sklearn.ensemble import StackingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import PredefinedSplit
from sklearn.tree import DecisionTreeRegressor
from torch import nn
from torch.testing import assert_close

import corral
from tests.ensembles.learners import Fitted, amounts, classes, perceptron

LEARNERS = {"line": LinearRegression(), "tree": DecisionTreeRegressor(random_state=0)}
MAKERS = [lambda each=each: Fitted(copy.deepcopy(each)) for each in LEARNERS.values()]


def test_classes_are_averaged_as_probabilities_in_eval_mode():
    torch.manual_seed(0)
    models, x = [nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.5)) for _ in range(3)], 3 * torch.randn(10, 4)
    ensemble = corral.Ensemble(models, weights=[1, 1, 2])
    mean, spread = ensemble.predict(x)
    assert models[0].training
    own = torch.stack([models[k].eval()(x).softmax(1) for k in (0, 1, 2, 2)])
    assert_close((mean, spread), (own.mean(0), own.std(0, correction=0)))
    assert_close(pickle.loads(pickle.dumps(ensemble))(x).softmax(1), mean)


@pytest.mark.parametrize("unit", [1.0, 1e4])
def test_stacking_with_the_same_folds_matches_scikit_learn(exact, unit):
    (x, y), folds, (new, _) = amounts(), torch.arange(120) % 4, amounts(seed=1)
    y = unit * (y + 5)
    peer = StackingRegressor(
        list(LEARNERS.items()), LinearRegression(), cv=PredefinedSplit(folds.numpy())
    ).fit(x, y)
    ensemble = corral.stack_models(MAKERS, (x, y), folds=folds, combiner="linear", loss="mse")
    assert_close(ensemble(new)[:, 0], torch.tensor(peer.predict(new)), rtol=1e-6, atol=0)


def test_stacking_is_not_fooled_by_a_member_that_memorises(exact):
    x, noise = amounts()[0], amounts(seed=1)[0][:, 0]
    ensemble = corral.stack_models(MAKERS, (x, x.sum(1) + noise), loss="mse")
    assert ensemble.weights[0] > 0.8
    assert ensemble.weights.sum() == pytest.approx(1)


@pytest.mark.parametrize("combiner", ["mean", "linear"])
def test_stacking_networks_favours_the_one_that_can_fit(combiner):
    makers = [lambda: nn.Linear(4, 3).double(), perceptron(3)]
    ensemble = corral.stack_models(makers, classes(300), folds=3, combiner=combiner, epochs=15, lr=0.05)
    x, y = classes(300, seed=1)
    assert ensemble.weights[1] > 2 * ensemble.weights[0]
    assert (ensemble.predict(x).mean.argmax(1) == y).double().mean() > 0.65


def test_selection_keeps_the_models_whose_errors_cancel():
    def shifted(bias):
        model = nn.Linear(4, 1).double()
        model.load_state_dict({"weight": torch.ones(1, 4), "bias": torch.tensor([bias])})
        return model

    models, (x, _) = list(map(shifted, (1.0, torch.nan, -1.0, 9.0))), amounts()
    ensemble = corral.select_models(models, (x, x.sum(1)), loss="mse")
    assert list(ensemble.members) == [models[0], models[2]]
    assert_close(tuple(ensemble.predict(x)), (x.sum(1, keepdim=True), torch.ones(120, 1).double()))


GAPS = torch.zeros(5, 4).double(), torch.full((5,), -100)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: corral.Ensemble([]), "one or more"),
        (lambda: corral.Ensemble([nn.Linear(4, 3)], weights=[-1]), "none negative"),
        (lambda: corral.Ensemble([nn.Linear(4, 3), nn.Linear(4, 2)])(torch.zeros(1, 4)), "one shape"),
        (lambda: corral.Ensemble([nn.Linear(4, 3)]).predict(torch.zeros(1, 4).numpy()), "as_tensor"),
        (lambda: corral.select_models([perceptron(3)], classes()), "trained modules"),
        (lambda: corral.select_models([perceptron(3)()], GAPS), "labelled example"),
        (lambda: corral.stack_models([perceptron(3)], GAPS), "labelled example"),
        (lambda: corral.stack_models(perceptron(3), classes()), "a list of functions"),
        (lambda: corral.stack_models([perceptron(3)], classes(), folds=1), "at least 2"),
        (lambda: corral.stack_models([perceptron(3)], classes(), folds=torch.arange(7)), "120 rows"),
    ],
)
def test_bad_input_is_refused(attempt, message):
    with pytest.raises(corral.CorralError, match=message):
        attempt()
