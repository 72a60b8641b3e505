import copy

import peft
import torch
import transformers
from torch.utils.data import DataLoader

import corral
from tests.huggingface import models

QUICK = {"epochs": 1, "rounds": 1, "verbose": False, "n_jobs": 1}


def test_a_classifier_is_found_pretrained_and_saves_as_it_predicts(tmp_path):
    models.bert().bert.save_pretrained(tmp_path / "base")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    rows = models.rows(models.a_class, 30)
    loader = DataLoader(rows, 8, collate_fn=models.pad)
    found = corral.search(lambda: load(tmp_path / "base", num_labels=3), loader, **QUICK)
    assert {"probe", "plain"} <= set(found.trials["kind"])
    assert found.trials["frozen_blocks"][1] == 1
    found.model.save_pretrained(tmp_path / "tuned")
    batch = models.pad(rows)
    assert torch.equal(load(tmp_path / "tuned")(**batch).logits, found.model(**batch).logits)


def test_lora_has_no_probe_and_its_base_is_never_copied():
    base, made = models.gpt(), []

    def make_model():
        config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        made.append(peft.get_peft_model(copy.deepcopy(base), config))
        return made[-1]

    rows = models.rows(count=20)
    found = corral.search(make_model, DataLoader(rows, 4, collate_fn=models.pad), **QUICK)
    assert set(found.trials["kind"]) == {"plain", "candidate"}
    for own, loaded in zip(found.model.parameters(), made[-1].parameters(), strict=True):
        assert (own.data_ptr() == loaded.data_ptr()) != own.requires_grad
    assert found.model(**models.pad(rows)).loss < base(**models.pad(rows)).loss
