"""Strategies that users write in Python."""

import importlib
import importlib.util
import inspect
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import numpy as np

from planner.core.columns import Column, column
from planner.core.errors import (
    BudgetError,
    InputError,
    InvalidPlanError,
    NotApplicableError,
    quote,
    suggest,
)
from planner.core.lifetimes import Lifetimes
from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.core.units import MAX_BYTES
from planner.strategies.options import Options
from planner.strategies.placement.pack import pack_schedule
from planner.strategies.recompute.floor import target_bytes
from planner.strategies.strategy import Planned, Request, Strategy

Returns = Literal["offsets", "schedule"]
Function = Callable[..., Any]
RETURNS_ATTRIBUTE = "_planner_returns"  # set by the decorator


def as_strategy(name: str, function: Function) -> Strategy:
    returns = getattr(function, RETURNS_ATTRIBUTE, None)
    role: Any = "recompute" if returns == "schedule" else "placement"
    summary = (inspect.getdoc(function) or "Your own strategy.").splitlines()[0]
    return Strategy(name, role, summary, _Runner(function, returns), built_in=False)


def from_file(path: str, name: str) -> Strategy:
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(f"{path}: no such file")
    module_name = f"planner_strategy_{sha256(file.read_bytes()).hexdigest()[:16]}"
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, file)
        assert spec and spec.loader
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        try:
            with redirect_stdout(sys.stderr):
                spec.loader.exec_module(module)
        except (Exception, SystemExit) as error:
            del sys.modules[module_name]
            raise InputError(f"{path} cannot be imported: {describe_crash(error)}") from None
    functions = {k: v for k, v in vars(sys.modules[module_name]).items() if callable(v)}
    if name not in functions:
        raise InputError(f"{path} has no function {quote(name)}; {suggest(name, functions)}")
    return as_strategy(name, functions[name])


def describe_crash(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f" at {Path(frame.filename).name}:{frame.lineno}"
    return f"{type(error).__name__}: {error}" + ("" if isinstance(error, SyntaxError) else where)


@dataclass(frozen=True)
class _Runner:
    function: Function
    returns: Returns | None

    def __call__(self, request: Request, options: Options) -> Planned:
        if request.separate_streams and self.returns != "schedule":
            raise NotApplicableError("only our own packers keep streams apart")
        lifetimes = Lifetimes(request.trace, request.alignment)
        wanted = inspect.signature(self.function).parameters
        # Offered by name, so that a function asks only for what it uses.
        offers: dict[str, Callable[[], Any]] = {
            "blocks": lambda: lifetimes.blocks.select(np.arange(len(lifetimes.blocks))),  # a copy
            "alignment": lambda: request.alignment,
            "budget": lambda: target_bytes(request) if request.trace.ops else request.budget,
        }
        extras = {name: offer() for name, offer in offers.items() if name in wanted}
        try:
            with redirect_stdout(sys.stderr):  # a stray print must not spoil a report
                answer = self.function(_copy_of(request.trace), **extras)
                answer = list(answer) if isinstance(answer, Iterator) else answer
        except (NotApplicableError, BudgetError):
            raise
        except (Exception, SystemExit) as error:
            raise InvalidPlanError(f"it raised {describe_crash(error)}") from None

        if isinstance(answer, Plan):
            if answer.trace not in (None, request.trace.digest):
                raise InvalidPlanError("it returned a plan for another trace")
            if answer.alignment % request.alignment:
                raise InvalidPlanError(f"its plan is not aligned to {request.alignment}, as asked")
            if answer.transfers and request.link not in (None, answer.link_bytes_per_second):
                raise InvalidPlanError("its plan is timed for a link of another speed than asked")
            return Planned(answer)
        if isinstance(answer, Mapping):
            return Planned(_plan_from_ids(lifetimes, answer))
        numbers, trace = _whole_numbers(answer), request.trace
        could_be_schedule = self.returns != "offsets" and "blocks" not in wanted and trace.ops
        if could_be_schedule and _runs_every_op_in_order(numbers, len(trace.ops)):
            if self.returns is None and len(numbers) == len(trace.buffers):
                raise InvalidPlanError(
                    "its answer is ambiguous: it could be a schedule or each buffer's offset; "
                    'say which with @planner.strategy(NAME, returns="schedule" or "offsets")'
                )
            return Planned(pack_schedule(request, numbers).plan)
        if self.returns == "schedule":
            raise InvalidPlanError(
                "its schedule does not first run each operator in recorded order"
            )
        if "blocks" not in wanted and len(numbers) == len(trace.buffers):
            return Planned(lifetimes.plan_copies(numbers[lifetimes.buffer]))
        if len(numbers) == len(lifetimes.blocks):
            return Planned(lifetimes.plan(numbers))
        expected = f"{len(trace.buffers)} buffers or {len(lifetimes.blocks)} blocks"
        nor = ", nor a schedule in recorded order" if could_be_schedule else ""
        raise InvalidPlanError(f"its {len(numbers)} numbers are not offsets for {expected}{nor}")


def _copy_of(trace: Trace) -> Trace:
    """Whatever the function does to its trace, the verifier and other strategies see ours."""
    copy: Trace = pickle.loads(pickle.dumps(trace, pickle.HIGHEST_PROTOCOL))
    return copy


def _whole_numbers(answer: Any) -> Column:
    try:
        numbers = np.array(list(answer))
    except (TypeError, ValueError):
        numbers = np.array(None)
    if numbers.ndim != 1 or (len(numbers) and numbers.dtype.kind not in "iu"):
        raise InvalidPlanError(f"it returned {quote(answer)}, not offsets or a schedule")
    if ((numbers < 0) | (numbers > MAX_BYTES)).any():
        raise InvalidPlanError("it returned a number that is negative or too large")
    return column(numbers)


def _runs_every_op_in_order(schedule: Column, ops: int) -> bool:
    seen, first_steps = np.unique(schedule, return_index=True)
    return np.array_equal(seen, np.arange(ops)) and bool((np.diff(first_steps) > 0).all())


def _plan_from_ids(lifetimes: Lifetimes, offsets: Mapping[str, int]) -> Plan:
    """Each buffer stands where it was put, so the verifier judges the in-place ones too."""
    ids = [lifetimes.trace.buffers.ids[row] for row in lifetimes.buffer.tolist()]
    for name in ids:
        if name not in offsets:
            raise InvalidPlanError(f"it gave no offset for {quote(name)}")
    return lifetimes.plan_copies(_whole_numbers([offsets[name] for name in ids]))
