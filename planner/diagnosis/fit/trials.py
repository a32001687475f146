"""One model and one card, on which any setup can be tried."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from planner.core.cards import Card
from planner.core.errors import InputError, PlannerError
from planner.core.trace import Trace
from planner.diagnosis.fit import bitsandbytes
from planner.diagnosis.fit.configs import Architecture
from planner.diagnosis.fit.models import Model
from planner.diagnosis.fit.setups import Setup
from planner.diagnosis.fit.sizing import Sizing, size_up
from planner.diagnosis.fit.steps import Step
from planner.pytorch_internals import fake
from planner.recording.pytorch.brief import BriefRecorder
from planner.recording.pytorch.fake.layouts import NeedsDataError
from planner.recording.pytorch.operators import Arguments, Keywords, Operator
from planner.recording.pytorch.tape import Tape

_MOST_CALLS = 400_000


class _BoundedRecorder(BriefRecorder):  # type: ignore[no-untyped-call]
    def intercept(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        if len(self.log.calls) > _MOST_CALLS:
            raise InputError(
                f"fit cannot model a step of more than {_MOST_CALLS:,} operators; a model that "
                "loops over its tokens has kernels of its own for a GPU, which fit cannot run"
            )
        return super().intercept(operator, args, kwargs)


class Trials:
    """Use it only on the fake GPU. `room` is the card's memory less the CUDA context."""

    def __init__(self, architecture: Architecture, card: Card, room: int) -> None:
        self.architecture, self.card, self.room = architecture, card, room
        self.sizings: dict[Setup, Sizing] = {}
        self._model = Model(architecture)

    def prepare(self, setup: Setup) -> None:
        with self._refusing_failures():
            self._model.prepare(setup)

    def checkpointed(self, setup: Setup) -> Setup:
        """With checkpointing, if it applies."""
        applies = self._model.module.supports_gradient_checkpointing and not setup.inference
        return replace(setup, checkpointing=True) if applies else setup

    def has_linear_layers(self) -> bool:
        layers = self._model.module.base_model.modules()
        return any(isinstance(layer, bitsandbytes.LINEAR_LAYERS) for layer in layers)

    def has_stacked_experts(self) -> bool:
        weights = self._model.module.named_parameters()
        return any(weight.dim() == 3 and "expert" in name for name, weight in weights)

    def size(self, setup: Setup) -> Sizing:
        if setup not in self.sizings:
            self.prepare(setup)
            recorder = _BoundedRecorder()
            quickly = fake.views_unwatched() if setup.ranks == 1 else nullcontext()
            with self._refusing_failures(), quickly:
                step = Step(self._model, setup)
                recorder.count(step.resident())
                with recorder.recording():
                    step.run()
            self.sizings[setup] = size_up(*recorder.blocks_and_costs(self.card), setup, self.room)
        return self.sizings[setup]

    def fits(self, setup: Setup) -> bool:
        return self.size(setup).reserved_bytes <= self.room

    def trace(self, setup: Setup) -> Trace:
        """A steady step, in full."""
        self.prepare(setup)
        with self._refusing_failures():
            step = Step(self._model, setup)
            step.skip_to_second_step()
            with Tape(self.architecture.name, gpu=self.card.name) as tape:
                step.run()
        return tape.trace

    def batch_ceiling(self, setup: Setup) -> int:
        """No larger batch below this setup's can fit: a share of it holds that share at least."""
        sizing = self.size(setup)
        fixed = sizing.at_peak["weights"] + sizing.at_peak["optimizer_state"]
        return max((self.room - fixed) * setup.batch // max(sizing.peak_bytes - fixed, 1), 0)

    def largest_batch(self, setup: Setup) -> int:
        """One that fits while the next does not. Memory is nearly linear, so few are tried."""
        low, high = 0, None if self.fits(setup) else min(self.batch_ceiling(setup) + 1, setup.batch)
        sizing = self.size(setup)
        earlier = 0, sizing.largest["weights"] + sizing.largest["optimizer_state"]
        batch = setup.batch
        while True:
            reserved = self.size(replace(setup, batch=batch)).reserved_bytes
            if reserved <= self.room:
                low = batch
            else:
                high = min(batch, high or batch)
            if high == low + 1:
                return low
            slope = (reserved - earlier[1]) / (batch - earlier[0])
            guess = batch + int((self.room - reserved) // slope) if slope > 0 else 4 * batch
            if high and not low <= guess <= high:
                guess = (low + high) // 2
            earlier = batch, reserved
            batch = max(min(guess, high - 1) if high else guess, low + 1)

    @contextmanager
    def _refusing_failures(self) -> Iterator[None]:
        """A model's own code can fail in any way on a config or a size that it does not take."""
        try:
            yield
        except PlannerError:
            raise
        except Exception as error:
            cause = f"its code raised {type(error).__name__}: {error}".partition("\n")[0]
            if isinstance(error, NeedsDataError):
                cause = f"its operator {error} has a result whose size depends on real data"
            raise InputError(f"fit cannot model {self.architecture.name}: {cause}") from None
