import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import corral
from corral.core.snapshots import trainable_state
from tests.huggingface.models import a_class, bert, gpt, lora, pad, rows, t5

TASKS = {
    "causal": (gpt, None),
    "lora": (lora, None),
    "classes": (bert, a_class),
    "regression": (lambda: bert(labels=1), lambda ids: ids[0] / 10),
    "encoder-decoder": (t5, lambda ids: ids[1:].flip(0)),
}


@pytest.mark.parametrize(("make_model", "label"), TASKS.values(), ids=TASKS)
def test_accumulated_padded_batches_take_the_step_of_the_models_own_loss(make_model, label):
    loader, whole = DataLoader(rows(label), 2, collate_fn=pad), pad(rows(label))
    options = {"optimizer": torch.optim.SGD, "lr": 0.1, "epochs": 1, "max_grad_norm": 0.5}
    run = corral.train(make_model(), loader, valid=loader, accumulation=4, **options)

    model = make_model()
    model(**whole).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert_close(run.model.state_dict(), model.state_dict())
    assert run.best_loss == pytest.approx(model(**whole).loss.item(), rel=1e-5)


@pytest.mark.parametrize("form", ["dict of tensors", "list of dicts"])
def test_next_token_accuracy_and_a_refit_without_a_loader(form):
    data, valid = pad(rows()), pad(rows(seed=1))
    with torch.no_grad():
        predicted, labels = gpt()(**valid).logits.argmax(2)[:, :-1], valid["labels"][:, 1:]
    if form == "list of dicts":
        data, valid = (
            [{key: each[key][row].tolist() for key in each} for row in range(8)] for each in (data, valid)
        )
    run = corral.train(
        gpt(), data, valid=valid, metric="accuracy", lr=0.0, epochs=1, batch_size=4, refit="epochs"
    )
    assert run.best_metric == pytest.approx((predicted == labels)[labels != -100].float().mean().item())
    assert [epoch["step"] for epoch in run.history] == [2, 4]


def test_an_adapters_base_trains_in_training_mode_and_is_never_copied():
    model, modes = lora(), set()
    model.get_base_model().transformer.drop.register_forward_pre_hook(
        lambda layer, _: modes.add(layer.training)
    )
    corral.train(model, pad(rows()), epochs=1)
    assert True in modes
    assert all("lora_" in name for name in trainable_state(model))


@pytest.mark.parametrize(
    ("data", "message"),
    [(rows(), "collate_fn"), ({"input_ids": torch.ones(2, 3).long(), "labels": [0, 1]}, "is a list")],
)
def test_rows_that_make_no_batch_are_refused(data, message):
    with pytest.raises(corral.CorralError, match=message):
        corral.train(gpt(), data)


def test_layer_decay_scales_each_blocks_step():
    model, before = bert(), bert()
    corral.train(model, pad(rows(a_class)), optimizer=torch.optim.SGD, lr=1.0, epochs=1, layer_decay=0.5)
    before(**pad(rows(a_class))).loss.backward()
    for name, factor in [
        ("classifier.bias", 1),
        ("bert.encoder.layer.1.output.dense.bias", 0.5),
        ("bert.encoder.layer.0.output.dense.bias", 0.25),
        ("bert.embeddings.LayerNorm.bias", 0.125),
    ]:
        step = -factor * before.get_parameter(name).grad  # the biases start at zero
        assert_close(model.get_parameter(name), step, atol=1e-8, rtol=1e-3)
