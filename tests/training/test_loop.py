import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import corral
from corral.training.setup import Setup


def trained(model, data, steps, **settings):
    setup = Setup(**{"optimizer": torch.optim.SGD, "lr": 1.0} | settings)
    model = copy.deepcopy(model)
    loop = setup.start(model, setup.source(model, data), steps)
    return model, loop.advance()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("weighted", [False, True])
def test_accumulated_batches_equal_one_large_batch_whatever_their_padding(weighted):
    x, y = torch.randn(8, 6, 4), torch.randint(3, (8, 6))
    y[torch.arange(6) >= torch.tensor([0, 0, 1, 6, 2, 6, 3, 1])[:, None]] = -100
    data = (x, y, torch.rand(8)) if weighted else (x, y)
    model, settings = nn.Linear(4, 3), {"recipe": corral.L2(0.1), "max_grad_norm": 0.1}
    whole, whole_loss = trained(model, data, 2, batch_size=8, **settings)
    parts, parts_loss = trained(model, data, 2, batch_size=2, accumulation=4, **settings)
    assert_close(parts.state_dict(), whole.state_dict())
    assert_close(parts_loss, whole_loss)


def test_clipping_equals_torchs_and_treats_each_member_apart():
    x, y = torch.randn(8, 4), torch.randint(3, (8,))
    models = [nn.Linear(4, 3), nn.Linear(4, 3)]
    models[1].weight.data *= 20
    population, _ = trained(corral.Stack(models), (x, y), 1, max_grad_norm=0.05)
    for index, model in enumerate(models):
        alone, _ = trained(model, (x, y), 1, max_grad_norm=0.05)
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        assert_close(alone.weight, model.weight - model.weight.grad)
        assert_close(population.member(index).weight, alone.weight)


def test_sparse_gradients_are_clipped_as_dense_ones():
    data, dense = (torch.tensor([0, 1, 1, 3]), torch.tensor([0, 1, 2, 0])), nn.Embedding(5, 3)
    sparse = nn.Embedding.from_pretrained(dense.weight.detach(), freeze=False, sparse=True)
    assert_close(*(trained(model, data, 1, max_grad_norm=0.01)[0].weight for model in (dense, sparse)))


def test_the_rate_warms_up_then_decays_and_groups_keep_their_ratio():
    rates = []

    class Recording(torch.optim.SGD):
        def step(self):
            rates.append([group["lr"] for group in self.param_groups])

    trained(
        nn.Linear(4, 3),
        (torch.randn(8, 4), torch.randint(3, (8,))),
        8,
        optimizer=Recording,
        warmup=0.5,
        schedule=corral.linear_decay,
        parameter_groups=lambda model: [{"params": [model.weight], "lr_scale": 0.1}],
    )
    assert_close(rates, [[0.1 * rate, rate] for rate in (0.25, 0.5, 0.75, 1.0, 1.0, 0.75, 0.5, 0.25)])


def test_lbfgs_finds_the_ridge_solution():
    x, y = torch.randn(20, 3).double(), torch.randn(20, 1).double()
    model, penalty = nn.Linear(3, 1, bias=False).double(), corral.L2(0.5)
    fitted, _ = trained(model, (x, y), 3, loss="mse", recipe=penalty, optimizer=torch.optim.LBFGS)
    ridge = torch.linalg.solve(x.T @ x / 20 + 0.25 * torch.eye(3), x.T @ y / 20)
    assert_close(fitted.weight, ridge.T, atol=1e-4, rtol=0)


def test_an_optimizer_may_choose_its_own_rate():
    adafactor = pytest.importorskip("transformers.optimization").Adafactor
    model, data = nn.Linear(4, 3), (torch.randn(8, 4), torch.randint(3, (8,)))
    results = [
        trained(model, data, 1, schedule=corral.flat_then_linear, **settings)[0]
        for settings in (
            {"optimizer": adafactor, "lr": None},
            {"optimizer": partial(adafactor, lr=None)},
            {"optimizer": lambda parameters, lr: adafactor(parameters, lr), "lr": None},
        )
    ]
    F.cross_entropy(model(data[0]), data[1]).backward()
    adafactor(model.parameters()).step()
    for result in results:
        assert_close(result.weight, model.weight)


@pytest.mark.parametrize(
    "settings", [{"warmup": 100}, {"max_grad_norm": 0}, {"accumulation": 0.5}, {"layer_decay": 2}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(corral.CorralError, match=next(iter(settings))):
        Setup(**settings)
