"""The oracle is the loss that the Hugging Face model itself returns."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.testing import assert_close

import corral
from corral.core.dict_batches import count_labels, split_batch
from tests.regularizers.oracles import classes, gradients, mlp

IDS = torch.randint(2, 11, (4, 11), generator=torch.Generator().manual_seed(0))  # as long as the vocabulary
MASK = (torch.arange(11) < torch.tensor([[11], [3], [7], [5]])).long()
TOKENS = IDS.where(MASK == 1, -100)
SIZES = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def bert(head, **settings):
    return head(hf.BertConfig(intermediate_size=8, **SIZES, **settings))


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(bos_token_id=0, eos_token_id=0, **SIZES))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=11, decoder_start_token_id=0, **sizes))


def lora():
    return peft.get_peft_model(gpt2(), peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))


def prompt_tuned():
    return peft.get_peft_model(gpt2(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def text(**labels):
    return hf.BatchEncoding({"input_ids": IDS, "attention_mask": MASK, **labels})


NAMED = {
    "classes": (lambda: bert(hf.BertForSequenceClassification), text(labels=IDS[:, 0] % 2)),
    "numbers": (lambda: bert(hf.BertForSequenceClassification, num_labels=1), text(labels=IDS[:, 0] / 3)),
    "tags": (lambda: bert(hf.BertForSequenceClassification), text(labels=IDS[:, :2] % 2.0)),
    "masked": (lambda: bert(hf.BertForMaskedLM), text(labels=TOKENS)),
    "causal": (gpt2, text(labels=TOKENS)),
    "lora": (lora, text(labels=TOKENS)),
    "seq2seq": (t5, text(labels=TOKENS[:, :6].contiguous())),
}
OWN = {
    "spans": (
        lambda: bert(hf.BertForQuestionAnswering),
        text(start_positions=IDS[:, 0], end_positions=IDS[:, 1]),
    ),
    "prompt": (prompt_tuned, text(labels=TOKENS)),
}


@pytest.mark.parametrize("name", [*NAMED, *OWN])
def test_a_batch_with_labels_gives_the_models_own_loss_and_gradient(name):
    make, batch = (NAMED | OWN)[name]
    model, losses = make().train(), []
    objective = corral.Objective(model, corral.L2(1e-30))
    for run in (lambda: objective(batch), lambda: model(**batch).loss):
        torch.manual_seed(0)
        loss = run()
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        losses.append((loss.double(), torch.autograd.grad(loss, trained, materialize_grads=True)))
    assert_close(*losses, rtol=1e-5, atol=1e-6)
    assert objective.criterion.reads_own_loss == (name in OWN)


def test_label_smoothing_acts_on_the_shifted_labels():
    objective = corral.Objective(gpt2(), corral.LabelSmoothing(0.2))
    loss = objective(text(labels=TOKENS))
    logits = objective.output["logits"][:, :-1].mT
    assert_close(loss, F.cross_entropy(logits, TOKENS[:, 1:], label_smoothing=0.2))


def test_y_is_scored_as_given_unless_it_would_teach_a_causal_model_to_copy():
    objective, y = corral.Objective(lora(), loss=corral.CrossEntropy(-1)), TOKENS.flip(1)
    assert_close(objective(text(), y), F.cross_entropy(objective.output["logits"].mT, y))
    for x in (text(), IDS):
        with pytest.raises(corral.CorralError, match="copy"):
            objective(x, TOKENS)


def test_accumulating_by_label_count_equals_one_batch_with_its_penalty_once():
    model, batch = gpt2(), text(labels=TOKENS)
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    objective = corral.Objective(model, corral.Recipe(corral.L2(0.1), corral.LabelSmoothing(0.1)))
    halves = [{key: values[rows] for key, values in batch.items()} for rows in (slice(1), slice(1, 4))]
    total = sum(count_labels(split_batch(model, half)[1]) for half in halves)
    assert total == MASK[:, 1:].sum()
    found, expected = sum(objective(half, num_items_in_batch=total) for half in halves), objective(batch)
    assert_close((found, gradients(found, model)), (expected, gradients(expected, model)))


def test_a_model_with_one_input_takes_the_batchs_only_other_entry():
    model, (x, y) = mlp(), classes()
    assert_close(corral.Objective(model)({"pixel_values": x, "labels": y}), F.cross_entropy(model(x), y))


@pytest.mark.parametrize("form", [lambda loss, out: {"loss": loss, "scores": out}, lambda *both: both])
def test_a_scalar_loss_at_the_start_of_the_output_is_not_the_prediction(form):
    model, (x, y) = mlp(), classes()
    expected = F.cross_entropy(model(x), y)
    model.register_forward_hook(lambda layer, args, output: form(output.sum(), output))
    objective = corral.Objective(model)
    assert_close([objective(x, y), objective(x, y)], [expected, expected])


class Weighted(nn.Linear):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        return {"loss": F.cross_entropy(logits, labels, torch.tensor([1.0, 5.0])), "logits": logits}


@pytest.mark.parametrize("scale", [0.0, 1.0])
def test_a_loss_with_class_weights_is_not_mistaken_for_the_plain_one(scale):
    model, batch = (
        Weighted(4, 2, bias=False),
        {"x": torch.randn(40, 4), "labels": (torch.arange(40) == 20).long()},
    )
    model.weight.data *= scale
    found, expected = corral.Objective(model)(batch), model(**batch)["loss"]
    assert_close((found, gradients(found, model)), (expected, gradients(expected, model)))


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = gpt2()

    def forward(self, **inputs):
        return self.inner(**inputs)


def test_a_wrapper_hides_neither_the_shift_nor_copying():
    objective = corral.Objective(Wrapped().eval())
    assert_close(objective(text(labels=TOKENS)).float(), objective.model(**text(labels=TOKENS)).loss)
    with pytest.raises(corral.CorralError, match="copy"):
        objective(text(), TOKENS)


class OwnLoss(nn.Linear):
    def forward(self, x, labels=None):
        output = super().forward(x)
        return {"loss": (output - labels).abs().mean(), "logits": output}


@pytest.mark.parametrize(
    ("part", "settings", "message"),
    [
        (corral.Mixup(1.0), {}, "changes the labels"),
        (corral.LabelSmoothing(0.1), {}, "needs class labels"),
        (None, {"weight": torch.ones(8)}, "cannot weight"),
    ],
)
def test_what_a_models_own_loss_cannot_follow_is_refused(part, settings, message):
    batch = {"x": torch.randn(8, 4), "labels": torch.randn(8, 3)}
    with pytest.raises(corral.CorralError, match=message):
        corral.Objective(OwnLoss(4, 3), part)(batch, **settings)


@pytest.mark.parametrize("batch", [IDS, text()])
def test_a_batch_without_labels_is_refused(batch):
    with pytest.raises(corral.CorralError, match="'labels'"):
        corral.Objective(gpt2())(batch)
