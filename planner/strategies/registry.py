"""Finding a strategy by the text that the user typed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import TypeVar, get_args

from planner.core.discovery import defined_in
from planner.core.errors import InputError, quote, suggest
from planner.strategies import custom
from planner.strategies.options import Options
from planner.strategies.strategy import Strategy

ENTRY_POINT_GROUP = "planner.strategies"

F = TypeVar("F", bound=custom.Function)

Asked = Iterable[str | custom.Function] | str | custom.Function

_registered: dict[str, Strategy] = {}


@dataclass(frozen=True)
class Choice:
    """A strategy with its options."""

    text: str
    strategy: Strategy
    options: Options


@cache
def _built_in() -> dict[str, Strategy]:
    packages = ("planner.strategies", "planner.allocators")
    return {found.name: found for name in packages for found in defined_in(name, Strategy)}


def strategy(name: str, *, returns: custom.Returns = "offsets") -> Callable[[F], F]:
    """Register a function from a trace to offsets or to a schedule, under `name`."""
    if not isinstance(name, str):
        raise InputError('give the strategy a name: @planner.strategy("mine")')
    if name in _built_in() or not name or ":" in name:
        raise InputError(f"{quote(name)} is taken or holds a colon; give the strategy another name")
    if returns not in get_args(custom.Returns):
        hint = suggest(returns, get_args(custom.Returns))
        raise InputError(f"a strategy cannot return {quote(returns)}; {hint}")

    def register(function: F) -> F:
        setattr(function, custom.RETURNS_ATTRIBUTE, returns)
        _registered[name] = custom.as_strategy(name, function)
        return function

    return register


def _installed(only: str | None = None) -> dict[str, Strategy]:
    from importlib.metadata import entry_points  # slow, so not at start-up

    found = {}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if only in (None, entry.name):
            try:
                found[entry.name] = custom.as_strategy(entry.name, entry.load())
            except Exception as error:
                cause = custom.describe_crash(error)
                raise InputError(f"the strategy {entry.name} cannot be loaded: {cause}") from None
    return found


def strategies() -> dict[str, Strategy]:
    """Ours, the installed ones and the registered ones."""
    return _installed() | _registered | _built_in()


def choose_each(asked: Asked) -> list[Choice]:
    """One or several, each once."""
    each = [asked] if isinstance(asked, str) or callable(asked) else asked
    choices = [choose(text) for text in dict.fromkeys(each)]
    if len({choice.text for choice in choices}) < len(choices):
        raise InputError("two functions have one name; give them names with planner.strategy")
    return choices


def choose(text: str | custom.Function) -> Choice:
    """Read `NAME[:key=value,...]` or `file.py:function`, or take the function itself."""
    if not isinstance(text, str):
        name = getattr(text, "__name__", type(text).__name__)
        return Choice(name, custom.as_strategy(name, text), Options())
    path, _, function = text.rpartition(":")
    if path.endswith(".py"):
        return Choice(text, custom.from_file(path, function), Options())
    if text.endswith(".py"):
        raise InputError(f"name the function too: {text}:FUNCTION")
    name, _, options = (part.strip() for part in text.partition(":"))
    found = _built_in().get(name) or _registered.get(name) or _installed(name).get(name)
    if found is None:
        raise InputError(f"unknown strategy {quote(name)}; {suggest(name, sorted(strategies()))}")
    try:
        return Choice(text, found, found.options.parse(options))
    except InputError as error:
        raise InputError(f"strategy {name}: {error}") from None
