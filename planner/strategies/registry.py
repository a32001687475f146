"""Finding a strategy by the text that the user typed."""

from dataclasses import dataclass
from functools import cache

from planner.core.discovery import defined_in
from planner.core.errors import InputError, quote, suggest
from planner.strategies.options import Options
from planner.strategies.strategy import Strategy


@dataclass(frozen=True)
class Choice:
    """A strategy with its options."""

    text: str
    strategy: Strategy
    options: Options


@cache
def strategies() -> dict[str, Strategy]:
    packages = ("planner.strategies", "planner.allocators")
    return {found.name: found for name in packages for found in defined_in(name, Strategy)}


def choose(text: str) -> Choice:
    """Read `NAME[:key=value,...]`."""
    name, _, options = text.partition(":")
    known = strategies()
    strategy = known.get(name.strip())
    if strategy is None:
        raise InputError(f"unknown strategy {quote(name)}; {suggest(name, known)}")
    try:
        return Choice(text, strategy, strategy.options.parse(options))
    except InputError as error:
        raise InputError(f"strategy {name}: {error}") from None
