"""A run's own state of torch's global generators, which nothing else in the process can disturb."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import RunError


class Randomness:
    def __init__(self, seed: int, device: str) -> None:
        try:
            target = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise RunError(
                f"device is {device!r}, which torch cannot use here: {error}. Try 'cpu'."
            ) from None
        self._devices = {"cpu": torch.device("cpu"), target.type: target}
        self._states = {
            kind: torch.Generator(device).manual_seed(seed).get_state()
            for kind, device in self._devices.items()
        }
        self._active = False

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside, torch draws from this state. Afterwards the caller's state is back."""
        outer = self._read()
        self._write(self._states)
        self._active = True
        try:
            yield
        finally:
            self._states, self._active = self._read(), False
            self._write(outer)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return self._read() if self._active else self._states

    def load_state_dict(self, states: dict[str, torch.Tensor]) -> None:
        """A run that moved to another kind of device keeps that device's freshly seeded state."""
        self._states = {kind: states.get(kind, state) for kind, state in self.state_dict().items()}
        if self._active:
            self._write(self._states)

    def _read(self) -> dict[str, torch.Tensor]:
        return {
            kind: torch.get_rng_state()
            if kind == "cpu"
            else torch.get_device_module(kind).get_rng_state(device)
            for kind, device in self._devices.items()
        }

    def _write(self, states: dict[str, torch.Tensor]) -> None:
        for kind, device in self._devices.items():
            if kind == "cpu":
                torch.set_rng_state(states[kind])
            else:
                torch.get_device_module(kind).set_rng_state(states[kind], device)
