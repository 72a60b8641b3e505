import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import corral
from tests.regularizers.catalogue import trained
from tests.regularizers.oracles import half_squared, least_squares


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(6, 1, bias=False), nn.Linear(6, 1, bias=False)

    def forward(self, first, second):
        return {"a": self.a(first), "b": self.b(second)}


def test_a_soft_tie_reaches_the_joint_optimum():
    model, a, b, pull = Pair(), least_squares(), least_squares(), 0.6 * torch.eye(6)
    losses = {"a": half_squared, "b": half_squared}
    state = trained(
        model,
        corral.Tie(0.3, on="a", to=model.b),
        (a.x, b.x),
        {"a": a.y, "b": -b.y},
        400,
        loss=losses,
        lr=0.2,
    )
    system = torch.cat([torch.cat([a.hessian + pull, -pull], 1), torch.cat([-pull, b.hessian + pull], 1)])
    assert_close(
        torch.cat([state["a.weight"], state["b.weight"]], 1)[0],
        torch.linalg.solve(system, torch.cat([a.pull, -b.pull])),
    )


@pytest.mark.parametrize("frozen", [False, True])
def test_a_tie_between_models_sends_gradients_to_both_unless_one_is_frozen(frozen):
    model, other = nn.Linear(3, 2), nn.Linear(2, 3).requires_grad_(not frozen)
    objective = corral.Objective(model, corral.Tie(0.5, to=other, transposed=True), "mse")
    objective(torch.zeros(4, 3), torch.zeros(4, 2)).backward()
    assert_close(model.weight.grad, model.weight - other.weight.T)
    assert_close(other.weight.grad, None if frozen else -model.weight.grad.T)
    with pytest.raises(corral.CorralError, match="transposed=True"):
        corral.Objective(model, corral.Tie(0.5, to=other))


def autoencoder(transposed, shared=True):
    hidden = 3 if transposed else 5
    model = nn.Sequential(nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, 5))
    if shared:
        corral.share(model, model[0], "2", transposed)
    return model


def reloaded(model, transposed, assign):
    torch.save(model.state_dict(), file := io.BytesIO())
    fresh = autoencoder(transposed)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    return fresh


JOURNEYS = {
    "deepcopy": lambda model, _: copy.deepcopy(model),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "to": lambda model, _: model.float().double(),
    "load": lambda model, transposed: reloaded(model, transposed, assign=False),
    "assign": lambda model, transposed: reloaded(model, transposed, assign=True),
    "stack": lambda model, _: corral.Stack([model, model]).member(1),
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("journey", JOURNEYS)
def test_sharing_survives(journey, transposed):
    original, x = autoencoder(transposed), torch.randn(8, 5)
    model = JOURNEYS[journey](original, transposed)
    assert_close(model(x), original(x))
    before = model[0].weight.detach().clone()
    trained(model, corral.WeightNoise(0.1), x, x, loss="mse")
    assert not torch.equal(model[0].weight, before)
    assert torch.equal(model[2].weight, model[0].weight.T if transposed else model[0].weight)
    assert len(list(model.parameters())) == 3


def test_a_stack_that_shares_a_transposed_weight_trains_as_its_members_do_alone():
    models, x = [autoencoder(True), autoencoder(True)], torch.randn(2, 8, 5)
    recipe = corral.Recipe(corral.Dropout(0.2), corral.WeightNoise(0.1))
    together = trained(corral.Stack(models), recipe, x, x, loss="mse")
    alone = trained(models[1], recipe, x[1], x[1], loss="mse", seed=1)
    assert_close({key: together[f"template.{key}"][1] for key in alone}, alone)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_shared_weight_gets_both_gradients_and_keeps_the_plain_models_checkpoints(transposed):
    model, separate, x = autoencoder(transposed), autoencoder(transposed, shared=False), torch.randn(8, 5)
    with pytest.raises(corral.CorralError, match="differ in the checkpoint"):
        model.load_state_dict(separate.state_dict())
    separate.load_state_dict(model.state_dict())
    for each in (model, separate):
        each(x).square().sum().backward()
    second = separate[2].weight.grad
    assert_close(model[0].weight.grad, separate[0].weight.grad + (second.T if transposed else second))
    assert type(model[2]) is nn.Linear


def test_share_refuses_other_shapes_and_unknown_layers():
    with pytest.raises(corral.CorralError, match="transposed=False"):
        corral.share(autoencoder(True, shared=False), "0", "2")
    with pytest.raises(corral.CorralError, match="Choose from"):
        corral.share(autoencoder(True, shared=False), "0", "1")
