"""`torch.compile` with a budget in bytes. docs/compile.md says how it works."""

from collections.abc import Callable
from functools import partial
from typing import Any

from planner.core.budget import Budget, BudgetLike
from planner.core.errors import InputError, import_extra, quote
from planner.core.units import parse_bytes
from planner.strategies.solving import parse_link


def compile(
    model: Any = None,
    /,
    budget: BudgetLike = "auto",
    *,
    optimizer: Any = None,
    link: int | str | None = None,
    host_budget: int | str | None = None,
    split: bool | None = None,
    **options: Any,
) -> Any:
    """Compile a module or function so that its forward and backward pass keep to `budget`.

    `budget` is bytes, a share of the peak under `torch.compile` such as "50%", or "auto" for what
    the device has. It includes the weights and whatever else is held when a call starts.
    `optimizer`, an instance or a class, adds the state that it has yet to make. `link` and
    `host_budget` allow offloading. `split` forces or forbids splitting a loss head. Other keywords
    go to `torch.compile`. A call that cannot keep to the budget raises BudgetError.
    """
    torch = import_extra("torch", "torch")
    from planner.execution.pytorch.compile.planning import Link
    from planner.execution.pytorch.compile.session import Session
    from planner.execution.pytorch.compile.wrappers import PlannedFunction, planned_module

    is_auto = isinstance(budget, str) and budget.strip().lower() == "auto"
    limit = None if is_auto else Budget.parse(budget)
    if host_budget is not None and link is None:
        raise InputError("host_budget limits offloading, which needs link, such as link='25GB/s'")
    speeds = Link(
        None if link is None else parse_link(link),
        None if host_budget is None else parse_bytes(host_budget),
    )
    kind = optimizer if isinstance(optimizer, type) else type(optimizer)
    if optimizer is not None and not issubclass(kind, torch.optim.Optimizer):
        raise InputError(
            f"optimizer must be a torch.optim.Optimizer or its class, not {quote(optimizer)}"
        )
    if model is None:
        given = {"optimizer": optimizer, "link": link, "host_budget": host_budget, "split": split}
        return partial(compile, budget=budget, **given, **options)
    if not callable(model):
        raise InputError(f"compile takes a module or a function, not {type(model).__name__}")
    if options.get("disable"):
        return model

    def plan(function: Callable[..., Any]) -> PlannedFunction:
        return PlannedFunction(function, Session(limit, optimizer, speeds, split), options)

    if isinstance(model, PlannedFunction):
        return plan(model.function)
    if isinstance(model, torch.nn.Module):
        return planned_module(getattr(type(model), "__planned__", [model])[0], plan)
    return plan(model)
