import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import corral
from corral.huggingface import Trainer
from tests.huggingface.models import a_class, bert, gpt, lora, pad, rows


@pytest.fixture
def make(tmp_path):
    def make(model, trainer=Trainer, label=None, arguments=(), **options):
        settings = {
            "max_steps": 4,
            "learning_rate": 0.05,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "save_strategy": "no",
            "use_cpu": True,
            "report_to": [],
            "disable_tqdm": True,
        }
        arguments = transformers.TrainingArguments(tmp_path, **settings | dict(arguments))
        return trainer(model, arguments, pad, rows(label), rows(label, seed=1), **options)

    return make


def weights(trainer, **options):
    trainer.train(**options)
    return trainer.model.state_dict()


def test_an_empty_recipe_equals_the_stock_trainer(make):
    stock = weights(make(gpt(0.1), transformers.Trainer))
    assert_close(weights(make(gpt(0.1), recipe=corral.Recipe())), stock, atol=0, rtol=0)


@pytest.mark.parametrize(("make_model", "label"), [(gpt, None), (bert, a_class)])
def test_a_recipe_acts_as_the_stock_trainers_own_options_do_under_accumulation(make, make_model, label):
    sgd = {"optim": "sgd", "max_grad_norm": 0}
    stock = make(make_model(), transformers.Trainer, label, sgd | {"label_smoothing_factor": 0.2})
    ours = make(make_model(), Trainer, label, sgd, recipe=corral.LabelSmoothing(0.2))
    assert_close(weights(ours), weights(stock))
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in ours.model.modules())


def test_gradient_checkpointing_changes_nothing(make):
    settings = [{"activation_checkpointing": on} for on in (True, False)]
    assert_close(*(weights(make(gpt(0.1), arguments=each, recipe=corral.Dropout(0.2))) for each in settings))


def test_updates_act_on_the_trainers_own_optimizer(make):
    trained = weights(make(gpt(), recipe=corral.MaxNorm(0.01, on="*lm_head")))
    assert trained["lm_head.weight"].norm(dim=1).max() == pytest.approx(0.01, rel=1e-4)


@pytest.mark.parametrize("make_model", [gpt, lora])
def test_checkpoints_hold_the_average_that_was_scored_and_resume_exactly(make, tmp_path, make_model):
    recipe = corral.Recipe(corral.EMA(0.8), corral.L2(0.1, anchor="initial"), corral.Dropout(0.1))
    arguments = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    trainer = make(make_model(0.1), arguments=arguments, recipe=recipe)
    final = weights(trainer)

    def loaded(step):
        if make_model is lora:
            return peft.PeftModel.from_pretrained(gpt(), tmp_path / f"checkpoint-{step}")
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"checkpoint-{step}")

    assert_close(loaded(4).state_dict(), final, atol=0, rtol=0)
    scores = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert make(loaded(3), transformers.Trainer).evaluate()["eval_loss"] == pytest.approx(scores[2])

    resumed = make(make_model(0.1), recipe=recipe)
    assert_close(weights(resumed, resume_from_checkpoint=tmp_path / "checkpoint-3"), final, atol=0, rtol=0)
    with pytest.raises(corral.CorralError, match="recipe that made the checkpoint"):
        make(make_model(), recipe=corral.EMA(0.8)).train(tmp_path / "checkpoint-3")


def test_the_model_ends_as_the_best_average_or_else_as_the_last(make):
    steps = []

    class Record(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            steps.append(model.lm_head.weight.detach().clone())

    last = weights(make(gpt(), recipe=corral.SWA(0), callbacks=[Record()]))
    assert_close(last["lm_head.weight"], torch.stack(steps).mean(0))

    scores = iter([3, 1, 2, 4])
    arguments = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    arguments |= {"load_best_model_at_end": True, "metric_for_best_model": "own_loss"}
    trainer = make(
        gpt(), arguments=arguments, recipe=corral.SWA(0), compute_metrics=lambda _: {"own_loss": next(scores)}
    )
    assert_close(weights(trainer)["lm_head.weight"], torch.stack(steps[:2]).mean(0))


def test_several_gpus_in_one_process_make_no_replicas(make):
    alone, several = (make(gpt(), recipe=corral.Dropout(0.5)) for _ in range(2))
    several.args._n_gpu = 2
    with pytest.warns(corral.CorralWarning, match="torchrun"):
        assert_close(weights(several), weights(alone))


def test_a_loss_that_would_go_around_the_recipe_is_refused(make):
    class OwnLoss(Trainer):
        def compute_loss(self, model, inputs, **_):
            return self.model(**inputs).loss

    with pytest.raises(corral.CorralError, match="went around it"):
        make(gpt(), OwnLoss, recipe=corral.Dropout(0.1)).train()
    with pytest.raises(corral.CorralError, match="compute_loss_func"):
        make(gpt(), recipe=corral.Dropout(0.1), compute_loss_func=print).train()
