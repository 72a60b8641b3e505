"""Default sites on transformers, whose expected places are where each library puts its own dropout."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import corral
from corral.core.trees import stack

IDS = torch.randint(3, 20, (4, 5), generator=torch.Generator().manual_seed(0))
TEXT = {"input_ids": IDS, "attention_mask": (torch.arange(5) < torch.tensor([[5], [4], [3], [5]])).long()}
SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}


def sites(model, x, part=None):
    """The part's sites, with layer numbers as # and each one's count."""
    objective = corral.Objective(model, part or corral.Dropout(0.2), lambda output, y: y)
    objective(x, torch.zeros(4))
    names = [re.sub(r"\d+(?=\.)", "#", name) for name in objective.plan.bound[0].site_names()]
    objective.remove()
    return {name: names.count(name) for name in names}


def built(name, **settings):
    import transformers

    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(vocab_size=20, pad_token_id=0, **settings))


def outputs(prefix, *names, last_attention=True):
    """Two blocks' branches. The first name is the attention that the last block is spared."""
    counts = {f"output of {prefix}.#.{name}": 2 for name in names}
    return counts | {f"output of {prefix}.#.{names[0]}": 1} if last_attention else counts


def inputs(*names):
    return {f"input of {name}": 1 for name in names}


PUBLISHED = {
    "BertForSequenceClassification": (
        SIZES,
        TEXT,
        outputs("bert.encoder.layer", "attention.output.dense", "output.dense") | inputs("classifier"),
    ),
    "DistilBertForSequenceClassification": (
        {"dim": 8, "n_layers": 2, "n_heads": 2, "hidden_dim": 16},
        TEXT,
        outputs("distilbert.transformer.layer", "attention.out_lin", "ffn.lin2") | inputs("classifier"),
    ),
    "GPT2LMHeadModel": (
        {"n_embd": 8, "n_layer": 2, "n_head": 2},
        TEXT,
        outputs("transformer.h", "attn.c_proj", "mlp.c_proj") | inputs("lm_head"),
    ),
    "LlamaForCausalLM": (
        SIZES,
        TEXT,
        outputs("model.layers", "self_attn.o_proj", "mlp.down_proj") | inputs("lm_head"),
    ),
    "T5ForConditionalGeneration": (
        {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2},
        TEXT | {"decoder_input_ids": IDS},
        outputs("encoder.block", "layer.#.SelfAttention.o", "layer.#.DenseReluDense.wo", last_attention=False)
        | outputs(
            "decoder.block",
            "layer.#.EncDecAttention.o",
            "layer.#.SelfAttention.o",
            "layer.#.DenseReluDense.wo",
        )
        | inputs("lm_head"),
    ),
}


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_dropout_goes_on_branch_outputs_and_the_head(name, attention):
    settings, x, expected = PUBLISHED[name]
    assert sites(built(name, attn_implementation=attention, **settings), x) == expected


def test_an_adapter_and_its_layer_count_as_one():
    import peft

    settings, x, expected = PUBLISHED["LlamaForCausalLM"]
    model = peft.get_peft_model(
        built("LlamaForCausalLM", **settings), peft.LoraConfig(target_modules="all-linear")
    )
    assert {name.replace("base_model.model.", ""): n for name, n in sites(model, x).items()} == expected


class LowRank(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.a, self.b = nn.Linear(inputs, 2), nn.Linear(2, outputs)
        self.c = nn.Linear(inputs, outputs).requires_grad_(False)

    def forward(self, x):
        return self.c(x) + self.b(self.a(x))


class Block(nn.Module):
    """Written by hand, with names that say nothing, a gate, a scale and parallel branches."""

    def __init__(self):
        super().__init__()
        self.e, self.d, self.c = nn.Linear(8, 1), LowRank(16, 8), nn.Linear(8, 16)
        self.b, self.a, self.scale = nn.Linear(8, 8), LowRank(8, 24), nn.Parameter(torch.ones(8))

    def forward(self, x, mask):
        queries, keys, values = self.a(F.rms_norm(x, [8])).chunk(3, -1)
        attended = self.b((queries @ keys.mT + mask).softmax(-1) @ values)
        return x + self.scale * attended + self.d(self.c(x).relu()) * self.e(x).sigmoid()


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.blocks, self.stem = (
            nn.Linear(8, 8),
            nn.ModuleList([Block(), Block()]),
            nn.Linear(8, 8),
        )

    def forward(self, x):
        hidden = self.stem(x)
        for block in self.blocks:
            hidden = block(hidden, mask=x[:, None, :, 0])
        return self.head(hidden) + x


def test_hand_written_blocks_are_found_by_what_they_compute():
    x = torch.randn(4, 5, 8)
    assert sites(Forecaster(), x) == outputs("blocks", "b", "d") | inputs("head")
    assert sites(Forecaster(), x, corral.TopK(3)) == {"input of blocks.#.d": 2}
    assert sites(Forecaster(), x, corral.SparseActivations(0.1)) == {"input of blocks.#.d": 2}


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_own_encoder(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first)
    model = nn.Sequential(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(8, 3))
    assert sites(model, torch.randn(4, 5, 8)) == outputs("#.layers", "self_attn", "linear2") | inputs("1")


def test_a_network_without_attention_keeps_its_hidden_layers_but_for_an_adapters_rank():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    model = nn.Sequential(
        nn.Linear(8, 8), Residual(LowRank(8, 8), nn.ReLU(), nn.Linear(8, 8)), nn.Linear(8, 3)
    )
    assert sites(model, torch.randn(4, 8)) == inputs("#.0", "#.2", "2")


def test_the_first_call_equals_later_ones_and_each_members_own():
    torch.manual_seed(0)
    models, x, y = [Forecaster(), Forecaster()], torch.randn(4, 5, 8), torch.randn(4, 5, 8)
    together = corral.Objective(corral.Stack(models), corral.Dropout(0.3), "mse", seed=0)
    together(stack([x, x]), stack([y, y]))
    alone = corral.Objective(models[1], corral.Dropout(0.3), "mse", seed=1)
    start = alone.state_dict()
    first = alone(x, y)
    alone.load_state_dict(start)
    assert first == alone(x, y)
    assert_close(together.data_loss[1], first)


@pytest.mark.parametrize(
    ("middle", "passes"), [(nn.Identity(), 1), (nn.TransformerEncoderLayer(4, 1, 4).double(), 2)]
)
def test_only_a_possible_transformer_gets_a_further_pass_which_changes_nothing(middle, passes):
    model = nn.Sequential(
        nn.LeakyReLU(0.5, inplace=True), nn.Linear(2, 4), nn.BatchNorm1d(4), middle, nn.Linear(4, 1)
    )
    x, seen = -torch.ones(3, 2), []
    model.register_forward_hook(lambda _, args, output: seen.append(output))
    corral.Objective(model, corral.Dropout(0.5), "mse")(x, torch.zeros(3))
    assert len(seen) == passes
    assert (x == -0.5).all()
    assert model[2].num_batches_tracked == 1
    assert all(layer.training for layer in model.modules())


def test_a_model_or_its_backbone_names_what_is_exempt_from_decay():
    class Backbone(nn.Module):
        def __init__(self):
            super().__init__()
            self.token, self.places, self.layer = (
                nn.Parameter(torch.ones(1, 1, 8)),
                nn.Embedding(4, 8),
                nn.Linear(8, 8),
            )

        def no_weight_decay(self):
            return {"token", "places"}

    def decayed(**options):
        objective = corral.Objective(nn.Sequential(Backbone()), corral.WeightDecay(0.1, **options))
        return objective.plan.bound[0].site_names()

    assert decayed() == decayed(on="0") == ["0.layer.weight"]
    assert decayed(on="*token") == ["0.token"]
