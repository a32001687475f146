"""What `planner.compile` returns: the function or module, run through the compiler and a plan."""

import copy
import functools
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from itertools import product, starmap
from types import MethodType
from typing import Any

import torch

from planner.core.errors import InputError
from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.core.units import format_bytes
from planner.execution.pytorch.compile.calls import Call
from planner.execution.pytorch.compile.graphs import Backend, activated, active_call
from planner.execution.pytorch.compile.ledger import Ledger
from planner.execution.pytorch.compile.session import Kernels, Outcome, Restart, Session
from planner.execution.pytorch.compile.tensors import random_state, set_random_state
from planner.pytorch_internals import compiler

_SHOWN = ("trace", "plan", "peak_bytes", "plain_peak_bytes", "budget_bytes", "overhead", "is_split")


class PlannedFunction:
    """Call it as you would the function. Its figures are those of its latest training call."""

    def __init__(
        self, function: Callable[..., Any], session: Session, options: dict[str, Any]
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self._session, self.options = function, session, options
        options = dict(options)
        settings = dict(options.pop("options", None) or {})
        for_dynamo = {name: settings.pop(name) for name in ["guard_filter_fn"] if name in settings}
        backend, mode = options.pop("backend", None) or "inductor", options.pop("mode", None)
        if mode is not None and settings:
            raise InputError("give either mode or options, as for torch.compile")
        inner = compiler.backend_of(backend, mode, settings, options.get("dynamic"))
        if compiler.turn_off(inner, "triton.cudagraphs"):
            warnings.warn("planner.compile runs the kernels without CUDA graphs", stacklevel=4)
        for setting in ("cpp_wrapper", "fx_wrapper", "memory_planning", "allow_buffer_reuse"):
            compiler.turn_off(inner, setting)
        session.uses_inductor = compiler.is_inductor(inner)
        self._compiled = {
            kernels: torch.compile(
                function, backend=Backend(inner, kernels), options=for_dynamo or None, **options
            )
            for kernels in starmap(Kernels, product((False, True), repeat=2))
        }
        self.owner: Any = None  # the module that stands for the one whose method this is

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        if active_call() or not torch.is_grad_enabled():  # part of a larger call, or inference
            return self._compiled[Kernels()](*args, **kwargs)
        session.roots = self.owner, self.function
        start = session.start(args, kwargs)
        devices = {torch.device("cpu"), start.device} if session.may_restart else ()
        states = {device: random_state(device).numpy().copy() for device in devices}
        while True:
            with suppress(Restart):
                return self._run(Call(session, start, Ledger(start.device)), args, kwargs)
            for device, state in states.items():
                set_random_state(torch.from_numpy(state), device)

    def _run(self, call: Call, args: Any, kwargs: Any) -> Any:
        kernels = self._session.kernels
        with activated(call), compiler.whole_graphs() if kernels.splitting else nullcontext():
            result = self._compiled[kernels](*args, **kwargs)
            call = active_call() or call
        call.finish(result)
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        if self._session.outcome is None:
            return "<planned by planner.compile at its first training call>"
        return (
            f"<planned peak {format_bytes(self.peak_bytes or 0)} of "
            f"{format_bytes(self.plain_peak_bytes or 0)}, overhead {self.overhead:.1%}"
            f"{', split' if self.is_split else ''}>"
        )

    @property
    def _outcome(self) -> Outcome | None:
        return self._session.outcome

    @property
    def trace(self) -> Trace | None:
        return self._outcome.solution.call.trace if self._outcome else None

    @property
    def plan(self) -> Plan | None:
        return self._outcome.solution.plan if self._outcome else None

    @property
    def peak_bytes(self) -> int | None:
        return self._outcome.room.held + self._outcome.solution.needed if self._outcome else None

    @property
    def plain_peak_bytes(self) -> int | None:
        return self._outcome.plain_bytes if self._outcome else None

    @property
    def budget_bytes(self) -> int | None:
        return self._outcome.room.budget if self._outcome else None

    @property
    def overhead(self) -> float | None:
        return self._outcome.overhead if self._outcome else None

    @property
    def is_split(self) -> bool:
        trace = self.trace
        return trace is not None and any(map(_is_split, trace.ops.names))


def _is_split(step: str) -> bool:
    return step.startswith(("planner::split_head", "split conv"))


class _Method:
    """A method that stays apart from the attributes, which the two modules share."""

    def __init__(self, original: Any, replacement: Any) -> None:
        self._original, self._replacement = original, replacement

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self._original if instance is None else self._replacement

    def __set__(self, instance: Any, replacement: Any) -> None:
        self._replacement = replacement  # as Accelerate does, to add autocast


def planned_module(
    model: torch.nn.Module, plan: Callable[[Callable[..., Any]], PlannedFunction]
) -> torch.nn.Module:
    """A second module of the same class, on the same attributes, whose forward pass is planned.

    So `state_dict`, `isinstance` and signatures are the plain model's, and that is left as it was.
    """
    kind: Any = type(model)
    # Lightning calls this in place of `forward`.
    name = "training_step" if hasattr(kind, "training_step") else "forward"
    planned = plan(getattr(model, name))

    @functools.wraps(getattr(model, name))
    def method(*args: Any, **kwargs: Any) -> Any:
        return planned(*args, **kwargs)

    def get_attribute(self: Any, attribute: str) -> Any:
        try:
            return kind.__getattr__(self, attribute)
        except AttributeError:
            if attribute in _SHOWN:
                return getattr(planned, attribute)
            raise

    def refuse_replica(self: Any) -> None:
        raise InputError(
            "planner.compile does not support DataParallel; use DistributedDataParallel"
        )

    members = {
        name: _Method(getattr(kind, name), method),
        "__getattr__": get_attribute,
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__deepcopy__": lambda self, memo: planned_module(copy.deepcopy(model, memo), plan),
        "__reduce_ex__": lambda self, protocol: (copy.copy, (model,)),
        "__planned__": (model, planned),
        "_replicate_for_data_parallel": refuse_replica,
    }
    twin: torch.nn.Module = object.__new__(type(kind)(kind.__name__, (kind,), members))
    object.__setattr__(twin, "__dict__", model.__dict__)
    planned.owner = twin
    return twin
