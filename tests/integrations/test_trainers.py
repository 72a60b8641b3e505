import copy

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import corral
from tests.regularizers.catalogue import attached, everything, final_state, problem


def by_hand(model, recipe, micro_batches, steps):
    objective, optimizer = attached(model, recipe)
    for _ in range(steps):
        optimizer.zero_grad()
        for x, y in micro_batches:
            (objective(x, y) / len(micro_batches)).backward()
        optimizer.step()
    return final_state(objective)


class Regularized(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.objective = corral.Objective(model, everything("cnn"), seed=0)

    def training_step(self, batch):
        return self.objective(*batch)

    def validation_step(self, batch):
        with self.objective.averaged():
            self.log("valid_loss", self.objective(*batch))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        self.objective.attach(optimizer)
        return optimizer


@pytest.mark.filterwarnings("ignore")
def test_lightning_with_accumulation_validation_and_a_restart_equals_the_plain_loop(tmp_path):
    model, x, y = problem("cnn")
    loader = DataLoader(TensorDataset(x, y), batch_size=6)
    expected = by_hand(copy.deepcopy(model), everything("cnn"), list(loader), 3)
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    for epochs, checkpoint in [(1, None), (3, tmp_path / "last.ckpt")]:
        module = Regularized(problem("cnn", seed=epochs - 1)[0])
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, accumulate_grad_batches=2, **quiet)
        trainer.fit(module, loader, loader, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert_close(final_state(module.objective), expected)


def tiny_bert():
    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(intermediate_size=16, num_labels=3, **sizes, **no_dropout)
    return transformers.BertForTokenClassification(config)


class ForTrainer(nn.Module):
    def __init__(self, objective):
        super().__init__()
        self.objective = objective

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": self.objective({"input_ids": input_ids, "attention_mask": attention_mask}, labels)}


def test_the_hugging_face_trainer_with_accumulation_and_a_restart_equals_the_plain_loop(tmp_path):
    _, x, y = problem("transformer")
    words = "*word_embeddings"
    recipe = corral.Recipe(
        *(corral.Dropout(0.2), corral.LabelSmoothing(0.1), corral.L2(0.1), corral.WeightDecay(0.1)),
        *(corral.FGSM(0.01, on=words), corral.GradientPenalty(0.01, on=words), corral.SharpnessAware(0.05)),
        *(corral.RDrop(0.5), corral.EMA(0.5)),
    )
    halves = [({key: x[key][rows] for key in x}, y[rows]) for rows in (slice(6), slice(6, 12))]
    rows = [{"labels": y[row]} | {key: x[key][row] for key in x} for row in range(12)]
    settings = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2, "max_grad_norm": 0}
    settings |= {"lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}
    for steps in (1, 3):
        objective, optimizer = attached(tiny_bert(), recipe)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=steps, use_cpu=True, report_to=[], disable_tqdm=True, **settings
        )
        trainer = transformers.Trainer(
            ForTrainer(objective), arguments, train_dataset=rows, optimizers=(optimizer, None)
        )
        trainer.train(resume_from_checkpoint=steps > 1)
    assert objective.steps == 3
    assert_close(final_state(objective), by_hand(tiny_bert(), recipe, halves, 3))


def test_max_norm_knows_that_gpt2_stores_its_matrices_transposed():
    layer = transformers.pytorch_utils.Conv1D(7, 3)
    by_hand(layer, corral.MaxNorm(0.001), [(torch.ones(2, 3), torch.zeros(2).long())], 1)
    assert_close(layer.weight.norm(dim=0), torch.full((7,), 0.001))


@pytest.mark.parametrize("part", [corral.FGSM, corral.VAT])
def test_attacking_a_position_embedding_that_the_batch_shares_is_refused(part):
    _, x, y = problem("transformer")
    with pytest.raises(corral.CorralError, match="token embedding"):
        corral.Objective(tiny_bert(), part(0.1, on=nn.Embedding))(x, y)
