import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import corral
from tests.regularizers.oracles import classes, gradients, least_squares, mlp, solution


def term(part, model, x, y, **settings):
    objective = corral.Objective(model, part, **settings)
    objective(x, y)
    return objective.terms[type(part).__name__]


def test_tangent_prop_on_a_linear_model_reaches_its_closed_form():
    (x, y, hessian, pull), tangents = least_squares(), torch.randn(60, 2, 6)
    spread = torch.einsum("ija,ijb->ab", tangents, tangents) / 60
    found = solution(corral.TangentProp(0.2, tangents=lambda x: tangents), x, y, 150)
    assert_close(found, torch.linalg.solve(hessian + 0.4 * spread, pull))


class LastStep(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


@pytest.mark.parametrize(
    "body",
    [
        lambda: [nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True), nn.Flatten()],
        lambda: [LastStep(4, 12, batch_first=True)],
        lambda: [nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.Tanh(), nn.Flatten()],
    ],
    ids=["transformer", "lstm", "batch norm"],
)
def test_tangent_prop_and_its_gradient_match_finite_differences(body):
    model, x, y = nn.Sequential(*body(), nn.Linear(12, 3)), torch.randn(5, 3, 4), torch.randint(3, (5,))
    directions = torch.randn(2, 3, 4)
    loss = corral.Objective(model, corral.TangentProp(0.5, tangents=directions))(x, y)
    found = gradients(loss, model)
    with sdpa_kernel(SDPBackend.MATH):
        slopes = [(model.eval()(x + 1e-5 * v) - model(x - 1e-5 * v)) / 2e-5 for v in directions]
    penalty = 0.5 * torch.stack(slopes).square().sum() / 5
    penalty_gradients = gradients(penalty, model)
    data_loss = F.cross_entropy(model.train()(x), y)
    expected = list(map(torch.add, penalty_gradients, gradients(data_loss, model)))
    assert_close((loss, found), (data_loss + penalty, expected), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    "part", [corral.TangentProp(1.0, transform=lambda x, t: x + t), corral.GradientPenalty(1.0)]
)
def test_second_derivatives_work_on_a_float32_lstm(part):
    model = LastStep(4, 3, batch_first=True)
    x, y = torch.randn(5, 3, 4), torch.randint(3, (5,))
    wide = gradients(corral.Objective(model, part)(x, y), model)
    narrow = gradients(corral.Objective(model.float(), part)(x.float(), y), model)
    assert_close(narrow, wide, check_dtype=False, rtol=1e-3, atol=1e-5)


def test_the_tangent_of_a_transform_is_its_derivative():
    model, (x, y) = mlp(), classes()
    found = term(corral.TangentProp(1.0, transform=lambda x, t: x * (3 * t).exp()), model, x, y)
    assert_close(found, term(corral.TangentProp(1.0, tangents=lambda x: 3 * x[:, None]), model, x, y))
    with pytest.raises(corral.CorralError, match="differentiable in t"):
        term(corral.TangentProp(1.0, transform=lambda x, t: x + t.item()), model, x, y)


def test_image_tangents_match_an_analytically_warped_blob():
    v, u = torch.meshgrid(torch.arange(-16.0, 17), torch.arange(-18.0, 19), indexing="ij")

    def blob(u, v):
        return (-((u - 2) / 4).square() / 2 - ((v + 1) / 3.5).square() / 2).exp()

    flows = [(1, 0), (0, 1), (v, -u), (u, v), (u, -v), (v, u)]
    expected = [(blob(u + 1e-6 * du, v + 1e-6 * dv) - blob(u, v)) / 1e-6 for du, dv in flows]
    expected.append(expected[0].square() + expected[1].square())
    found = corral.image_tangents(blob(u, v)[None, None], blur=0)[0, :, 0]
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 0.06 * theirs.norm()


def test_image_tangents_blur_as_scipy_does():
    image = torch.rand(9, 11)
    slope = torch.tensor(ndimage.gaussian_filter(image.numpy(), 0.75, mode="nearest")).diff(dim=1)
    found = corral.image_tangents(image[None, None], ["shift_x"])[0, 0, 0]
    assert_close(found[:, 1:-1], (slope[:, 1:] + slope[:, :-1]) / 2)


def test_the_jacobian_penalty_is_the_frobenius_norm_with_its_gradient():
    model, (x, y) = mlp(), classes()
    loss = corral.Objective(model, corral.JacobianPenalty(0.5))(x, y)
    expected = (
        F.cross_entropy(model(x), y) + 0.5 * torch.vmap(torch.func.jacrev(model))(x).square().sum() / 10
    )
    assert_close((loss, gradients(loss, model)), (expected, gradients(expected, model)))


def test_random_projections_are_unbiased():
    model, (x, y), directions = nn.Linear(4, 3), classes(20_000), torch.randn(5, 4)
    assert_close(
        term(corral.JacobianPenalty(1.0, probes=2), model, x, y),
        model.weight.square().sum(),
        rtol=0.02,
        atol=0,
    )
    found = term(corral.TangentProp(1.0, directions, probes=2), model, x, y)
    assert_close(found, (directions @ model.weight.T).square().sum(), rtol=0.02, atol=0)


def test_the_contractive_penalty_has_its_closed_form():
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Sigmoid(), nn.Linear(6, 4)), torch.randn(10, 4)
    code = model[:2](x)
    expected = ((code * (1 - code)).square() * model[0].weight.square().sum(1)).sum(1).mean()
    assert_close(term(corral.JacobianPenalty(1.0, on=nn.Sigmoid), model, x, x, loss="mse"), expected)


def test_the_gradient_penalty_is_that_of_each_examples_own_loss():
    model, (x, y) = nn.Linear(4, 3), classes()
    expected = ((model(x).softmax(1) - F.one_hot(y, 3)) @ model.weight).square().sum(1).mean()
    assert_close(term(corral.GradientPenalty(1.0), model, x, y), expected)
