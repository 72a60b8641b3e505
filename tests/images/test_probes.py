import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from corral.estimators.image_ensemble import ImageEnsemble, ScoredNetworks
from corral.models.heads import Classification
from corral.tuning.probing import Labels, OutOfFold, fit_probes
from corral.validation.splits import RowStructure, make_splits

ROWS = np.arange(150)
CLASSES = ROWS % 3
LABELS = Labels(Classification((1 / 3,) * 3), CLASSES, ROWS)
SPLITS = make_splits(RowStructure(ROWS, CLASSES), 5, 0)


def signal(strength, columns, seed):
    values = np.random.default_rng(seed).normal(size=(len(ROWS), columns))
    values[ROWS, CLASSES] += strength
    return torch.tensor(values).float()


def probes_on(features, rows=ROWS):
    return fit_probes(
        features[rows], rows, {"all": slice(None)}, LABELS, SPLITS, torch.device("cpu"), 1, None
    )


@pytest.mark.parametrize("columns", [6, 200])
def test_a_probe_is_scikit_learns_logistic_regression(columns):
    features = signal(1.5, columns, 0) * torch.linspace(1, 50, columns) + 7
    probes = probes_on(features)
    scaled = ((features - features.mean(0)) / features.std(0) / columns**0.5).numpy()
    with_bias = np.c_[scaled, np.ones(len(ROWS))]
    for config, state in zip(probes.configs[:3], probes.states, strict=False):
        strength = config.recipe.parts[0].strength
        oracle = LogisticRegression(C=1 / strength / len(ROWS), fit_intercept=False, tol=1e-8)
        expected = oracle.fit(with_bias, CLASSES).predict_proba(with_bias)
        assert (features @ state["weight"].T + state["bias"]).softmax(1).numpy() == pytest.approx(
            expected, abs=0.01
        )


def test_noise_gets_no_flattering_score():
    assert probes_on(signal(0, 200, 0)).mixture.validation.score().loss > 0.97 * np.log(3)


def test_rows_without_features_are_passed_over():
    some = np.flatnonzero(ROWS % 5)
    probes = probes_on(signal(6, 6, 0), some)
    assert probes.rows.tolist() == some.tolist()
    assert probes.mixture.validation.score().skill > 0.97


@pytest.mark.parametrize(
    ("of_probes", "of_network", "kept"),
    [(2, 0, (True, False)), (0, 3, (False, True)), (1.5, 1.5, (True, True))],
)
def test_the_ensemble_keeps_what_pays(of_probes, of_network, kept):
    network = ScoredNetworks([], OutOfFold(LABELS, ROWS, signal(of_network, 3, 1) * (of_network or 1)), 1.0)
    ensemble = ImageEnsemble(probes_on(signal(of_probes, 6, 0)), network)
    assert (ensemble.probe_weight > 0, ensemble.network_weight > 0) == kept
    confidences = [each.confidence for each in ensemble.mistakes()]
    assert confidences == sorted(confidences, reverse=True)
    assert all(CLASSES[each.row] == each.label != each.predicted for each in ensemble.mistakes())
