"""`torch.compile` with a budget in bytes. docs/compile.md says how it works."""

from functools import partial
from typing import Any

from planner.core.budget import Budget, BudgetLike
from planner.core.errors import InputError, import_extra, quote
from planner.core.units import parse_bytes
from planner.strategies.solving import parse_link

_TRIED = (2, 11), (2, 14)  # the oldest and newest PyTorch whose generated code has been read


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
    """Compile a module or function so that a training run keeps to `budget`.

    `budget` is bytes, a share of the peak under `torch.compile` such as "50%", or "auto" for what
    the device has. It includes the weights and whatever else is held. `optimizer`, an instance, a
    list of them or a class, adds the state that it has yet to make. `link`, a speed or "auto", and
    `host_budget` allow the use of the host's memory. `split` forces or forbids running a head in
    parts. Other keywords go to `torch.compile`. A step that cannot keep to the budget raises
    BudgetError.
    """
    torch = import_extra("torch", "torch")
    _check_version(torch.__version__)
    from planner.training.functions import PlannedFunction, Planner
    from planner.training.modules import planned_module
    from planner.training.runtime.session import Session

    limit = None if _is_auto(budget) else Budget.parse(budget)
    if host_budget is not None and link is None:
        raise InputError("host_budget limits offloading, which needs link, such as link='25GB/s'")
    speed = None if link is None else "auto" if _is_auto(link) else parse_link(link)
    host_limit = None if host_budget is None else parse_bytes(host_budget)
    listed = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers = [each for each in listed if each is not None]
    for each in optimizers:
        if not issubclass(each if isinstance(each, type) else type(each), torch.optim.Optimizer):
            raise InputError(
                f"optimizer must be a torch.optim.Optimizer or its class, not {quote(each)}"
            )
    if model is None:
        given = {"optimizer": optimizer, "link": link, "host_budget": host_budget, "split": split}
        return partial(compile, budget=budget, **given, **options)
    if not callable(model):
        raise InputError(f"compile takes a module or a function, not {type(model).__name__}")
    if options.get("disable"):
        return model

    def new_planner(optimizers: list[Any]) -> Planner:
        return Planner(Session(limit, optimizers, speed, host_limit, split), options)

    if isinstance(model, torch.nn.Module):
        # An instance does not step a copy's weights, and its state must be free to go.
        for_copy = partial(new_planner, [each for each in optimizers if isinstance(each, type)])
        plain = getattr(type(model), "__planned__", model)
        return planned_module(plain, new_planner(optimizers), for_copy)
    function = model.function if isinstance(model, PlannedFunction) else model
    return PlannedFunction(function, new_planner(optimizers))


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def _check_version(version: str) -> None:
    if not _TRIED[0] <= tuple(map(int, version.split(".")[:2])) <= _TRIED[1]:
        oldest, newest = ("{}.{}".format(*release) for release in _TRIED)
        raise InputError(
            f"planner.compile reads the code that PyTorch generates, and knows that of {oldest} to "
            f"{newest}, not of {version}: run pip install 'torch=={newest}.*'"
        )
