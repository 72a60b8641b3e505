import copy

import pytest
import torch
from torch import nn

from corral.models.winograd import Convolution, MaxPool, Normalisation, mean_over_positions


@pytest.mark.parametrize("size", [(1, 2), (4, 4), (7, 10), (16, 13)])
def test_the_fast_layers_match_torchs_in_values_gradients_and_statistics(size):
    torch.manual_seed(0)
    fast = nn.Sequential(Convolution(24, 32), MaxPool(), Normalisation(32), Convolution(32, 5)).double()
    plain = nn.Sequential(
        nn.Conv2d(24, 32, 3, padding=1, bias=False),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.BatchNorm2d(32),
        nn.Conv2d(32, 5, 3, padding=1, bias=False),
    ).double()
    plain.load_state_dict(fast.state_dict())
    single, x, results = copy.deepcopy(fast).float(), torch.randn(6, 24, *size).double().requires_grad_(), []
    for network in (fast, plain):
        output = network(x)
        gradients = torch.autograd.grad(output.sin().sum(), [x, *network.parameters()])
        results.append([output, *gradients, *network.buffers()])
    torch.testing.assert_close(*results)
    torch.testing.assert_close(single(x.float()), results[1][0].float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (2, 3, 0, 1)], ids=["channels last", "positions first"])
def test_the_mean_over_positions_gives_a_gradient_in_its_inputs_layout(order):
    maps = torch.empty_permuted((2, 5, 3, 4), order).normal_().requires_grad_()
    means = mean_over_positions(maps)
    torch.testing.assert_close(means, maps.mean((2, 3)))
    assert torch.autograd.grad(means.sin().sum(), maps)[0].stride() == maps.stride()


def test_bfloat16_takes_torchs_own_convolution():
    layer, x = Convolution(24, 8), torch.randn(2, 24, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x), nn.Conv2d.forward(layer, x))
