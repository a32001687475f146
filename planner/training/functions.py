"""A planned function or method: how it is compiled, and the figures of its latest step."""

import functools
import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from planner.core.errors import InputError
from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.core.units import format_bytes
from planner.pytorch_internals import compiler, eager
from planner.training.blocks import Blocks
from planner.training.runtime.calls import Call, Caller
from planner.training.runtime.graphs import Backend
from planner.training.runtime.logits import Heads, eager_mode
from planner.training.runtime.optimizers import watch_optimizers
from planner.training.runtime.residents import reachable
from planner.training.runtime.session import Session

FIGURES = (
    "trace",
    "plan",
    "peak_bytes",
    "plain_peak_bytes",
    "budget_bytes",
    "overhead",
    "is_split",
)


class Planner:
    """All the ways into one planned model. Its figures are those of the latest training step."""

    def __init__(self, session: Session, options: dict[str, Any]) -> None:
        self.session, options = session, dict(options)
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
        self.compile = functools.partial(
            torch.compile, backend=Backend(inner), options=for_dynamo or None, **options
        )
        self.caller = Caller(session, eager_mode(inner))
        self.blocks = Blocks(self.caller, self.compile)
        self._ways_in = 0  # that are running, one inside another
        watch_optimizers(session)

    def run(
        self,
        function: Callable[..., Any],
        whole: Callable[..., Any] | None,
        args: Any,
        kwargs: Any,
        compiles: bool = True,
    ) -> Any:
        """`whole` is the function compiled, or None for one that is only a way to the blocks."""
        blocks, session = self.blocks, self.session

        def work(call: Call) -> Any:
            if call.session is not session and not session.modules:
                session.survey()
            session.has_trained |= torch.is_grad_enabled()
            blocks.find()
            was_compiled = call.is_compiled
            call.is_compiled &= compiles
            by_block = bool(blocks) and session.compiles_by_block(
                blocks.depth, _length_of(args, kwargs)
            )
            self._ways_in += 1
            try:
                if whole is None or by_block or not call.is_compiled or session.streamer.hosted:
                    blocks.install()
                    return function(*args, **kwargs)
                blocks.remove()
                with eager.without_function_mode(Heads):
                    return whole(*args, **kwargs)
            finally:
                call.is_compiled, self._ways_in = was_compiled, self._ways_in - 1
                if self._ways_in:  # the code around this may still go to the blocks by itself
                    blocks.install()
                call.step.cleanups.append(self._remove_blocks)

        return self.caller.call(work, (args, kwargs))

    def _remove_blocks(self) -> None:
        if not self._ways_in:
            self.blocks.remove()

    @property
    def trace(self) -> Trace | None:
        return outcome.shown.step.trace if (outcome := self.session.outcome) else None

    @property
    def plan(self) -> Plan | None:
        return outcome.shown.plan if (outcome := self.session.outcome) else None

    @property
    def peak_bytes(self) -> int | None:
        return outcome.peak_bytes if (outcome := self.session.outcome) else None

    @property
    def plain_peak_bytes(self) -> int | None:
        return outcome.plain[0] if (outcome := self.session.outcome) else None

    @property
    def budget_bytes(self) -> int | None:
        return outcome.budget if (outcome := self.session.outcome) else None

    @property
    def overhead(self) -> float | None:
        outcome = self.session.outcome
        return max(outcome.shown.cost / max(outcome.plain[1], 1) - 1, 0) if outcome else None

    @property
    def is_split(self) -> bool:
        return self.session.is_split

    def __repr__(self) -> str:
        if self.session.outcome is None:
            return "<planned by planner.compile at its first training call>"
        return (
            f"<planned peak {format_bytes(self.peak_bytes or 0)} of "
            f"{format_bytes(self.plain_peak_bytes or 0)}, overhead {self.overhead:.1%}"
            f"{', split' if self.is_split else ''}>"
        )


def _length_of(args: Any, kwargs: Any) -> int:
    """Of the longest text among the arguments, as tokens or as their vectors."""
    tensors = (value for value in reachable(args, kwargs) if isinstance(value, torch.Tensor))
    texts = (t for t in tensors if t.dim() == 3 or (t.dim() == 2 and not t.is_floating_point()))
    return max((text.shape[1] for text in texts), default=0)


class PlannedFunction:
    """Call it as you would the function."""

    def __init__(self, function: Callable[..., Any], planner: Planner) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self._planner, self._whole = function, planner, planner.compile(function)
        planner.session.roots = function

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._planner.run(self.function, self._whole, args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name not in FIGURES:
            raise AttributeError(name)
        return getattr(self._planner, name)

    def __repr__(self) -> str:
        return repr(self._planner)
