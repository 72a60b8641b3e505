"""Every use of torch's private API, so that a new release of torch has one file to be checked against."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm, _WeightNorm
from torch.utils import checkpoint

BatchNorm = _BatchNorm
"""The base class of every batch-norm layer."""

NormBase = _NormBase
"""The base class of every batch-norm and instance-norm layer."""

SpectralNorm = _SpectralNorm
WeightNorm = _WeightNorm

Recompute = Callable[..., Any]


def lazy_clone(values: Tensor) -> Tensor:
    """A copy that, where torch can arrange it, takes no memory until either side is written to."""
    if values.device.type in ("cpu", "cuda"):  # on MPS, a lazy clone goes on sharing its memory
        try:
            return torch._lazy_clone(values)
        except RuntimeError:  # memory that torch does not own, such as NumPy's or shared memory
            pass
    return values.clone()


def write_count(values: Tensor) -> int:
    """A number that rises whenever ``values`` is changed in place."""
    return values._version


def standard_gamma(concentration: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draws from Gamma(α, 1). ``torch.distributions`` takes no generator."""
    return torch._standard_gamma(concentration, generator)


def ran_in_training_mode(node: torch.autograd.graph.Node) -> bool:
    """False for the node of an operation that has an eval mode, such as batch norm, and ran in it."""
    return getattr(node, "_saved_training", True)


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


@contextmanager
def intercept_checkpoints(current: Callable[[], Callable[[Recompute], Recompute] | None]) -> Iterator[None]:
    """While ``current()`` gives a function, that function wraps the recomputation of each new block.

    Reentrant blocks then run as non-reentrant ones. While it gives ``None``, as on other threads, torch
    behaves as usual. torch has no public hook for blocks that other people's code starts.
    """
    frame_class: Any = checkpoint._CheckpointFrame
    reentrant_class: Any = checkpoint.CheckpointFunction
    start_frame, run_reentrant = frame_class.__init__, reentrant_class.apply

    def start_wrapped_frame(frame: Any, recompute: Recompute, *args: Any, **kwargs: Any) -> None:
        wrap = current()
        start_frame(frame, recompute if wrap is None else wrap(recompute), *args, **kwargs)

    def run_block(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if current() is None:
            return run_reentrant(function, preserve_rng_state, *args)
        return checkpoint.checkpoint(
            function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
        )

    frame_class.__init__, reentrant_class.apply = start_wrapped_frame, staticmethod(run_block)
    try:
        yield
    finally:
        frame_class.__init__ = start_frame
        del reentrant_class.apply  # it is inherited


@torch._disable_dynamo
def untraced(function: Callable[..., Any], *args: Any) -> Any:
    """Call ``function`` between compiled graphs. Unlike ``torch.compiler.disable``, free to import."""
    return function(*args)


def without_compile_wrapper(model: nn.Module) -> nn.Module:
    """The module that ``torch.compile`` wrapped, or ``model`` if it is no such wrapper."""
    return getattr(model, "_orig_mod", model)


def is_compiled(model: nn.Module) -> bool:
    """Whether ``torch.compile`` has been applied to ``model`` or to a layer of it."""
    return any(hasattr(layer, "_orig_mod") or layer._compiled_call_impl for layer in model.modules())


def exclude_from_ddp(module: nn.Module, names: Iterable[str]) -> None:
    """Keep a ``DistributedDataParallel`` around ``module`` from synchronising these tensors."""
    module._ddp_params_and_buffers_to_ignore = list(names)  # type: ignore[assignment]


def parameter_table(layer: nn.Module) -> dict[str, Any]:
    """The dict in which ``layer`` looks up its own parameters."""
    return layer._parameters


def set_parameter_table(layer: nn.Module, table: dict[str, Any]) -> None:
    layer._parameters = table


def step_post_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    return list(optimizer._optimizer_step_post_hooks.values())


def runs_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """False for a subclass that never calls ``Optimizer.__init__``, which is what arranges it."""
    return hasattr(optimizer, "_optimizer_step_post_hooks") and hasattr(type(optimizer).step, "hooked")


def adam_directions(
    directions: list[Tensor],
    gradients: list[Tensor],
    first_moments: list[Tensor],
    second_moments: list[Tensor],
    step: Tensor,
    betas: tuple[float, float],
    epsilon: float,
) -> None:
    """Update the moments, and write Adam's step at a learning rate of 1 into ``directions``."""
    # At a rate and a decay of 1, the fused kernel forgets the old value and leaves the bare step.
    torch._fused_adamw_(
        directions,
        gradients,
        first_moments,
        second_moments,
        [],
        [step] * len(directions),
        lr=1.0,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=1.0,
        eps=epsilon,
        amsgrad=False,
        maximize=False,
    )


def add_products(targets: Sequence[Tensor], firsts: Sequence[Tensor], seconds: Sequence[Tensor]) -> None:
    """``target += first * second`` for each triple, in one call."""
    torch._foreach_addcmul_(list(targets), list(firsts), list(seconds))
