"""``transformers.Trainer`` with one more argument, ``recipe=``."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import transformers
from torch import Tensor, nn

from corral.core import Objective, Recipe, Regularizer
from corral.core.dict_batches import count_labels, split_batch
from corral.core.snapshots import keep_average
from corral.errors import CorralError, CorralWarning
from corral.huggingface.checkpoints import load_recipe_state, save_recipe_state


class Trainer(transformers.Trainer):
    """A ``transformers.Trainer`` that trains with a recipe, and without one is the stock trainer.

    If the recipe averages the weights, the average is what is evaluated, saved and left in the model.
    Checkpoints are the model's own, so they load with ``from_pretrained``.

    Args:
        recipe: A ``Recipe`` or a single regularizer. Every other argument is the stock trainer's.

    Attributes:
        objective: The recipe bound to the model, while ``train`` runs; a callback may read its ``terms``.
    """

    model: nn.Module

    def __init__(self, *args: Any, recipe: Recipe | Regularizer | None = None, **kwargs: Any) -> None:
        self.recipe = Recipe() if recipe is None else Recipe(recipe)
        self.objective: Objective | None = None
        self._wrapped_objective: nn.Module | None = None
        self._recipe_acted = False
        super().__init__(*args, **kwargs)
        self._given_optimizer = self.optimizer

    @property
    def _has_recipe(self) -> bool:
        return not all(part.is_off for part in self.recipe)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if not self._has_recipe:
            return super().train(*args, **kwargs)
        self._refuse_sharding()
        self._avoid_replicas()
        try:
            result = super().train(*args, **kwargs)
            if self.objective is not None:
                keep_average(self.objective)
            return result
        finally:
            self._remove_objective()

    def _refuse_sharding(self) -> None:
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or self.is_fsdp_xla_enabled:
            raise CorralError(
                "A recipe needs the whole model in each of the trainer's processes, but FSDP or DeepSpeed is "
                "on. Use plain torchrun, or corral.Objective in a loop of your own."
            )

    def _avoid_replicas(self) -> None:
        """With several GPUs in one process, the stock trainer would run copies that the recipe cannot see."""
        if self.args.n_gpu > 1:
            warnings.warn(
                f"A recipe cannot reach the replicas of nn.DataParallel, so training uses one of the "
                f"{self.args.n_gpu} GPUs, with batches of {self.args.per_device_train_batch_size}. "
                f"Launch with torchrun to use them all.",
                CorralWarning,
                stacklevel=3,
            )
            self.args._n_gpu = 1
            self._train_batch_size = self.args.train_batch_size

    def _wrap_model(self, model: nn.Module, training: bool = True, *args: Any, **kwargs: Any) -> nn.Module:
        """The stock trainer calls this once the optimizer exists, and before it makes the scheduler."""
        if not (training and self._has_recipe):
            return super()._wrap_model(model, training, *args, **kwargs)
        if not self._attach_objective().plan.acts_in_calls:
            return super()._wrap_model(self.model, training, *args, **kwargs)
        if self.compute_loss_func is not None or self.label_smoother is not None:
            raise CorralError(
                f"{self.recipe!r} computes the model's own loss, so compute_loss_func and "
                f"label_smoothing_factor would be ignored. Leave them out, and add corral.LabelSmoothing to "
                f"the recipe; for another loss, use corral.train(loss=...)."
            )
        # DDP goes around the objective, so that all the passes of a call are one forward pass to it.
        self._wrapped_objective = self.accelerator.prepare_model(self.objective, device_placement=False)
        return self._wrapped_objective

    def _attach_objective(self) -> Objective:
        self._remove_objective()  # auto_find_batch_size starts again within one call of train
        self.objective = Objective(self.model, self.recipe, seed=self.args.seed + self.args.process_index)
        self.objective.attach(self.create_optimizer() if self.optimizer is None else self.optimizer)
        return self.objective

    def _remove_objective(self) -> None:
        if self.objective is not None:
            if list(self.objective.state.parameters()):  # the next objective has new ones
                self.optimizer = self._given_optimizer
            self.objective.remove()
            self.model_wrapped = self.model
        self.objective = self._wrapped_objective = None

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        self._recipe_acted = self.objective is not None and self._wrapped_objective is None
        loss = super().training_step(model, *args, **kwargs)
        if self._has_recipe and not self._recipe_acted:
            raise CorralError(
                f"{self.recipe!r} must act in every training step, but {type(self).__name__} went around it. "
                f"A subclass that overrides compute_loss must call super().compute_loss."
            )
        return loss

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        if self.objective is None or model is not self._wrapped_objective:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        self._recipe_acted = True
        loss = model(inputs)
        # In every other case, the stock trainer goes on to divide by the number of batches.
        if num_items_in_batch is not None and getattr(self, "loss_is_scaled_for_ga", None) is not False:
            share = count_labels(split_batch(self.model, inputs)[1]) / num_items_in_batch.clamp_min(1)
            processes = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
            loss = loss * share * processes
        return (loss, self.objective.output) if return_outputs else loss

    def autocast_smart_context_manager(self, *args: Any, **kwargs: Any) -> Any:
        """Accelerate sets up mixed precision only in the module that it prepares, which is the objective."""
        if self._has_recipe:
            return self.accelerator.autocast()
        return super().autocast_smart_context_manager(*args, **kwargs)

    def _averaged(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.objective is None else self.objective.averaged()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._averaged():
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._averaged():
            super().save_model(*args, **kwargs)

    def _load_best_model(self) -> None:
        """The checkpoint holds the average of its own time, which the last average must not replace."""
        self._remove_objective()
        super()._load_best_model()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.objective is not None and self.args.should_save:
            save_recipe_state(self.objective, output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self.objective is not None and checkpoint is not None:
            load_recipe_state(self.objective, checkpoint)
        super()._load_optimizer_and_scheduler(checkpoint)
