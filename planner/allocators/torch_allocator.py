"""The `torch` strategy: what PyTorch's caching allocator would reserve."""

from collections.abc import Iterator
from typing import Self, cast, get_args

from planner.allocators.settings import (
    MODELLED_KEYS,
    UNLIMITED,
    Settings,
    idle_settings,
    split_items,
)
from planner.allocators.torch_model import TorchModel, limits_for
from planner.allocators.workload import Ties
from planner.core.errors import InputError, quote, suggest
from planner.core.units import format_bytes
from planner.strategies.options import Options
from planner.strategies.strategy import Request, Simulated, Strategy


class TorchOptions(Options, frozen=True, kw_only=True):
    settings: str = ""  # if empty, the recording's own
    ties: Ties | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        items = split_items(text)
        ties = items.pop("ties", "auto")
        if ties not in (choices := ("auto", *get_args(Ties))):
            raise InputError(f"unknown ties {quote(ties)}; {suggest(ties, choices)}")
        settings = ",".join(f"{key}:{value}" for key, value in items.items())
        Settings.parse(settings)
        return cls(settings=settings, ties=None if ties == "auto" else cast(Ties, ties))

    @classmethod
    def describe(cls) -> str:
        return f"ties=auto, and PyTorch's settings string ({', '.join(MODELLED_KEYS)})"


def _run(request: Request, options: TorchOptions) -> Simulated:
    model, capacity = TorchModel(request.trace, options.ties), request.capacity
    settings = Settings.parse(options.settings) if options.settings else model.own_settings
    changed, reproduction = settings != model.own_settings, model.reproduction
    if capacity is not None:
        limits = limits_for(settings, capacity)
        outcome = model.run(settings, limits, failure=model.fatal_failure, keep_start=not changed)
    elif changed or reproduction is None:
        outcome = model.run(settings, model.recorded_limits)
    else:
        outcome = reproduction.outcome

    notes = list(idle_settings(options.settings, capacity is not None))
    if (
        options.settings
        and settings.max_split_size_mb
        and settings.max_split_size > outcome.peak_reserved
    ):
        notes.append("max_split_size_mb has no effect, since no block is that large")
    notes += _caveats(model, settings, capacity, outcome.retries)
    return Simulated(
        outcome.peak_reserved,
        request.trace.live_bytes,
        outcome.failure(capacity),
        None if reproduction is None else reproduction.exact,
        "; ".join(notes) or None,
    )


def _caveats(
    model: TorchModel, settings: Settings, capacity: int | None, retries: int
) -> Iterator[str]:
    changed = settings != model.own_settings
    if model.reproduction and not model.reproduction.exact:
        yield f"under the recorded settings {model.reproduction}"
    if changed and model.start_assumption:
        yield model.start_assumption
    if settings.expandable_segments and model.ignores_expandable:
        yield "the recorded run had expandable_segments set and ignored it, so a new one may too"
    if capacity is not None and model.capture_assumption:
        yield model.capture_assumption
    limit = min(model.recorded_limits)
    if capacity is None and changed and limit != UNLIMITED:
        yield f"it empties the cache at {format_bytes(limit)}, where the recorded run ran short"
    if model.fatal_failure is not None:
        counted = "leaves out" if capacity is None else "includes"
        yield f"the recorded run ran out of memory, and this figure {counted} the failed request"
    if capacity is not None and retries:
        yield f"times that the cache is emptied for a retry: {retries:,}"


TORCH = Strategy(
    "torch",
    "allocator",
    "PyTorch's caching allocator, under the recording's settings or those given.",
    _run,
    TorchOptions,
)
