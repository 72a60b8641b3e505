import copy

import torch
from torch import nn

import corral


def stepped(model, optimizer, steps=3):
    torch.manual_seed(0)
    for _ in range(steps):
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight)
        optimizer.step()
    return model


def test_all_but_hidden_filters_step_as_under_adam_and_resume_exactly():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Linear(4, 4))
    twin = copy.deepcopy(model)
    optimizer = corral.MuonAdam(model.parameters(), 0.01)
    ours, adams = stepped(model, optimizer), stepped(twin, torch.optim.Adam(twin.parameters(), 0.01))
    same = [
        torch.allclose(*pair, atol=1e-6) for pair in zip(ours.parameters(), adams.parameters(), strict=True)
    ]
    assert same == [True, True, False, True, True, True]
    later = copy.deepcopy(model)
    resumed = corral.MuonAdam(later.parameters(), 1.0)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    torch.testing.assert_close(stepped(later, resumed).state_dict(), stepped(model, optimizer).state_dict())


def test_a_filter_banks_step_points_along_the_polar_factor_of_its_gradient():
    layer = nn.Conv2d(8, 16, 3, bias=False)
    before = layer.weight.detach().clone()
    step = (before - stepped(layer, corral.MuonAdam(layer.parameters(), 0.01), 1).weight).flatten(1)
    left, _, right = torch.linalg.svd(layer.weight.grad.flatten(1), full_matrices=False)
    assert torch.cosine_similarity(step.flatten(), (left @ right).flatten(), 0) > 0.98
    assert 0.003 < step.square().mean().sqrt() < 0.007
