import copy

import pytest
import torch
from torch import nn

import corral
from corral.training.batches import shuffled_rows
from corral.training.optimizer import MemberOptimizer, RateGroup, orthogonalize

RECIPES = [
    corral.Recipe(corral.Dropout(0.3), corral.WeightDecay(0.1), corral.Mixup(0.4), corral.EMA(0.9)),
    corral.Recipe(corral.InputNoise(0.2), corral.L1(0.01), corral.MaxNorm(0.5)),
    corral.Recipe(corral.Dropout(0.1), corral.L2(0.01), corral.LabelSmoothing(0.2), corral.InputNoise(0.1)),
]
RATES, SEEDS = [0.01, 0.003, 0.02], [5, 6, 7]
ROWS = [torch.arange(0, 40), torch.arange(10, 60), torch.arange(0, 60, 2)]


def network(seed):
    torch.manual_seed(seed)
    layers = nn.Linear(5, 9, bias=False), nn.BatchNorm1d(9), nn.Tanh(), nn.Linear(9, 3)
    return nn.Sequential(*layers).double()


@pytest.fixture
def data():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(60, 5, generator=generator).double(), torch.randint(3, (60,), generator=generator)


def train_population(data, rates):
    population = corral.Stack([network(k) for k in range(3)])
    recipe = corral.Recipe.stack(RECIPES)
    return corral.train(
        population, data, recipe=recipe, lr=rates, seed=SEEDS, rows=ROWS, epochs=4, batch_size=16
    )


@pytest.mark.parametrize("k", range(3))
def test_member_equals_the_same_network_trained_alone_by_torch_adam(data, k):
    alone = corral.train(
        network(k),
        data,
        recipe=RECIPES[k],
        lr=RATES[k],
        seed=SEEDS[k],
        rows=[ROWS[k]],
        epochs=4,
        batch_size=16,
    )
    member = train_population(data, RATES).model.member(k)
    assert type(member) is nn.Sequential
    torch.testing.assert_close(member.state_dict(), alone.model.state_dict(), rtol=1e-7, atol=1e-9)


def test_a_member_that_diverges_is_reported_and_leaves_the_rest_untouched(data):
    sound, broken = train_population(data, RATES), train_population(data, [RATES[0], float("inf"), RATES[2]])
    assert (sound.diverged, broken.diverged) == ([], [1])
    for k in (0, 2):
        expected = sound.model.member(k).state_dict()
        torch.testing.assert_close(broken.model.member(k).state_dict(), expected, rtol=0, atol=0)


def test_each_member_visits_only_its_own_rows_and_each_once_an_epoch():
    picks = shuffled_rows(ROWS, 10, SEEDS, torch.device("cpu"))
    seen = torch.cat([next(picks) for _ in range(60)], dim=1)
    for own, visited in zip(ROWS, seen, strict=True):
        for epoch in visited.split(len(own)):
            assert sorted(epoch.tolist()) == own.tolist()


@pytest.mark.parametrize("shape", [(2, 6, 10), (2, 10, 6)])
def test_orthogonalize_keeps_singular_vectors_and_evens_out_the_values(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0)).double()
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalize(matrices, 5) @ right.mT
    values = core.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(core, values.diag_embed())
    assert ((values > 0.6) & (values < 1.25)).all()


def test_adam_follows_torch_adam_at_each_members_rate_in_either_layout():
    population = corral.Stack([nn.Linear(6, 8) for _ in range(2)]).double()
    population.layers.weight.data = population.layers.weight.data.mT.contiguous().mT
    members, rates = [population.member(k) for k in range(2)], [0.1, 0.003]
    x, y = torch.randn(2, 32, 6).double(), torch.randn(2, 32, 8).double()
    objective = corral.Objective(population, loss="mse")
    ours = MemberOptimizer(objective, [RateGroup(list(population.parameters()), rates)])
    for _ in range(5):
        ours.zero_grad()
        objective(x, y).backward()
        ours.step()
    for k, member in enumerate(members):
        theirs = torch.optim.Adam(member.parameters(), rates[k])
        for _ in range(5):
            theirs.zero_grad()
            nn.functional.mse_loss(member(x[k]), y[k]).backward()
            theirs.step()
        torch.testing.assert_close(population.member(k).state_dict(), member.state_dict())


def test_muon_follows_torch_muon():
    torch.manual_seed(0)
    layer, x, y = nn.Linear(6, 8, bias=False), torch.randn(32, 6), torch.randn(32, 8)
    start, population = layer.weight.detach().clone(), corral.Stack([copy.deepcopy(layer)])
    objective = corral.Objective(population, loss="mse")
    ours = MemberOptimizer(
        objective, [RateGroup(list(population.parameters()), 0.02, muon=True)], muon_steps=5
    )
    theirs = torch.optim.Muon(layer.parameters(), 0.02, weight_decay=0, momentum=0.9)
    for _ in range(5):
        ours.zero_grad(), theirs.zero_grad()
        objective(x[None], y[None]).backward()
        nn.functional.mse_loss(layer(x), y).backward()
        ours.step(), theirs.step()
    error = (population.member(0).weight - layer.weight).norm() / (layer.weight - start).norm()
    assert error < 0.05  # torch iterates in bfloat16


def test_stack_keeps_tied_weights_and_refuses_what_it_cannot_run():
    tied = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    tied[1].weight = tied[0].weight
    member = corral.Stack([tied, tied]).member(1)
    assert member[0].weight is member[1].weight
    with pytest.raises(corral.CorralError, match="one shape"):
        corral.Stack([nn.Linear(3, 3), nn.Linear(3, 4)])
    with pytest.raises(corral.CorralError, match="one at a time"):
        corral.Stack([nn.LSTM(3, 3)])
