import math

import numpy as np
import pytest
import torch
from sklearn.ensemble import BaggingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.metrics import accuracy_score, log_loss
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import corral
from corral.families import members
from tests.ensembles.learners import amounts, classes, perceptron


def test_bagged_linear_models_and_their_out_of_bag_predictions_match_scikit_learn(monkeypatch):
    x, y = amounts(60)
    peer = BaggingRegressor(LinearRegression(), 16, oob_score=True, random_state=0).fit(x, y)
    samples, draw = torch.tensor(np.stack(peer.estimators_samples_)), torch.randint
    monkeypatch.setattr(
        torch, "randint", lambda n, size, **k: samples if len(size) == 2 else draw(n, size, **k)
    )
    ensemble = corral.bag(
        lambda: nn.Linear(4, 1).double(), (x, y), loss="mse", epochs=150, optimizer=torch.optim.SGD, lr=0.25
    )
    assert_close(ensemble(x)[:, 0], torch.tensor(peer.predict(x)), atol=1e-6, rtol=0)
    assert_close(ensemble.out_of_bag.predictions[:, 0], torch.tensor(peer.oob_prediction_), atol=1e-6, rtol=0)
    assert 1 - ensemble.out_of_bag.loss / y.var(correction=0) == pytest.approx(peer.oob_score_, abs=1e-6)


def test_over_many_epochs_a_member_sees_one_fixed_share_of_the_rows():
    def lookup():
        return nn.Embedding.from_pretrained(torch.zeros(500, 1), freeze=False)

    ensemble = corral.bag(lookup, (torch.arange(500), torch.ones(500)), members=8, loss="mse", epochs=5)
    for member, sample in zip(ensemble.members, ensemble.samples, strict=True):
        assert member.weight[:, 0].nonzero().flatten().tolist() == sample.unique().tolist()
    assert np.mean([len(s.unique()) / 500 for s in ensemble.samples]) == pytest.approx(
        1 - 1 / math.e, abs=0.02
    )
    predictions = ensemble.out_of_bag.predictions
    assert not predictions.nan_to_num().any()
    assert ensemble.out_of_bag.rows == (~predictions.isnan()).sum() < 500


def test_a_population_gives_the_members_that_training_in_turn_does(monkeypatch):
    def bagged():
        options = {"recipe": corral.Dropout(0.2), "valid": classes(seed=1), "epochs": 4, "lr": 0.03}
        return corral.bag(perceptron(3), classes(), members=3, **options)

    trained, train = [], members.train
    monkeypatch.setattr(
        members, "train", lambda model, *a, **k: trained.append(model) or train(model, *a, **k)
    )
    together = bagged()
    assert list(map(type, trained)) == [corral.Stack]
    monkeypatch.setattr(members.MemberFamily, "stack_size", 1)
    assert_close(bagged().state_dict(), together.state_dict())
    assert type(together.members[0]) is nn.Sequential


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(1, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, values, offset):
        return self.head(self.cell(values[..., None])[0][:, -1]) + offset[:, None]


def test_any_model_and_any_form_of_data_will_do():
    x, y = classes(40)
    x = x.float()
    state = torch.get_rng_state()
    inputs = {"values": x, "offset": x[:, 0]}
    assert corral.bag(Recurrent, (inputs, y), members=2, epochs=1)(**inputs).shape == (40, 3)
    assert torch.equal(state, torch.get_rng_state())

    def convolutional():
        return nn.Sequential(nn.Conv1d(1, 3, 4), nn.BatchNorm1d(3), nn.Flatten())

    forms = (x[:, None], y), DataLoader(TensorDataset(x[:, None], y), 7)
    assert_close(*(corral.bag(convolutional, data, members=2, epochs=1).state_dict() for data in forms))


@pytest.mark.parametrize(("loss", "count"), [("cross_entropy", 3), ("binary_cross_entropy", 2)])
def test_out_of_bag_scores_skip_missing_labels(loss, count):
    x, y = classes(count=count)
    y[:10] = -100
    score = corral.bag(perceptron(3 if count == 3 else 1), (x, y), loss=loss, epochs=5, lr=0.03).out_of_bag
    kept = (y >= 0) & ~score.predictions[:, 0].isnan()
    predictions = score.predictions[kept]
    choices = predictions.argmax(1) if count == 3 else predictions[:, 0] > 0.5
    assert score.loss == pytest.approx(log_loss(y[kept], predictions))
    assert score.accuracy == pytest.approx(accuracy_score(y[kept], choices))


def test_the_ensembles_squared_error_is_the_members_less_their_variance():
    x, y = amounts()
    ensemble = corral.bag(perceptron(1), (x, y), members=5, loss="mse", epochs=3)
    mean, spread = ensemble.predict(x, batch_size=50)
    errors = torch.stack([(member(x)[:, 0] - y).square() for member in ensemble.members]).mean(0)
    assert_close((mean[:, 0] - y).square(), errors - spread[:, 0].square())
    assert spread.min() > 0


@pytest.mark.parametrize("form", ["copies", "groups"])
def test_out_of_bag_rows_have_no_copy_or_group_in_the_sample(form):
    x, y = amounts(40)
    groups = torch.arange(120) % 40
    x = x[groups] + (torch.randn(120, 4, dtype=x.dtype) if form == "groups" else 0)
    options = {"groups": groups} if form == "groups" else {}
    ensemble = corral.bag(perceptron(1), (x, y[groups]), members=1, loss="mse", epochs=1, **options)
    scored = ~ensemble.out_of_bag.predictions[:, 0].isnan()
    assert scored.any()
    assert not torch.isin(groups[scored], groups[ensemble.samples]).any()


SHARED = nn.Linear(4, 3).double()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"make_model": SHARED}, "a function that builds"),
        ({"make_model": lambda: SHARED}, "same weights"),
        ({"members": 0}, "members must"),
        ({"data": (torch.zeros(5, 4), torch.zeros(4))}, "one non-zero length"),
        ({"data": (torch.zeros(5, 4).double(), torch.full((5,), -100))}, "labelled example"),
        ({"loss": {"a": "mse", "b": "mse"}}, "one task"),
        ({"refit": "steps"}, "refit"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(corral.CorralError, match=message):
        corral.bag(**{"make_model": perceptron(3), "data": classes(), "epochs": 1} | change)
