"""What one statement of generated code does, found by running it on fake tensors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from planner.core import aten
from planner.core.cards import Card
from planner.core.costs import fused_kernel_ns
from planner.pytorch_internals.compiler import ITEM
from planner.pytorch_internals.dispatch import DispatchMode, OpOverload
from planner.recording.pytorch.estimates import operator_costs
from planner.recording.pytorch.operators import describe, tensors_in
from planner.training.inductor.loop_costs import loop_costs, loop_probes, quantized_product
from planner.training.inductor.workspaces import Probe, needs_probe
from planner.training.step.program import LoopCosts
from planner.training.tensors import key_of

_KERNEL_HEAD = re.compile(r"(void\s+kernel|def \w+)\(([^)]*)\)")
# Checkpointing wraps a random operator in these, which take it as this argument.
_WRAPPED_RANDOM = {"run_and_save_rng_state": 0, "run_with_rng_state": 1}
_PYTORCHS = ("aten", "prims", "mkl", "mkldnn", "inductor")
IN_PARTS = "planner::in_parts"


@dataclass
class Effects:
    """What one statement did."""

    name: str = ""
    is_kernel_call: bool = False
    computes: bool = False
    written: list[torch.Tensor] = field(default_factory=list)
    cost: int = 0
    flops: int = 0
    workspace: int = 0
    once: bool = False
    random: bool = False
    loop: LoopCosts | None = None
    tuned: Any = None
    probes: list[Probe] = field(default_factory=list)

    def note_fused(self, name: str, tensors: Sequence[torch.Tensor], card: Card) -> None:
        moved = sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)
        self.name, self.computes = name, True
        self.cost += fused_kernel_ns(moved, 0, card)


class Listener(DispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card, self.effects = card, Effects()
        self.read_only: set[int] = set()  # the storages of the inputs that the graph never writes
        # The storages that Inductor's scheduler says that the next kernel writes.
        self.scheduled_writes: set[int] | None = None

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, effects = kwargs or {}, self.effects
        if function is ITEM and (args[0].is_floating_point() or effects.is_kernel_call):
            return 1  # no size can depend on it
        result = function(*args, **kwargs)
        if not isinstance(function, OpOverload):
            if (at := _WRAPPED_RANDOM.get(function.__name__)) is None:
                effects.once = True
                effects.note_fused(function.__name__, tensors_in([*args, result]), self.card)
            else:
                self._note(args[at], args[at + 1 :], kwargs, result if at else result[1])
                effects.random = at == 0
        elif (operator := describe(function)).name == IN_PARTS:
            effects.name, effects.computes = "in parts", True
            effects.loop, effects.cost, effects.flops = loop_costs(self.card, *args)
            effects.probes += loop_probes(effects.loop, *args)
        elif not (operator.is_view or operator.is_bookkeeping or operator.name.startswith("sym_")):
            self._note(function, args, kwargs, result)
        return result

    def _note(self, function: OpOverload, args: Any, kwargs: Any, result: Any) -> None:
        operator, effects = describe(function), self.effects
        effects.name, effects.computes = operator.name, True
        cost, workspace = operator_costs(function, args, kwargs, result, self.card)
        effects.cost, effects.workspace = effects.cost + cost, max(effects.workspace, workspace)
        effects.written += operator.written(args, kwargs)
        shapes = [[t.shape for t in tensors_in(values)] for values in (args, [result])]
        transposed = bool(operator.argument("transposed", args, kwargs))
        effects.flops += aten.flops(operator.name, shapes[0], shapes[1], transposed)
        if operator.name in aten.QUANTIZED_PRODUCTS:
            flops, unpacked = quantized_product(args[0], result)
            effects.cost = max(effects.cost, fused_kernel_ns(2 * unpacked, flops, self.card))
            effects.flops, effects.workspace = flops, max(effects.workspace, unpacked)
        is_foreign = function.namespace not in _PYTORCHS
        # Libraries seldom tag what draws random numbers, so a repeat of theirs is ready for that.
        effects.random |= is_foreign or operator.is_random(args, kwargs)
        has_effects = operator.is_collective or (
            is_foreign and bool(operator.written(args, kwargs))
        )
        effects.once |= has_effects or operator.argument("generator", args, kwargs) is not None
        if not has_effects and shapes[1] and needs_probe(operator, args):
            effects.probes.append(Probe.of(function, args, kwargs, result))


class GeneratedKernel:
    """Stands in for a kernel that Inductor wrote, or for a Triton kernel of the user's."""

    def __init__(self, name: str, source: str, real: Any, listener: Listener) -> None:
        heads = _KERNEL_HEAD.findall(source)  # helper functions come first
        own = (head for head in heads if head[0] == f"def {name}")
        keyword, parameters = next(own, heads[-1] if heads else ("", ""))
        self._name, self._real, self._listener = name, real, listener
        self._parameters = [text.strip() for text in parameters.split(",")]
        self._is_cpp = keyword.startswith("void")

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        listener, effects = self._listener, self._listener.effects
        tensors = tensors_in([*args, *kwargs.values()])
        effects.note_fused(re.sub(r"_\d+$", "", self._name), tensors, listener.card)
        if hasattr(self._real, "launchers"):
            effects.tuned = self._real
        stated = listener.scheduled_writes
        effects.once |= stated is None and not self._is_cpp
        parameters = [*self._parameters, *[""] * len(args)]
        for parameter, argument in [*zip(parameters, args, strict=False), *kwargs.items()]:
            effects.written += [t for t in tensors_in([argument]) if self._writes(parameter, t)]

    run = __call__

    def _writes(self, parameter: str, argument: torch.Tensor) -> bool:
        if self._is_cpp:
            return not parameter.startswith("const")
        stated, key = self._listener.scheduled_writes, key_of(argument)
        if stated is not None and key in stated:
            return True
        # Beyond that, only a parameter that Inductor itself names as an input is taken for one.
        is_input = stated is not None and parameter.startswith(("in_ptr", "arg_"))
        return not (is_input and self._name.startswith(("triton_", "multi_"))) and (
            key not in self._listener.read_only
        )
