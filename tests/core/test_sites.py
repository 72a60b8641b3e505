import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import corral
from tests.regularizers.catalogue import label
from tests.regularizers.oracles import classes, mlp


class Towers(nn.Module):
    """Defined in another order than it runs, with two layers on the raw input and one never called."""

    def __init__(self):
        super().__init__()
        self.head, self.spare = nn.Linear(6, 3), nn.Linear(6, 3)
        self.norm, self.left, self.right = nn.BatchNorm1d(4), nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(torch.cat([self.left(self.norm(x)), self.right(input=x * 2)], 1))


def sites(objective):
    return str(objective).partition("): ")[2]


def test_default_dropout_guesses_its_sites_and_then_spares_every_layer_on_the_raw_input():
    assert sites(corral.Objective(mlp(), corral.Dropout(0.5))) == "input of 2 (a guess, until the first call)"
    objective = corral.Objective(Towers(), corral.Dropout(0.5))
    objective(*classes())
    assert sites(objective) == "input of head, input of spare"


@pytest.mark.parametrize(
    ("on", "expected"),
    [
        (None, "head.weight, spare.weight, left.weight, right.weight"),
        ("*t", "head.weight, spare.weight, left.weight, right.weight"),
        (("left", "norm.bias"), "left.weight, norm.bias"),
        (nn.BatchNorm1d, "norm.weight, norm.bias"),
    ],
)
def test_weight_selectors(on, expected):
    assert sites(corral.Objective(Towers(), corral.L2(0.1, on=on))) == expected


@pytest.mark.parametrize("part", [corral.L2(0.1, on="lft"), corral.Dropout(0.0, on=nn.ReLU)], ids=label)
def test_no_match_is_refused_even_when_off(part):
    with pytest.raises(corral.CorralError, match=r"Choose from: head"):
        corral.Objective(Towers(), part)


def test_sites_that_never_run_are_refused_or_if_others_do_reported():
    with pytest.raises(corral.CorralError, match="would do nothing"):
        corral.Objective(Towers(), corral.Dropout(0.5, on="spare"))(*classes())
    with pytest.warns(UserWarning, match="output of spare"):
        corral.Objective(Towers(), corral.Dropout(0.5, on=nn.Linear))(*classes())
    with pytest.raises(corral.CorralError, match="layer that is called"):
        corral.Objective(nn.MultiheadAttention(4, 1), corral.Dropout(0.5, on="out_proj"))


def test_dropout_reaches_a_packed_recurrent_output():
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(3, 50, batch_first=True)

        def forward(self, x):
            packed = pack_padded_sequence(x, [4, 4], batch_first=True)
            return pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]

    objective = corral.Objective(Packed(), corral.Dropout(0.5, on=nn.GRU), "mse")
    objective(torch.randn(2, 4, 3), torch.zeros(2, 4, 50))
    assert 0.4 < (objective.output == 0).double().mean() < 0.6


def test_hooks_are_idle_outside_a_call_in_copies_and_for_another_objective():
    model, (x, y) = mlp(), classes()
    clean = model(x)
    first, second = (corral.Objective(model, corral.Dropout(p), seed=0) for p in (0.5, 0.2))
    alone = corral.Objective(copy.deepcopy(model), corral.Dropout(0.2), seed=0)
    first(x, y)
    assert second(x, y) == alone(x, y)
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert torch.equal(each(x), clean)


def test_two_parts_that_name_one_tied_weight_differently_both_act():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    recipe = corral.Recipe(corral.WeightNoise(0.1, on="0"), corral.DropConnect(0.5, on="1"))
    corral.Objective(model, recipe)(*classes()).backward()
    assert 0 < model[0].weight.grad.count_nonzero() < 16
