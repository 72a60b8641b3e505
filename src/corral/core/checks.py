"""Checks of a tensor's values that do not make an accelerator wait at every step."""

from torch import Tensor

_LONGEST_WAIT = 64


class DeferredCheck:
    """Remembers on the device whether a condition has held so far, and reads that only now and then.

    It reads at every use on the CPU. Elsewhere it reads at uses 1, 2, 4, ..., 64, and then at every 64th.
    """

    def __init__(self) -> None:
        self._uses = 0
        self._held: Tensor | None = None

    def failed(self, condition: Tensor) -> bool:
        """Whether ``condition`` is known to have been false anywhere, in this use or an earlier one."""
        if condition.is_meta:
            return False
        held = condition.all()
        if self._held is not None:
            held = held & self._held.to(held.device)
        self._uses += 1
        if held.is_cpu or self._uses.bit_count() == 1 or self._uses % _LONGEST_WAIT == 0:
            self._held = None
            return not held
        self._held = held
        return False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return DeferredCheck, ()  # or a pickled loss would hold a tensor on the device
