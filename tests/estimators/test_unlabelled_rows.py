"""Rows with no target, and tables with several."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits, make_multilabel_classification
from sklearn.metrics import log_loss, r2_score

import corral
from corral.ensembles.pooling import EnsembleSelector, ValidationRows, select_weights
from corral.models.heads import Regression
from tests.estimators.tables import mixed_table


def test_unlabelled_rows_help_where_classes_form_clusters(tmp_path):
    X, y = load_digits(return_X_y=True)
    known = np.arange(len(y)) % 11 == 0
    model = corral.CorralClassifier("fast", random_state=0).fit(X, np.where(known, y, np.nan))
    dropped = corral.CorralClassifier("fast", random_state=0).fit(X[known], y[known])
    losses = [log_loss(y[~known], each.predict_proba(X[~known])) for each in (model, dropped)]
    assert losses[0] < 0.95 * losses[1]
    assert (model.n_unlabelled_, dropped.n_unlabelled_, dropped.training_notes_) == ((~known).sum(), 0, [])
    assert "Networks that learned from them" in model.notes_[0]
    assert model.scores_["y"].rows == known.sum()
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(corral.load(tmp_path / "model").predict_proba(X), model.predict_proba(X))
    assert model.report(None, X, np.where(known, y, np.nan)).findings


@pytest.mark.parametrize(("noise", "share"), [(1.0, 0.5), (5.0, 0.0)])
def test_a_second_group_gets_half_the_ensemble_only_if_validation_shows_a_gain(noise, share):
    torch.manual_seed(0)
    values = 3 * torch.randn(400)
    rows = ValidationRows(
        Regression(0.0, 1.0, -100.0, 100.0), values.double().numpy(), np.ones(400), np.arange(400)
    )

    def selector(deviation):
        return EnsembleSelector(
            rows, torch.stack([0 * values, values + deviation * torch.randn(400)])[..., None]
        )

    first = selector(1.0)
    selected = select_weights(first, selector(noise))
    assert selected.weights[2] == pytest.approx(share, abs=0.1 * bool(share))
    assert selected.weights.sum() == pytest.approx(1)
    assert selected.score.loss <= first.score(first.cross_fitted).loss


@pytest.mark.parametrize(
    ("blanks", "recipe", "outcome"),
    [
        (3, None, "too few"),
        (60, corral.Dropout(0.1), "no part of the recipe"),
        (60, corral.VAT(0.1), "learned from them"),
    ],
)
def test_the_fit_says_what_became_of_them(blanks, recipe, outcome):
    X, y = mixed_table(120)
    y[:blanks] = np.nan
    model = corral.CorralRegressor("fast", recipe=recipe, random_state=0).fit(
        X.drop(columns="id"), y, np.arange(120)
    )
    assert model.n_unlabelled_ == blanks - 1  # the first has no weight
    assert outcome in model.notes_[0]


def test_a_row_is_unlabelled_only_if_every_target_is_blank():
    X, signal = mixed_table(200)
    y = pd.DataFrame({"amount": signal, "sign": np.where(signal > 0, "up", "down")})
    y.loc[:99, "amount"], y.loc[40:139, "sign"] = np.nan, None
    model = corral.CorralTableModel("fast", random_state=0).fit(X, y)
    assert model.n_unlabelled_ == 60
    assert r2_score(signal, model.predict(X)["amount"]) > 0.8
    with pytest.raises(corral.CorralError, match="blank in every row"):
        model.fit(X, np.full(200, np.nan))


def test_multi_label_and_multi_output_targets_keep_their_shapes():
    X, labels = make_multilabel_classification(200, n_classes=3, random_state=0)
    classifier = corral.CorralClassifier("fast", random_state=0).fit(X, labels)
    assert (classifier.predict(X) == labels).mean() > 0.8
    assert [each.shape for each in classifier.predict_proba(X)] == [(200, 2)] * 3
    amounts = X[:, :2] * [1e-3, 1e6]
    predictions = corral.CorralRegressor("fast", random_state=0).fit(X, amounts).predict(X)
    assert r2_score(amounts, predictions, multioutput="raw_values").min() > 0.9
