"""Layers that compute their weight. The oracle is an ordinary layer that holds the same weight."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import corral
from tests.regularizers.catalogue import attached, take_steps
from tests.regularizers.oracles import classes

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")


def pruned(layer):
    prune.random_unstructured(layer, "weight", 0.5)
    return layer


def one_gain(layer):
    return parametrizations.weight_norm(layer, dim=None)


def weight_of(layer):
    with torch.no_grad():
        return (layer(torch.eye(4)) - layer.bias).T


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, one_gain, nn.utils.weight_norm, pruned])
@pytest.mark.parametrize(
    "part",
    [
        corral.MaxNorm(0.1),
        corral.NormBall(0.2, norm="l1"),
        corral.WeightDecay(2.0),
        corral.L2(0.5),
        corral.DropConnect(0.3),
    ],
    ids=repr,
)
def test_a_part_acts_on_the_weight_that_the_layer_uses(wrap, part):
    layer, plain, batch, found = wrap(nn.Linear(4, 3)), nn.Linear(4, 3), classes(), []
    plain.load_state_dict({"weight": weight_of(layer), "bias": layer.bias})
    for each in (layer, plain):
        objective, optimizer = attached(each, part, seed=None)
        torch.manual_seed(0)
        (0 * (loss := objective(*batch))).backward()
        optimizer.step()
        found.append((loss, weight_of(each)))
    assert_close(*found)


@pytest.mark.parametrize(
    ("wrap", "part"),
    [
        (parametrizations.spectral_norm, corral.MaxNorm(0.1)),
        (nn.utils.spectral_norm, corral.L1(0.1)),
        (parametrizations.orthogonal, corral.NormBall(0.1)),
        (parametrizations.weight_norm, corral.L1(0.1)),
    ],
)
def test_a_part_that_cannot_set_the_weight_is_refused(wrap, part):
    with pytest.raises(corral.CorralError, match="out with on="):
        corral.Objective(wrap(nn.Linear(4, 3)), part)


@pytest.mark.parametrize(
    "wrap",
    [nn.utils.weight_norm, nn.utils.spectral_norm, parametrizations.spectral_norm, pruned],
)
def test_what_cannot_be_stacked_is_refused(wrap):
    with pytest.raises(corral.CorralError, match="one at a time"):
        corral.Stack([wrap(nn.Linear(4, 3)) for _ in range(2)])


def test_a_stack_of_weight_normed_layers_is_bounded_member_by_member():
    stack, (x, y) = corral.Stack([parametrizations.weight_norm(nn.Linear(4, 3)) for _ in range(2)]), classes()
    take_steps(*attached(stack, corral.MaxNorm([0.1, 0.05])), x.expand(2, -1, -1), y.expand(2, -1), 1)
    norms = torch.stack([stack.member(k).weight.norm(dim=1) for k in range(2)])
    assert_close(norms, torch.tensor([[0.1], [0.05]]).expand(2, 3))


@pytest.mark.parametrize(
    "part", [corral.SharpnessAware(0.1), corral.WeightNoise(0.1), corral.L2(0.1)], ids=repr
)
def test_a_sparse_embedding_gets_the_dense_ones_gradient_as_a_sparse_tensor(part):
    x, y = torch.randint(6, (8,)), torch.randint(3, (8,))
    sparse, dense = (nn.Embedding(9, 3, sparse=flag) for flag in (True, False))
    dense.load_state_dict(sparse.state_dict())
    for layer in (sparse, dense):
        corral.Objective(layer, part, seed=0)(x, y).backward()
    assert sparse.weight.grad.is_sparse
    assert_close(sparse.weight.grad.to_dense(), dense.weight.grad)
