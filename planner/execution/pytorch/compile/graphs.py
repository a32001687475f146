"""The back end that Dynamo calls, and what runs in place of each graph that it compiles."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from planner.core.errors import InputError
from planner.execution.pytorch.compile import head
from planner.execution.pytorch.compile.calls import Call, Visit
from planner.execution.pytorch.compile.holdings import main_device
from planner.execution.pytorch.compile.program import Program
from planner.execution.pytorch.compile.repeating import build_program
from planner.execution.pytorch.compile.session import Kernels
from planner.formats.loading import collector_paused
from planner.pytorch_internals import compiler
from planner.recording.pytorch.operators import tensors_in

_LARGER = 1.125  # a plan for inputs this much larger serves, so few lengths are ever planned for
_MOST_PROGRAMS = 64

_active = threading.local()


def active_call() -> Call | None:
    return getattr(_active, "call", None)


@contextmanager
def activated(call: Call) -> Iterator[None]:
    _active.call = call
    try:
        with call.ledger:
            yield
    finally:
        _active.call = None


@dataclass(frozen=True, eq=True)
class Backend:
    """Compiled kernels do not depend on the budget, so equal back ends share Dynamo's cache."""

    inner: compiler.Backend
    kernels: Kernels
    __name__ = "planner"

    def __hash__(self) -> int:
        return hash(self.kernels)

    def __call__(self, module: GraphModule, examples: list[Any]) -> Callable[..., Any]:
        may_be_all = not compiler.ends_at_break(module)

        def compile_graph(loss: head.Loss | None) -> Callable[..., Any]:
            def replace(compiled: compiler.Compiled) -> tuple[compiler.Boxed, compiler.Boxed]:
                graph = _Graph(compiled, loss, may_be_all)
                return compiled.forward.aligning(graph.forward), graph.backward

            with compiler.loops_ungrouped() if self.kernels.last_resort else nullcontext():
                return compiler.compile_and_replace(self.inner, module, examples, replace)

        if not self.kernels.splitting:
            return compile_graph(head.find_loss(module))
        restore_logits = head.split(module, compiler.is_inductor(self.inner), _on_logits_used)
        return restore_logits(compile_graph(None))


def _on_logits_used() -> Callable[[], None]:
    call = active_call()
    return call.on_logits_used if call else lambda: None


class _Graph:
    def __init__(
        self, compiled: compiler.Compiled, loss: head.Loss | None, may_be_all: bool
    ) -> None:
        self._compiled, self._loss, self._may_be_all = compiled, loss, may_be_all
        self._programs: dict[tuple[torch.device, tuple[int, ...]], Program] = {}
        examples = compiled.forward.examples.values()
        self._varying = [at for at, example in enumerate(examples) if _has_symbols(example)]

    def forward(self, args: list[Any]) -> Sequence[Any]:
        call = active_call()
        if call is None or (call.finished and not self._compiled.backward):
            return self._compiled.forward.run(args)
        with compiler.running_kernels():
            if call.finished or (not call.visits and self._is_on_other_device(call, args)):
                # A backward pass has run inside the call, or its tensors were out of our reach.
                start = call.session.start(args)
                call.ledger.open(start.device)
                call = _active.call = Call(call.session, start, call.ledger)
            program = self._program(args, call)
            visit, results = call.enter(program, args, self._logits_bytes(call), self._may_be_all)
            # Autograd saves this in place of each tensor, and gives it to the backward pass.
            token = torch.empty(0, device="cpu")
            token.untyped_storage().visit = visit  # type: ignore[attr-defined]
        return [token if result is ... else result for result in results]

    def backward(self, args: list[Any]) -> Sequence[Any]:
        code, saved = self._compiled.backward, self._compiled.saved
        assert code
        tokens = tensors_in(args[:saved])[:1]
        visit: Visit | None = (
            getattr(tokens[0].untyped_storage(), "visit", None) if tokens else None
        )
        if visit is None:
            if tokens and not any(tensor.numel() for tensor in tensors_in(args[:saved])):
                raise InputError(
                    "a hook on saved tensors, such as save_on_cpu, has replaced what "
                    "planner.compile saved. Give it link= to offload instead"
                )
            return code.run(args)

        def run(args: list[Any]) -> Sequence[Any]:
            tangents = args[saved:]
            args.clear()
            return visit.backward(tangents)

        with compiler.running_kernels():
            return code.aligning(run)(args)

    def _is_on_other_device(self, call: Call, args: Sequence[Any]) -> bool:
        return call.start.device.type == "cpu" and main_device(tensors_in(args)).type != "cpu"

    def _logits_bytes(self, call: Call) -> int:
        if self._loss is None or not (self._loss.has_head or call.session.loss_is_apart):
            return 0
        return self._loss.logits_bytes

    def _program(self, args: Sequence[Any], call: Call) -> Program:
        device, planned = call.start.device, call.session.planned
        sizes = tuple(
            size
            for at in self._varying
            for size in (args[at].shape if isinstance(args[at], torch.Tensor) else [args[at]])
        )
        key = device, sizes
        if self._programs.get(key) not in planned:
            known = (other for other, program in self._programs.items() if program in planned)
            larger = (other for other in known if other[0] == device and _is_near(sizes, other[1]))
            key = min(larger, key=lambda k: k[1], default=key)
        if key not in self._programs:
            if len(self._programs) >= _MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            with collector_paused(), compiler.without_modes():
                rereading = call.session.kernels.last_resort
                self._programs[key] = build_program(self._compiled, args, device, rereading)
        return self._programs[key]


def _has_symbols(example: Any) -> bool:
    sizes = example.shape if isinstance(example, torch.Tensor) else [example]
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _is_near(sizes: Sequence[int], planned: Sequence[int]) -> bool:
    pairs = zip(sizes, planned, strict=True)
    return all(size == other or size <= other <= size * _LARGER for size, other in pairs)
