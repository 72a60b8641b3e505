"""Tiny models built from configs, and rows of different lengths for them."""

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

VOCABULARY = 24


def gpt(dropout=0.0):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16}
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = transformers.GPT2Config(**sizes, **rates, bos_token_id=1, eos_token_id=1, initializer_range=0.3)
    return transformers.GPT2LMHeadModel(config).eval()


def lora(dropout=0.0):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return peft.get_peft_model(gpt(dropout), config)


def bert(labels=3):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=VOCABULARY, num_labels=labels, **sizes, **rates)
    return transformers.BertForSequenceClassification(config).eval()


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


def rows(label=None, count=8, seed=0):
    """``label`` is a function of a row's tokens. By default the tokens are their own labels."""
    generator = torch.Generator().manual_seed(seed)
    sequences = [
        torch.randint(2, VOCABULARY, (3 + 5 * row % 7,), generator=generator) for row in range(count)
    ]
    return [{"input_ids": ids, "labels": ids if label is None else label(ids)} for ids in sequences]


def a_class(ids):
    return ids[0] % 3


def pad(batch):
    ids = pad_sequence([row["input_ids"] for row in batch], batch_first=True)
    labels = [row["labels"] for row in batch]
    labels = pad_sequence(labels, True, -100) if labels[0].ndim else torch.stack(labels)
    return transformers.BatchEncoding(
        {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}
    )
