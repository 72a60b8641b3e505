import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar, nnls
from torch.nn.functional import cross_entropy

import corral
from corral.validation.calibration import fit_inverse_temperature, log_losses


def mean_square(errors):
    return errors.square().mean(1)


def test_many_rounds_approach_the_best_convex_mix():
    errors = np.random.default_rng(0).normal(size=(6, 200)) * np.arange(1, 7)[:, None]
    best, _ = nnls(np.vstack([errors.T, np.full(6, 1e6)]), np.append(np.zeros(200), 1e6))
    np.testing.assert_allclose(corral.greedy_shares(torch.tensor(errors), mean_square, 500), best, atol=0.005)


def test_a_candidate_with_nan_is_never_chosen():
    errors = torch.tensor([[torch.nan, 0.0], [1.0, 1.0]])
    assert corral.greedy_shares(errors, mean_square).tolist() == [0, 1]
    with pytest.raises(corral.CorralError, match="finite"):
        corral.greedy_shares(errors[:1], mean_square)


@pytest.mark.parametrize("overconfidence", [0.5, 1.0, 3.0])
def test_the_temperature_minimises_the_log_loss(overconfidence):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(5000, 4, generator=generator) * 2
    labels = logits.softmax(1).multinomial(1, generator=generator)[:, 0]
    stated = (logits * overconfidence).log_softmax(1)
    best = minimize_scalar(lambda factor: cross_entropy(stated * factor, labels).item(), bounds=(0.1, 5)).x
    assert fit_inverse_temperature(log_losses(stated, labels), np.ones(5000)) == pytest.approx(best, rel=0.01)
