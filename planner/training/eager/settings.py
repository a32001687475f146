"""The global settings and the random state under which an operator runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from planner.pytorch_internals.running import CPU_SETTINGS, DEFAULT_DTYPE, GPU_SETTINGS, Setting
from planner.recording.pytorch.operators import Arguments, Keywords, Operator

Result = TypeVar("Result")


class Settings:
    """As they are now."""

    __slots__ = ("_settings", "values")

    def __init__(self, settings: list[Setting]) -> None:
        self._settings, self.values = settings, [read() for read, _ in settings]

    @classmethod
    def for_call(cls, operator: Operator, device: torch.device) -> "Settings":
        """Only those that matter, since this is asked for every operator."""
        if operator.is_elementwise:
            return cls(DEFAULT_DTYPE)
        return cls(CPU_SETTINGS if device.type == "cpu" else GPU_SETTINGS)

    def apply(self) -> None:
        """In order, since a general setting changes the particular ones that follow it."""
        for (read, write), value in zip(self._settings, self.values, strict=True):
            if read() != value:
                write(value)

    def during(self, work: Callable[[], Result]) -> Result:
        resume = Settings(self._settings)
        if resume.values == self.values:
            return work()
        self.apply()
        try:
            return work()
        finally:
            resume.apply()


class RandomState:
    """That of the generator which a call of an operator will draw from."""

    def __init__(
        self, operator: Operator, args: Arguments, kwargs: Keywords, device: torch.device
    ) -> None:
        self._generator: torch.Generator = operator.argument("generator", args, kwargs) or (
            torch.cuda.default_generators[device.index]
            if device.type == "cuda"
            else torch.default_generator
        )
        self._state = self._generator.clone_state()

    def rewind(self) -> None:
        self._generator.set_state(self._state.get_state())

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Whatever is drawn inside comes from this state, and is as if never drawn."""
        resume = self._generator.clone_state()
        self.rewind()
        try:
            yield
        finally:
            self._generator.set_state(resume.get_state())
