"""The oracle is the same objective on the same model without checkpointing."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import corral
from tests.core.test_dict_batches import TOKENS, gpt2, text
from tests.regularizers.catalogue import everything, problem
from tests.regularizers.oracles import classes, mlp


def checkpoint_layers(layers, **settings):
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, **settings)


def gradients_of(model, recipe, *batch, seed=0, calls=2):
    """Summed over several calls that all precede the backward pass."""
    objective = corral.Objective(model, recipe, seed=seed)
    torch.manual_seed(0)
    sum(objective(*batch) for _ in range(calls)).backward()
    return [weight.grad for weight in objective.parameters()], list(model.buffers()), torch.rand(1)


@pytest.mark.parametrize(
    ("name", "reentrant", "seed"),
    [("mlp", True, 0), ("cnn", False, 0), ("cnn", True, None), ("transformer", True, 0)],
)
def test_every_part_gives_the_gradients_that_it_gives_without(name, reentrant, seed):
    (plain, x, y), model = problem(name), problem(name)[0]
    # One block inside another, and each of them around some sites.
    checkpoint_layers([model.body[0]], use_reentrant=reentrant, preserve_rng_state=False)
    model.head = partial(checkpoint, model.head, use_reentrant=reentrant, preserve_rng_state=False)
    whole = model.forward
    model.forward = lambda *args, **kwargs: checkpoint(
        partial(whole, **kwargs), *args, use_reentrant=reentrant
    )
    model.forward.__wrapped__ = whole
    found, expected = (gradients_of(each, everything(name), x, y, seed=seed) for each in (model, plain))
    assert_close(found, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_hugging_faces_switch(reentrant):
    words, found = "*wte", []
    recipe = corral.Recipe(
        *(corral.Dropout(0.2), corral.DropConnect(0.1), corral.SparseActivations(0.1, on="*mlp.act")),
        *(corral.RDrop(1.0), corral.SharpnessAware(0.1), corral.GradientPenalty(0.1, on=words)),
    )
    for checkpointed in (True, False):
        torch.manual_seed(0)
        model = gpt2()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        found.append(gradients_of(model, recipe, text(labels=TOKENS), calls=1))
    assert_close(*found)


def test_a_block_keeps_neither_its_activations_nor_its_graph_alive():
    model, hidden = nn.Sequential(mlp()), []
    checkpoint_layers(model, use_reentrant=True)
    objective = corral.Objective(
        model, corral.Recipe(corral.Dropout(0.5), corral.SparseActivations(0.1, on="0.0"))
    )
    objective(*classes())
    for index in (0, 1):
        model[0][index].register_forward_hook(
            lambda layer, args, output: hidden.append(weakref.ref(output.untyped_storage()))
        )
    gc.disable()
    try:
        loss = objective(*classes())
        assert hidden[1]() is None
        del loss
        assert hidden[0]() is None
    finally:
        gc.enable()
    assert "apply" not in vars(CheckpointFunction)


def test_a_recomputation_by_other_means_is_refused():
    model = mlp()
    objective = corral.Objective(model, corral.Dropout(0.5))
    loss = objective(*(batch := classes()))
    loss.register_hook(lambda gradient: model(batch[0]).sum())
    with pytest.raises(corral.CorralError, match="recomputed without"):
        loss.backward()
