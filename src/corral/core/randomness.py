"""Saving, replaying and isolating torch's default generators."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock

import torch

_DEFAULT_GENERATORS = RLock()


class RandomState:
    """The default generators of the CPU and of ``device``, as they are now."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.cpu = torch.get_rng_state()
        has_generator = device.type not in ("cpu", "meta")
        self.accelerator = torch.get_device_module(device).get_rng_state(device) if has_generator else None

    def restore(self) -> None:
        with _DEFAULT_GENERATORS:  # or it would rewind another thread's ``seeded_alone`` block
            torch.set_rng_state(self.cpu)
            if self.accelerator is not None:
                torch.get_device_module(self.device).set_rng_state(self.accelerator, self.device)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw again from this state, then carry on as if nothing had been drawn."""
        present = RandomState(self.device)
        self.restore()
        try:
            yield
        finally:
            present.restore()


@contextmanager
def seeded(seed: int, device: torch.device | str = "cpu") -> Iterator[None]:
    """Seed the default generators for a block, and hand the caller's state back after it."""
    state = RandomState(torch.device(device))
    with state.replayed():
        torch.default_generator.manual_seed(seed)
        if state.accelerator is not None:
            fresh = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(fresh, state.device)
        yield


@contextmanager
def seeded_alone(seed: int, device: torch.device) -> Iterator[None]:
    """``seeded`` for a short block, one thread at a time, since all threads share those generators."""
    with _DEFAULT_GENERATORS, seeded(seed, device):
        yield
