import pickle

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, make_circles
from sklearn.decomposition import PCA
from sklearn.neighbors import KNeighborsClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

import corral
from corral.estimators import planes

DIGITS, LABELS = load_digits(return_X_y=True)


def rescaling(x):
    return x[:, None]


@parametrize_with_checks(
    [
        corral.TangentDistanceClassifier(5, tangents=rescaling, ridge=100.0),
        corral.ManifoldTangentClassifier(0.1, width=16, steps=15),
    ]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("ridge", [0.0, 0.3])
@pytest.mark.parametrize("sides", [1, 2])
def test_distances_are_those_of_least_squares(sides, ridge):
    stored, queries = DIGITS[:12], DIGITS[20:24]
    model = corral.TangentDistanceClassifier(12, sides=sides, ridge=ridge, smooth=0).fit(stored, LABELS[:12])
    distances, rows = model.kneighbors(queries)

    def basis(row):
        return np.linalg.qr(corral.image_tangents(torch.tensor(row).view(1, 1, 8, 8)).view(7, 64).T)[0]

    for query, own_distances, own_rows in zip(queries, distances, rows, strict=True):
        for distance, other in zip(own_distances, stored[own_rows], strict=True):
            A = np.hstack([basis(query), -basis(other)][:sides])
            A, difference = (
                np.vstack([A, ridge**0.5 * np.eye(7 * sides)]),
                np.pad(other - query, (0, 7 * sides)),
            )
            assert distance**2 == pytest.approx(np.linalg.lstsq(A, difference)[1][0], rel=1e-6)
            assert distance <= np.linalg.norm(other - query)


def test_without_tangents_it_is_nearest_neighbours():
    X = DIGITS + np.random.default_rng(0).normal(0, 0.01, DIGITS.shape)
    ours = corral.TangentDistanceClassifier(3, tangents=lambda x: 0 * x[:, None]).fit(X[:300], LABELS[:300])
    peer = KNeighborsClassifier(3).fit(X[:300], LABELS[:300])
    np.testing.assert_allclose(ours.kneighbors(X[300:400]), peer.kneighbors(X[300:400]))
    np.testing.assert_allclose(ours.predict_proba(X[300:400]), peer.predict_proba(X[300:400]), atol=1e-8)


def test_it_forgives_warps_that_euclidean_distance_does_not():
    images = nn.functional.interpolate(torch.tensor(DIGITS).view(-1, 1, 8, 8), 16, mode="bilinear")
    warped = corral.Affine(1.0, padding="zeros").apply(images[200:600], seed=0).flatten(1).numpy()
    errors = [
        1 - model.fit(images[:200].flatten(1).numpy(), LABELS[:200]).score(warped, LABELS[200:600])
        for model in (corral.TangentDistanceClassifier(), KNeighborsClassifier(1))
    ]
    assert errors[0] < 0.7 * errors[1]


def test_batching_layout_and_unlabelled_rows_change_nothing(monkeypatch):
    images = np.stack([DIGITS[:60], DIGITS[60:120], DIGITS[120:180]], 1).reshape(60, 3, 8, 8)
    expected = corral.TangentDistanceClassifier(2).fit(images[:50], LABELS[:50]).kneighbors(images[50:])
    monkeypatch.setattr(planes, "NUMBERS_AT_ONCE", 10_000)
    for X, shape in ((images.transpose(0, 2, 3, 1), None), (images.reshape(60, -1), (3, 8, 8))):
        model = corral.TangentDistanceClassifier(2, image_shape=shape, batch_size=3, candidates=None)
        model.fit(X, np.where(np.arange(60) < 50, LABELS[:60], np.nan))
        np.testing.assert_allclose(model.kneighbors(X[50:]), expected)


def test_blank_images_and_exact_copies_have_finite_distances():
    X = np.vstack([np.zeros(64), DIGITS[:20]]).astype(np.float32)
    distances, rows = corral.TangentDistanceClassifier(ridge=0).fit(X, LABELS[:21]).kneighbors(X)
    assert rows[:, 0].tolist() == list(range(21))
    assert distances.max() < 0.1


def test_a_linear_contractive_autoencoders_tangents_span_the_principal_components():
    torch.manual_seed(0)
    x = torch.randn(200, 5) * torch.tensor([3, 2, 0.5, 0.3, 0.2]) @ torch.linalg.qr(torch.randn(5, 5))[0]
    x -= x.mean(0)
    autoencoder = nn.Sequential(nn.Linear(5, 4, bias=False), nn.Linear(4, 5, bias=False))
    corral.share(autoencoder, "0", "1", transposed=True)
    recipe = corral.JacobianPenalty(1 / 5, on="0")
    corral.train(autoencoder, (x, x), recipe=recipe, loss="mse", epochs=200, batch_size=200, lr=0.03)
    tangents, peer = corral.encoder_tangents(autoencoder[0], x[:1], 2)[0].numpy(), PCA(2).fit(x).components_
    np.testing.assert_allclose(tangents.T @ tangents, peer.T @ peer, atol=1e-2)


def test_the_manifold_classifier_spreads_few_labels_along_its_tangents():
    y, state = np.where(np.arange(len(LABELS)) % 29 == 0, LABELS, -1), torch.get_rng_state()
    model, plain = (
        corral.ManifoldTangentClassifier(weight, n_components=24, width=64, steps=400, random_state=0).fit(
            DIGITS, y
        )
        for weight in (20.0, 0.0)
    )
    assert torch.equal(state, torch.get_rng_state())
    assert (model.n_unlabelled_, model.classes_.tolist()) == ((y < 0).sum(), list(range(10)))
    assert 1 - model.score(DIGITS, LABELS) < 0.75 * (1 - plain.score(DIGITS, LABELS))
    assert (pickle.loads(pickle.dumps(model)).predict(DIGITS) == model.predict(DIGITS)).all()
    with pytest.raises(corral.CorralError, match="tangent_weight is 0"):
        plain.tangents(DIGITS)


def test_learned_tangents_follow_a_circle():
    X, _ = make_circles((300, 0), noise=0.01, random_state=0)
    y = ["left", "right", *[None] * 298]
    tangents = corral.ManifoldTangentClassifier(width=128, random_state=0).fit(X, y).tangents(X)
    assert np.median(np.abs((tangents[:, 0] * X).sum(1))) < 0.3


@pytest.mark.parametrize(
    ("model", "X", "y", "message"),
    [
        (corral.TangentDistanceClassifier(), DIGITS[:9, :60], LABELS[:9], "image_shape="),
        (corral.TangentDistanceClassifier(sides=3), DIGITS[:9], LABELS[:9], "sides"),
        (corral.TangentDistanceClassifier(10), DIGITS[:9], LABELS[:9], "n_neighbors"),
        (corral.TangentDistanceClassifier(tangents=("spin",)), DIGITS[:9], LABELS[:9], "names from"),
        (corral.TangentDistanceClassifier(tangents=torch.neg), DIGITS[:9], LABELS[:9], "must give"),
        (corral.TangentDistanceClassifier(), DIGITS[:9], LABELS[:8], "each of the 9 rows"),
        (corral.ManifoldTangentClassifier(), DIGITS[:9], [np.nan] * 9, "needs a label"),
        (corral.ManifoldTangentClassifier(), DIGITS[:9], [-1] * 9, "two classes"),
        (corral.ManifoldTangentClassifier(), DIGITS[:9], LABELS[:8], "each of the 9 rows"),
        (corral.ManifoldTangentClassifier(-1), DIGITS[:9], LABELS[:9], "tangent_weight"),
    ],
)
def test_bad_input_is_refused(model, X, y, message):
    with pytest.raises(corral.CorralError, match=message):
        model.fit(X, y)
