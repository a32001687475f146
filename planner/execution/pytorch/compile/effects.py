"""What one statement of generated code does, found by running it on fake tensors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from planner.core import aten
from planner.execution.pytorch.compile import workspaces
from planner.pytorch_internals.compiler import ITEM
from planner.pytorch_internals.dispatch import DispatchMode, OpOverload, storage_key
from planner.recording.pytorch.operators import describe, tensors_in

_KERNEL_HEAD = re.compile(r"(void\s+kernel|def \w+)\(([^)]*)\)")
# Checkpointing wraps a random operator in these, which take it as this argument.
_WRAPPED_RANDOM = {"run_and_save_rng_state": 0, "run_with_rng_state": 1}


@dataclass
class Effects:
    """What one statement did."""

    name: str = ""
    is_kernel_call: bool = False
    computes: bool = False
    written: list[torch.Tensor] = field(default_factory=list)
    moved_bytes: int = 0
    flops: int = 0
    once: bool = False
    random: bool = False
    probes: list[workspaces.Probe] = field(default_factory=list)

    def note(self, name: str, tensors: Sequence[torch.Tensor]) -> None:
        self.name, self.computes = name, True
        self.moved_bytes += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)


class Listener(DispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self) -> None:
        super().__init__()
        self.effects = Effects()
        self.read_only: set[int] = set()  # the storages of the inputs that the graph never writes

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, effects = kwargs or {}, self.effects
        if function is ITEM and (args[0].is_floating_point() or effects.is_kernel_call):
            return 1  # no size can depend on it
        result = function(*args, **kwargs)
        if not isinstance(function, OpOverload):
            if (at := _WRAPPED_RANDOM.get(function.__name__)) is not None:
                effects.random = at == 0
                effects.probes.append(workspaces.Probe.of(args[at], args[at + 1 :], kwargs))
            else:
                effects.once = True
            effects.note(function.__name__, tensors_in([*args, result]))
            return result
        operator = describe(function)
        if operator.is_view or operator.is_bookkeeping or operator.name.startswith("sym_"):
            return result
        inputs, outputs = tensors_in(args), tensors_in([result])
        effects.note(operator.name, inputs + outputs)
        effects.written += operator.written(args, kwargs)
        effects.random |= operator.is_random(args, kwargs)
        shapes = [[tensor.shape for tensor in tensors] for tensors in (inputs, outputs)]
        transposed = bool(operator.argument("transposed", args, kwargs))
        effects.flops += aten.flops(operator.name, shapes[0], shapes[1], transposed)
        if function.namespace == "planner":
            # The split head has one product, and one more for each gradient.
            products = 1 + sum(output.numel() > 0 for output in outputs[1:3])
            effects.flops += products * 2 * len(inputs[0]) * inputs[1].numel()
        # Another library's operator may draw random numbers or keep state without saying so.
        known = function.namespace in ("aten", "prims", "mkl", "mkldnn", "inductor", "planner")
        effects.once |= not known or operator.argument("generator", args, kwargs) is not None
        if known:
            effects.probes.append(workspaces.Probe.of(function, args, kwargs))
        return result


class Kernel:
    """Stands in for a generated kernel, whose signature says what it writes."""

    def __init__(self, name: str, source: str, listener: Listener) -> None:
        heads = _KERNEL_HEAD.findall(source)  # helper functions come first
        own = (head for head in heads if head[0] == f"def {name}")
        keyword, parameters = next(own, heads[-1] if heads else ("", ""))
        self._name, self._listener = name, listener
        self._parameters = [text.strip() for text in parameters.split(",")]
        self._is_cpp = keyword.startswith("void")
        mutated = re.search(r"'mutated_arg_names': \[([^]]*)\]", source)
        self._mutated = mutated[1] if mutated else ""

    def __call__(self, *args: Any, **_: Any) -> None:
        effects = self._listener.effects
        effects.note(re.sub(r"_\d+$", "", self._name), tensors_in(args))
        for at, argument in enumerate(args):
            if isinstance(argument, torch.Tensor) and self._writes(at, argument):
                effects.written.append(argument)

    run = __call__

    def _writes(self, at: int, argument: torch.Tensor) -> bool:
        parameter = self._parameters[at] if at < len(self._parameters) else ""
        if self._is_cpp:
            return not parameter.startswith("const")
        if parameter.startswith(("in_out_ptr", "out_ptr")) or f"'{parameter}'" in self._mutated:
            return True
        # A user's own Triton kernel does not say, so assume that it writes all that it may.
        return (
            not parameter.startswith(("in_ptr", "arg_"))
            and storage_key(argument.untyped_storage()) not in self._listener.read_only
        )
