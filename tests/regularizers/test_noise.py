import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from sklearn.linear_model import orthogonal_mp
from torch import nn
from torch.testing import assert_close

import corral
from tests.regularizers.catalogue import trained
from tests.regularizers.oracles import classes, gradients, half_squared, least_squares, mlp, seen_by


def applied(part, activation, seeds=None):
    noise = corral.Noise(activation.device, seeds)
    return part.apply(activation[None], torch.tensor([part.strength]), noise)[0]


@pytest.mark.parametrize(
    ("part", "extra"),
    [
        (corral.InputNoise(0.5), lambda w, hessian: 0.25 * w.square().sum()),
        (corral.ActivationNoise(0.5, on="0"), lambda w, hessian: 0.25 * w.square().sum()),
        (corral.Dropout(0.2, on="0"), lambda w, hessian: 0.25 * (hessian.diag() * w.square()).sum()),
        (
            corral.Dropout(0.2, on="0", gaussian=True),
            lambda w, hessian: 0.25 * (hessian.diag() * w.square()).sum(),
        ),
    ],
)
def test_noise_on_a_linear_models_inputs_costs_its_ridge_penalty(part, extra):
    (x, y, hessian, _), model = least_squares(), nn.Sequential(nn.Identity(), nn.Linear(6, 1, bias=False))
    weight = model[1].weight.data.copy_(torch.linalg.lstsq(x, y[:, None]).solution.T)[0]
    noisy = corral.Objective(model, part, "mse")(x.repeat(2000, 1), y.repeat(2000))
    assert (noisy - F.mse_loss(x @ weight, y)).item() == pytest.approx(
        extra(weight, hessian).item(), rel=0.02
    )


@pytest.mark.parametrize("rate", [0.001, 0.03, 0.1, 0.25, 0.5, 0.999])
@pytest.mark.parametrize("size", [50_001, 2**20])
def test_dropout_realises_the_rate_within_one_percent_with_independent_fresh_masks(rate, size):
    rare, noise = min(rate, 1 - rate), corral.Noise(torch.device("cpu"))
    rounds = math.ceil(2e5 / size / rare)
    masks = (noise.keep_mask((1, size), torch.tensor([rate]), torch.int8) for _ in range(rounds))
    dropped = 1 - sum(int(mask.count_nonzero()) for mask in masks) / rounds / size
    assert abs(dropped - rate) < 0.01 * rare
    first, second = (applied(corral.Dropout(rate), torch.ones(size)) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert stats.chisquare([int((part == 0).sum()) for part in first[:50_000].chunk(5)]).pvalue > 0.001
    assert torch.stack([first, second, first.roll(1)]).corrcoef().triu(1).abs().max() < 0.02


def test_each_members_count_of_drops_is_binomial_at_its_own_rate():
    rates, noise = torch.tensor([0.002, 0.1, 0.33, 0.99]), corral.Noise(torch.device("cpu"), range(4))
    counts = torch.stack(
        [1001 - noise.keep_mask((4, 7, 143), rates, torch.int8).sum((1, 2)) for _ in range(2000)]
    )
    mean, variance = map(torch.tensor, stats.binom.stats(1001, rates.double()))
    assert ((counts.double().mean(0) - mean).abs() < 4 * (variance / 2000).sqrt()).all()
    assert_close(counts.double().var(0), variance, rtol=0.15, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_mask_in_half_precision_is_the_rounded_mask_in_full(dtype):
    half, full = (applied(corral.Dropout(0.3), torch.ones(9, 11, dtype=each), [0]) for each in (dtype, None))
    assert_close(half, full.to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shared", "axes"), [(1, (1,)), ((0, -1), (0, 3)), ("spatial", (2, 3)), ("example", (1, 2, 3))]
)
def test_a_mask_is_shared_along_the_chosen_axes_and_no_others(shared, axes):
    mask = applied(corral.Dropout(0.5, shared=shared), torch.ones(20, 5, 6, 7))
    assert tuple(axis for axis in range(4) if (mask.std(axis) == 0).all()) == axes


def test_stochastic_depth_leaves_a_gradient_on_every_weight():
    model = mlp()
    corral.Objective(model, corral.Dropout(0.999, on="0", shared="example"))(*classes()).backward()
    assert torch.equal(model[0].weight.grad, torch.zeros(6, 4))


@pytest.mark.parametrize("part", [corral.WeightNoise(0.3), corral.DropConnect(0.2)], ids=repr)
def test_the_gradient_is_taken_at_the_noisy_weights_and_the_real_ones_never_move(part):
    model, x, y = nn.Linear(100, 80, bias=False), torch.eye(100), torch.randn(100, 80)
    clean, objective = model.weight.detach().clone(), corral.Objective(model, part, half_squared)
    objective(x, y).backward()
    noisy, expected = objective.output.T, (objective.output - y).T / 100
    if isinstance(part, corral.WeightNoise):
        assert (noisy - clean).std() == pytest.approx(0.3, rel=0.03)
    else:
        assert (noisy == 0).double().mean() == pytest.approx(0.2, abs=0.015)
        assert_close(noisy, (noisy != 0) * clean / 0.8)
        expected = expected * (noisy != 0) / 0.8
    assert_close(model.weight.grad, expected)
    with pytest.raises(RuntimeError, match="shapes"):
        objective(x[:, :5], y)
    assert torch.equal(model.weight, clean)


def test_a_weight_dropped_lstm_gets_the_masked_gradient_and_is_plain_outside():
    model, x = nn.LSTM(3, 8, batch_first=True), torch.randn(4, 5, 3)
    twin = copy.deepcopy(model)
    corral.Objective(model, corral.DropConnect(0.5, on="*weight_hh*"), "mse")(
        x, torch.randn(4, 5, 8)
    ).backward()
    assert 0.4 < (model.weight_hh_l0.grad == 0).double().mean() < 0.6
    assert model.weight_ih_l0.grad.all()
    assert torch.equal(copy.deepcopy(model)(x)[0], twin(x)[0])
    assert torch.equal(model(x)[0], twin(x)[0])


def test_r_drop_is_the_symmetric_kl_between_two_masks():
    model, outputs = mlp(), []
    model.register_forward_hook(lambda _, args, output: outputs.append(output.softmax(1).detach().numpy()))
    objective = corral.Objective(model, corral.Recipe(corral.Dropout(0.5), corral.RDrop(3.0)))
    objective(*classes())
    expected = (stats.entropy(*outputs, axis=1) + stats.entropy(*outputs[::-1], axis=1)).mean() / 2
    assert objective.terms["RDrop"].item() == pytest.approx(3 * expected)
    assert expected > 0
    with pytest.raises(corral.CorralError, match="Add Dropout"):
        corral.Objective(mlp(), corral.RDrop(1.0))(*classes())


def test_monte_carlo_matches_enumerated_masks_and_its_geometric_mean_is_weight_scaling():
    model, x = nn.Sequential(nn.Identity(), nn.Linear(3, 4)), 4 * torch.randn(1, 3)
    masks = torch.tensor(list(itertools.product([0.0, 1.0], repeat=3)))
    chances, outputs = (0.7 * masks + 0.3 * (1 - masks)).prod(1), model(x * masks / 0.7).softmax(1).detach()
    mean = chances @ outputs
    objective, rows = corral.Objective(model, corral.Dropout(0.3, on="0")), x.expand(200, 3)
    found = corral.monte_carlo(objective, rows, samples=100)
    assert_close(found.mean.mean(0), mean, atol=0.01, rtol=0)
    assert_close(found.spread.mean(0), (chances @ (outputs - mean).square()).sqrt(), atol=0.01, rtol=0)
    geometric = corral.monte_carlo(objective, rows, samples=100, mean="geometric").mean.mean(0)
    assert_close(geometric, model(x).softmax(1)[0], atol=0.01, rtol=0)
    assert (geometric - mean).abs().max() > 0.02


class FunctionalDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


@pytest.mark.parametrize("noisy", [nn.Dropout, FunctionalDropout, lambda: Attention(4, 1, dropout=0.5)])
def test_monte_carlo_turns_on_every_dropout_and_nothing_else(noisy):
    model, x = nn.Sequential(nn.BatchNorm1d(4), noisy(), nn.Linear(4, 3)).eval(), torch.randn(6, 4) + 9
    model[0].train()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert (corral.monte_carlo(model, x, loss="mse").spread > 0).all()
    assert seen_by(model[1], lambda: corral.monte_carlo(model, x)).mean() > 8
    assert [layer.training for layer in (model, *model)] == [False, True, False, False]
    assert_close((model.state_dict(), torch.get_rng_state()), (before, state), rtol=0, atol=0)


def test_monte_carlo_warns_of_a_model_without_noise():
    with pytest.warns(UserWarning, match="no dropout"):
        corral.monte_carlo(mlp(), classes()[0])


def test_label_smoothing_is_torchs_and_skips_ignored_rows():
    model, (x, y) = mlp(), classes()
    y[:3] = -100
    loss = corral.Objective(model, corral.LabelSmoothing(0.2))(x, y)
    expected = F.cross_entropy(model(x[3:]), y[3:], label_smoothing=0.2)
    assert_close((loss, gradients(loss, model)), (expected, gradients(expected, model)))
    as_callable = nn.CrossEntropyLoss(reduction="none")
    assert_close(corral.Objective(model, corral.LabelSmoothing(0.2), as_callable)(x, y), expected)


def test_binary_smoothing_moves_targets_towards_a_half():
    model, x, y = mlp(), torch.randn(5, 4), torch.rand(5, 3).round()
    loss = corral.Objective(model, corral.LabelSmoothing(0.2), "binary_cross_entropy")(x, y)
    assert_close(loss, F.binary_cross_entropy_with_logits(model(x), 0.8 * y + 0.1))


def test_class_weights_with_smoothing_still_favour_the_true_class():
    model, y = nn.Embedding(2, 2), torch.tensor([0, 1])
    objective = corral.Objective(model, corral.LabelSmoothing(0.1))
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := objective(y, y, weight=torch.tensor([1.0, 100.0])[y])).backward()
        return loss

    optimizer.step(closure)
    assert model.weight[0].softmax(0).tolist() == pytest.approx([0.95, 0.05], abs=1e-3)


TRANSITION = [[0.7, 0.3, 0.0], [0.0, 0.8, 0.2], [0.1, 0.0, 0.9]]


def test_forward_correction_recovers_the_clean_distribution():
    model, clean = nn.Embedding(1, 3), torch.tensor([0.5, 0.3, 0.2])
    observed = (clean @ torch.tensor(TRANSITION))[None]
    trained(model, corral.LabelNoise(1.0, TRANSITION), torch.tensor([0]), observed, 300, lr=3.0)
    assert_close(model.weight[0].softmax(0), clean)


def test_binary_label_noise_is_the_two_class_correction():
    model, x, y = mlp(), torch.randn(5, 4), torch.rand(5, 3).round()
    loss = corral.Objective(model, corral.LabelNoise(0.2), "binary_cross_entropy")(x, y)
    assert_close(loss, F.binary_cross_entropy(0.6 * model(x).sigmoid() + 0.2, y))


@pytest.mark.parametrize(("transition", "row"), [(None, [0.7, 0.15, 0.15]), (TRANSITION, [0.91, 0.09, 0.0])])
def test_sampled_labels_follow_their_row_of_the_matrix(transition, row):
    model, zeros = nn.Embedding(1, 3), torch.zeros(50_000).long()
    corral.Objective(model, corral.LabelNoise(0.3, transition, sample=True))(zeros, zeros).backward()
    assert (model.weight.softmax(1) - model.weight.grad)[0].tolist() == pytest.approx(row, abs=0.006)


@pytest.mark.parametrize("part", [corral.LabelSmoothing(0.1), corral.LabelNoise(0.1)], ids=repr)
def test_label_regularizers_refuse_regression(part):
    with pytest.raises(corral.CorralError, match="needs class labels"):
        corral.Objective(mlp(), part, "mse")(torch.randn(5, 4), torch.randn(5, 3))


@pytest.mark.parametrize(
    ("settings", "penalty"),
    [
        ({}, lambda h: abs(h).sum(1).mean()),
        (
            {"penalty": "student_t", "scale": 2.0},
            lambda h: (stats.t.logpdf(0, 4) - stats.t.logpdf(h, 4)).sum(1).mean() / 2.5,
        ),
        (
            {"penalty": "kl", "target": 0.1},
            lambda h: sum(stats.entropy([0.1, 0.9], [m, 1 - m]) for m in h.mean(0)),
        ),
    ],
)
def test_activation_penalties_match_scipy_and_see_no_dropout(settings, penalty):
    model, (x, y) = nn.Sequential(nn.Linear(4, 6), nn.Sigmoid(), nn.Linear(6, 3)), classes()
    objective = corral.Objective(
        model, corral.Recipe(corral.SparseActivations(0.5, **settings), corral.Dropout(0.5))
    )
    objective(x, y)
    assert objective.terms["SparseActivations"].item() == pytest.approx(
        0.5 * penalty(model[:2](x).detach().numpy())
    )


def test_an_activation_that_the_model_overwrites_is_penalised_as_it_was():
    model, (x, y) = nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Linear(6, 3)), classes()
    objective = corral.Objective(model, corral.SparseActivations(1.0, on="0"))
    for _ in range(2):
        expected = F.cross_entropy(model(x), y) + model[0](x).abs().sum(1).mean()
        assert_close(gradients(objective(x, y), model), gradients(expected, model))


def test_the_kl_penalty_refuses_unbounded_activations():
    with pytest.raises(corral.CorralError, match="between 0 and 1"):
        corral.Objective(mlp(), corral.SparseActivations(1.0, penalty="kl"))(*classes())


@pytest.mark.parametrize("axis", [1, -1])
def test_top_k_keeps_the_largest_magnitudes(axis):
    values = torch.randn(4, 6, 7)
    third = values.abs().sort(axis, descending=True).values.narrow(axis, 2, 1)
    assert torch.equal(corral.top_k(values, 3, axis), values * (values.abs() >= third))
    assert torch.equal(corral.top_k(values, 9, axis), values)


def test_omp_is_scikit_learns_and_stops_once_a_signal_is_explained():
    dictionary, x = F.normalize(torch.randn(10, 25), dim=0), torch.randn(2, 8, 10)
    expected = torch.tensor(orthogonal_mp(dictionary.numpy(), x.view(16, 10).T.numpy(), n_nonzero_coefs=4)).T
    lengths = torch.rand(25) + 0.5
    assert_close(
        corral.orthogonal_matching_pursuit(x, dictionary * lengths, 4).view(16, 25), expected / lengths
    )
    exact = corral.orthogonal_matching_pursuit(
        torch.stack([2 * dictionary[:, 3], torch.zeros(10)]), dictionary, 12
    )
    assert_close(exact, torch.stack([2 * torch.eye(25)[3], torch.zeros(25)]))
