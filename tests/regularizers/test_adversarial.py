import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import corral
from tests.regularizers.catalogue import label, trained
from tests.regularizers.oracles import classes, gradients, mlp

EXTRA_PASSES = [corral.FGSM(0.1), corral.PGD(0.1, steps=2), corral.VAT(0.1), corral.SharpnessAware(0.1)]


@pytest.mark.parametrize(
    "attack",
    [
        corral.FGSM(0.3, weight=1.0),
        corral.PGD(0.3, steps=3),
        corral.PGD(0.3, steps=3, step_size=1 / 3, random_start=False),
    ],
    ids=repr,
)
def test_on_logistic_regression_an_attack_finds_the_worst_corner(attack):
    model, x, y = nn.Linear(4, 1), torch.randn(9, 4), torch.rand(9).round()
    corners = x[:, None] + 0.3 * torch.tensor(list(itertools.product([-1.0, 1.0], repeat=4)))
    worst = F.softplus((1 - 2 * y[:, None]) * model(corners)[..., 0]).amax(1).mean()
    loss = corral.Objective(model, attack, "binary_cross_entropy")(x, y)
    assert_close((loss, gradients(loss, model)), (worst, gradients(worst, model)))


@pytest.mark.parametrize("on", [None, nn.Embedding])
def test_fgsm_trains_on_half_the_clean_and_half_the_adversarial_loss(on):
    model, tokens, y = nn.Sequential(nn.Embedding(10, 4), *mlp()), torch.arange(10), classes()[1]
    head, x = model[1:], model[0](tokens) if on else torch.randn(10, 4, requires_grad=True)
    clean = F.cross_entropy(head(x), y)
    shift = 0.2 * torch.autograd.grad(clean, x, retain_graph=True)[0].sign()
    expected = (clean + F.cross_entropy(head(x + shift), y)) / 2
    loss = corral.Objective(model if on else head, corral.FGSM(0.2, on=on))(tokens if on else x.detach(), y)
    assert_close((loss, gradients(loss, model)), (expected, gradients(expected, model)))


def test_a_frozen_embedding_can_be_attacked():
    model = nn.Sequential(nn.Embedding(10, 4).requires_grad_(False), *mlp())
    objective = corral.Objective(model, corral.FGSM(0.2, on=nn.Embedding))
    objective(torch.arange(10), classes()[1]).backward()
    assert objective.terms["FGSM"] > 0


@pytest.mark.parametrize(("norm", "dual"), [("l2", 2), ("linf", 1)])
def test_robust_accuracy_of_a_linear_model_counts_margins_beyond_the_radius(norm, dual):
    model, x = nn.Linear(4, 1), torch.randn(300, 4)
    y = ((model(x)[:, 0] > 0) ^ (torch.rand(300) < 0.1)).double()
    margins = (2 * y - 1) * model(x)[:, 0] / model.weight.norm(dual)
    attack = corral.PGD(0.4, norm=norm, steps=30, step_size=0.5)
    found = corral.robust_accuracy(
        model, x, y, attack, loss="binary_cross_entropy", batch_size=128, restarts=2
    )
    assert found == (margins > 0.4).double().mean()
    assert 0.2 < found < 0.8


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("kind", [corral.FGSM, corral.PGD])
def test_attacks_honour_radius_scale_and_bounds_for_each_feature(kind, norm):
    model, x, y = mlp(), 6 * torch.rand(200, 4) - 3, torch.randint(3, (200,))
    scale, high = torch.tensor([1.0, 4.0, 0.0, 0.5]), torch.tensor([3.0, 3.1, 3.0, 2.0])
    attack = kind(0.5, norm=norm, scale=scale, bounds=(-3, high.tolist()))
    found = corral.adversarial_examples(model, x, y, attack)
    lengths = ((found - x) / scale.clamp_min(1e-9)).norm(2 if norm == "l2" else torch.inf, dim=1)
    assert lengths.max() == pytest.approx(0.5)
    assert torch.equal(found[:, 2], x[:, 2])
    assert ((found >= -3 - 1e-12) & (found <= high.maximum(x) + 1e-12)).all()
    assert F.cross_entropy(model(found), y) > F.cross_entropy(model(x), y)
    assert torch.equal(corral.adversarial_examples(model, x, y, attack.at(0)), x)


@pytest.mark.parametrize("part", EXTRA_PASSES, ids=label)
def test_extra_passes_leave_gradients_statistics_and_frozen_layers_alone(part):
    model, (x, y) = nn.Sequential(nn.BatchNorm1d(4), *mlp(), nn.BatchNorm1d(3).eval()), classes()
    twin = copy.deepcopy(model)
    twin(x)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    corral.Objective(model, part)(x, y)
    corral.robust_accuracy(model, x, y, corral.PGD(0.1, steps=1))
    assert all((weight.grad == 1).all() for weight in model.parameters())
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert (model[0].training, model[-1].training) == (True, False)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("part", EXTRA_PASSES, ids=label)
def test_extra_passes_repeat_every_mask_and_noise(part, seed):
    model = nn.Sequential(nn.Dropout(0.5), *mlp())
    noises = corral.Dropout(0.5), corral.DropConnect(0.3), corral.LabelNoise(0.5, sample=True)
    objective = corral.Objective(model, corral.Recipe(part.at(1e-9), *noises), seed=seed)
    objective(*classes()).backward()
    assert objective.terms[type(part).__name__].abs() < 1e-7


def test_vat_finds_the_top_eigenvalue_of_the_fisher_matrix_on_unlabelled_rows_too():
    model, (x, y), unlabelled = nn.Linear(4, 3), classes(4), 3 * torch.randn(12, 4)
    p = model(torch.cat([x, unlabelled])).softmax(1).detach()
    fisher = model.weight.T @ (p.diag_embed() - p[:, :, None] * p[:, None]) @ model.weight
    objective = corral.Objective(model, corral.VAT(1e-3, weight=2.0, steps=60, probe=1e-5))
    objective(x, y, unlabelled=unlabelled)
    expected = 2 * 1e-6 / 2 * torch.linalg.eigvalsh(fisher)[:, -1].mean()
    assert_close(objective.terms["VAT"], expected, rtol=2e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("part", [*EXTRA_PASSES, corral.GradientPenalty(1.0)], ids=label)
def test_half_precision_keeps_small_inner_gradients(part, dtype):
    model, (x, y), terms = mlp(hidden=32).float(), classes(4096), []
    model[2].weight.data *= 0.1
    part = part.at(2.0) if isinstance(part, corral.VAT | corral.SharpnessAware) else part.at(0.5)
    for enabled in (False, True):
        objective = corral.Objective(model, part, seed=0)
        with torch.autocast("cpu", dtype, enabled):
            objective(x.float(), y)
        terms.append(objective.terms)
    assert_close(*terms, rtol=0.02, atol=0)


def test_sharpness_aware_is_the_two_step_algorithm():
    model, (x, y) = mlp(), classes()
    twin, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    ascent = gradients(F.cross_entropy(twin(x), y), twin)
    length = torch.cat([each.flatten() for each in ascent]).norm()
    for weight, gradient in zip(twin.parameters(), ascent, strict=True):
        weight.data += 0.3 * gradient / length
    descent = gradients(F.cross_entropy(twin(x), y), twin)
    expected = {name: start[name] - 0.1 * gradient for name, gradient in zip(start, descent, strict=True)}
    assert_close(trained(model, corral.SharpnessAware(0.3, on=("*", "*bias")), x, y, steps=1), expected)


def test_bad_settings_are_refused():
    for settings in [
        {"bounds": (1, 0)},
        {"bounds": 1},
        {"scale": -1},
        {"norm": "l1"},
        {"steps": 0},
        {"weight": 2},
    ]:
        with pytest.raises(corral.CorralError, match=next(iter(settings))):
            corral.PGD(0.1, **settings)
    with pytest.raises(corral.CorralError, match="broadcast"):
        corral.Objective(mlp(), corral.FGSM(0.1, scale=[1, 2]))(*classes())
    with pytest.raises(corral.CorralError, match=r"on=nn\.Embedding"):
        corral.Objective(nn.Embedding(3, 3), corral.FGSM(0.1))(torch.arange(3), torch.arange(3))
    with torch.no_grad(), pytest.raises(corral.CorralError, match=r"model\.eval"):
        corral.Objective(mlp(), corral.FGSM(0.1))(*classes())
