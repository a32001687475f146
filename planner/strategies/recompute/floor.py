"""The memory that no amount of recomputation can save."""

from typing import NamedTuple

from planner._native.recompute import Scheduler
from planner.core.errors import quote
from planner.core.units import format_bytes
from planner.passes.splitting import splittable
from planner.strategies.reuse import once
from planner.strategies.strategy import Request


class Floor(NamedTuple):
    bytes: int
    op: int  # the operator during which that much is held; their count means at the finish


def size_unit(request: Request) -> int:
    """What sizes are rounded to before they count against the budget."""
    return request.alignment if request.budget_on == "arena" else 1


def scheduler_for(request: Request) -> Scheduler:
    return Scheduler(request.trace, size_unit(request))


def memory_floor(request: Request) -> Floor:
    """No plan in the recorded order without transfers is smaller: it holds the sources, one
    operator's operands, and what cannot be remade.
    """
    return Floor(*scheduler_for(request).floor())


def operand_floor(request: Request, host_sources: bool = False) -> Floor:
    """No plan that keeps its sources on the device is smaller: it holds those and one operator's
    operands. With `host_sources`, no plan of any kind is.
    """
    return Floor(*scheduler_for(request).operand_floor(host_sources))


def target_bytes(request: Request) -> int:
    """The budget; without one, halfway between the least reached and no recomputation."""
    if request.budget is not None:
        return request.budget
    least = once(request, "least reached", lambda: scheduler_for(request).least_reached())
    return (least + request.trace.lower_bound_bytes(size_unit(request))) // 2


def moment(request: Request, op: int) -> str:
    ops = request.trace.ops
    if op >= len(ops):
        return "the finish"
    module = f" in {quote(ops.module[op], 200)}" if ops.module.get(op) else ""
    line = f", from {quote(ops.line[op], 200)}" if ops.line.get(op) else ""
    return f"operator {op} ({quote(ops.names[op])}{module}{line})"


def explain_miss(request: Request, reorders: bool = False) -> str:
    """Whether a budget that was not met is proved impossible, and for which plans."""
    floor, on_device, general = memory_floor(request), operand_floor(request), _least(request)
    plans, unless = "every plan in the recorded order without offloading", ""
    if reorders or on_device.bytes >= floor.bytes:
        floor, plans, unless = on_device, "every plan", ", unless sources live on the host"
    if (reorders and request.link) or general.bytes >= floor.bytes:
        floor, plans, unless = general, "every plan", ""
    least = format_bytes(floor.bytes)
    if target_bytes(request) >= floor.bytes:
        return f"a plan that fits was not found, but one may exist (the floor is {least})"
    verdict = f"proved impossible: {plans} holds at least {least} at {moment(request, floor.op)}"
    return verdict + unless + _what_lowers(request, floor, general)


def _least(request: Request) -> Floor:
    """The floor of every plan. The host can take no more of the sources than its budget."""
    floor = operand_floor(request, host_sources=True)
    if request.host_budget is None:
        return floor
    on_device, unit = operand_floor(request), size_unit(request)
    rounding = int((-request.trace.buffers.size % unit)[request.trace.producer < 0].sum())
    return max(floor, on_device._replace(bytes=on_device.bytes - request.host_budget - rounding))


def _what_lowers(request: Request, floor: Floor, general: Floor) -> str:
    if floor.op in once(request, "splittable", lambda: splittable(request.trace)):
        return "; --pass split runs that operator in parts, which lowers this floor"
    if general.bytes <= target_bytes(request):
        return "; -s joint, which also reorders and with --link offloads, may go lower"
    return ""
