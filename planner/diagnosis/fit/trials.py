"""One model and one machine, on which any setup can be tried."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from planner.core.errors import PlannerError
from planner.core.trace import Trace
from planner.diagnosis.fit import packed_layers, scans
from planner.diagnosis.fit.configs import Architecture
from planner.diagnosis.fit.media import without_media
from planner.diagnosis.fit.models import Model
from planner.diagnosis.fit.outlines import Outline, outline_of
from planner.diagnosis.fit.setups import Machine, Setup, cannot_model
from planner.diagnosis.fit.sizing import Run, Sizing, run_of, size_up
from planner.diagnosis.fit.steps import Step
from planner.pytorch_internals import fake
from planner.recording.pytorch.brief import BriefRecorder
from planner.recording.pytorch.fake.layouts import NeedsDataError
from planner.recording.pytorch.operators import Arguments, Keywords, Operator
from planner.recording.pytorch.tape import Tape

_MOST_CALLS = 400_000
_NOTABLE_SHARE = 0.01  # of the weights
_STATE = ("weights", "gradients", "optimizer_state")


class _Recorder(BriefRecorder):  # type: ignore[no-untyped-call]
    def __init__(self) -> None:
        super().__init__()
        self.ran: set[nn.Module] = set()

    def after_module(self, module: nn.Module, *_: Any) -> None:
        super().after_module(module)
        self.ran.add(module)

    def intercept(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        if len(self.log.calls) > _MOST_CALLS:
            raise cannot_model(f"a step of more than {_MOST_CALLS:,} operators")
        return super().intercept(operator, args, kwargs)


def _idle_parts(module: nn.Module, ran: set[nn.Module], least: float) -> Iterator[str]:
    """The outermost parts of some size in which nothing ran, such as an encoder with no input."""
    for name, part in module.named_children():
        if isinstance(part, nn.ModuleList) or not any(part.children()):
            continue
        if not ran.isdisjoint(part.modules()):
            yield from _idle_parts(part, ran, least)
        elif sum(weight.numel() for weight in part.parameters()) >= least:
            yield name


class Trial(NamedTuple):
    run: Run
    sizing: Sizing
    outline: Outline | None  # where checkpoints are offloaded


class Trials:
    """Use it only on the fake GPU."""

    def __init__(self, architecture: Architecture, machine: Machine) -> None:
        self.architecture, self.machine, self.room = architecture, machine, machine.room
        self.model = Model(architecture, machine.card)
        self.tried: dict[Setup, Trial] = {}
        self._ran: set[nn.Module] = set()

    def prepare(self, setup: Setup) -> None:
        with self.refusing_failures(setup):
            self.model.prepare(setup)

    def checkpointed(self, setup: Setup) -> Setup:
        """With checkpointing, if it applies."""
        applies = self.model.module.supports_gradient_checkpointing and not setup.inference
        return replace(setup, checkpointing=True) if applies else setup

    def has_linear_layers(self) -> bool:
        layers = self.model.module.base_model.modules()
        return any(isinstance(layer, packed_layers.LINEAR_LAYERS) for layer in layers)

    def idle_parts(self) -> list[str]:
        """In the last trial."""
        module = self.model.module
        least = _NOTABLE_SHARE * sum(weight.numel() for weight in module.parameters())
        return list(_idle_parts(module, self._ran, least))

    def trial(self, setup: Setup) -> Trial:
        if setup not in self.tried:
            self.prepare(setup)
            recorder = _Recorder()
            quickly = fake.views_unwatched() if setup.ranks == 1 else nullcontext()
            with self.refusing_failures(setup), quickly, scans.in_few_turns(self.model.module):
                step = Step(self.model, setup)
                recorder.count(step.resident())
                with recorder.recording():
                    step.run()
            blocks, costs = recorder.blocks_and_costs(self.machine.card)
            run = run_of(blocks, recorder.offloaded() if setup.offload else [], setup)
            outline = outline_of(recorder.log, self.machine.card) if setup.offload else None
            self.tried[setup] = Trial(run, size_up(run, costs, setup, self.machine), outline)
            self._ran = recorder.ran
        return self.tried[setup]

    def size(self, setup: Setup) -> Sizing:
        return self.trial(setup).sizing

    def fits(self, setup: Setup) -> bool:
        sizing = self.size(setup)
        return sizing.reserved_bytes <= self.room and self.machine.has_host_room(sizing.host_bytes)

    def state_bytes(self, setup: Setup) -> int:
        """What no smaller batch or shorter text does without."""
        return sum(map(self.size(setup).largest.__getitem__, _STATE))

    def trace(self, setup: Setup) -> Trace:
        """A steady step, in full."""
        self.prepare(setup)
        with self.refusing_failures(setup), scans.in_few_turns(self.model.module):
            step = Step(self.model, setup)
            step.skip_to_second_step()
            with Tape(self.architecture.name, device="cuda", gpu=self.machine.card.name) as tape:
                step.run()
        return tape.trace

    @contextmanager
    def refusing_failures(self, setup: Setup) -> Iterator[None]:
        """A model's own code can fail in any way on a config or a size that it does not take."""
        try:
            yield
        except (PlannerError, MemoryError, OSError, ImportError):
            raise  # the last three are this machine's doing, and are reported as that
        except Exception as error:
            if "can't allocate memory" in str(error):
                raise MemoryError from None
            cause = f"its code raised {type(error).__name__}: {error}".partition("\n")[0]
            if isinstance(error, NeedsDataError):
                cause = f"its operator {error} has a result whose size depends on real data"
            if self.model.media.inputs and self.architecture.reads_texts:
                raise without_media(self.architecture, setup, cause) from None
            raise cannot_model(f"{self.architecture.name}: {cause}") from None
