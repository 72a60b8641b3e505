"""Making gradient checkpointing recompute a block exactly as the objective ran it.

torch recomputes a block during the backward pass, when the objective's pass is over. So each block that
starts within a pass is given a record of that moment: the random streams, the layers' modes and the
kernels in use. Reentrant blocks run as non-reentrant ones, because they keep no graph for a term to read.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from corral.core._torch import Recompute, intercept_checkpoints
from corral.core.backends import SharedSetting, settings_in_force
from corral.core.modes import in_modes
from corral.core.network import Network
from corral.core.randomness import RandomState

Edit = Callable[[Tensor], Tensor]
Edits = list[Edit | None]
"""What to do at each part's sites in one pass, in the order of ``Passes.parts``."""

_on_block: ContextVar[Callable[[Recompute], Recompute] | None] = ContextVar("on_block", default=None)
_intercepting = SharedSetting(lambda: intercept_checkpoints(_on_block.get))


@contextmanager
def watching_blocks(on_block: Callable[[Recompute], Recompute]) -> Iterator[None]:
    """Let ``on_block`` replace the function that recomputes each block that this thread starts."""
    token = _on_block.set(on_block)
    try:
        with _intercepting():
            yield
    finally:
        _on_block.reset(token)


class BlockRecorder:
    """Prepares the recomputation of one pass's checkpointed blocks.

    Args:
        edits: The list that the pass reads. The first block replaces the loss terms' edits in it.
        of_terms: Which edits are loss terms'. The others are transforms with a ``noise`` argument.
        rerun: Runs a function as a part of this pass, with the edits that it is given.
    """

    def __init__(
        self,
        network: Network,
        edits: Edits,
        of_terms: Sequence[bool],
        rerun: Callable[[Edits, Callable[[], Any]], Any],
    ) -> None:
        self._network, self._edits, self._of_terms, self._rerun = network, edits, of_terms, rerun
        self._modes: dict[torch.nn.Module, bool] = {}

    @property
    def saw_block(self) -> bool:
        return bool(self._modes)

    def __call__(self, recompute: Recompute) -> Recompute:
        if not torch.is_grad_enabled():
            return recompute
        device = self._network.first_parameter().device
        if not self.saw_block:
            self._modes = {layer: layer.training for layer in self._network.model.modules()}
            for index, edit in enumerate(self._edits):
                if edit is not None and self._of_terms[index]:
                    self._edits[index] = _LoggedEdit(edit, device)
        # The graph will hold this function, so it must not hold the terms' edits, which hold the graph.
        edits, modes, rerun = list(map(_rewound, self._edits)), self._modes, self._rerun
        settings, random_state = settings_in_force(), RandomState(device)

        def recompute_in_pass(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                for setting in settings:
                    stack.enter_context(setting())
                changed = {layer: mode for layer, mode in modes.items() if layer.training != mode}
                stack.enter_context(in_modes(changed))
                stack.enter_context(random_state.replayed())
                stack.enter_context(watching_blocks(lambda nested: nested))
                return rerun(list(map(_rewound, edits)), partial(recompute, *args, **kwargs))

        return recompute_in_pass


class _Entry(NamedTuple):
    result: Tensor
    requires_grad: bool
    random_state: RandomState


class _LoggedEdit:
    """A term's edit may record or consume values, so it runs once and its results are kept."""

    def __init__(self, edit: Edit, device: torch.device) -> None:
        self._edit, self._device = edit, device
        self.log: list[_Entry] = []

    @property
    def position(self) -> int:
        return len(self.log)

    def __call__(self, activation: Tensor) -> Tensor:
        with saved_tensors_hooks(Tensor.detach, lambda saved: saved):  # what it saves is not recomputed
            result = self._edit(activation)
        self.log.append(_Entry(result.detach(), result.requires_grad, RandomState(self._device)))
        return result.clone()  # the model may overwrite it


class _ReplayedEdit:
    """Gives a ``_LoggedEdit``'s results again, from ``position`` on."""

    def __init__(self, log: list[_Entry], position: int) -> None:
        self.log, self.position = log, position

    def __call__(self, activation: Tensor) -> Tensor:
        entry = self.log[self.position]
        self.position += 1
        entry.random_state.restore()
        return entry.result.detach().requires_grad_(entry.requires_grad).clone()


def _rewound(edit: Any) -> Edit | None:
    """An edit that will do what ``edit`` is about to do, however far that one goes on."""
    if isinstance(edit, _LoggedEdit | _ReplayedEdit):
        return _ReplayedEdit(edit.log, edit.position)
    return None if edit is None else partial(edit, noise=edit.keywords["noise"].fork())
