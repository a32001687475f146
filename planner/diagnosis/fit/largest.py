"""The largest batch and the longest text that fit, from few trials.

A step makes the same blocks at most sizes, so two trials predict each block at any other size.
The allocator's model then searches among predictions, and a trial confirms what it finds.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import isqrt
from typing import Any

import numpy as np

from planner.allocators.settings import Settings
from planner.core.columns import Column, column
from planner.diagnosis.fit.batches import shortest_text
from planner.diagnosis.fit.setups import MOST_BATCH, Setup
from planner.diagnosis.fit.sizing import PARTS, PLAIN, Run
from planner.diagnosis.fit.trials import Trials

_GROWING = [PARTS.index("activations"), PARTS.index("kv_cache")]
_LOOKS_ABOVE = 6  # the allocator's gaps come and go, so a longer text may fit where one did not
_GUESSES = 6  # after these, it bisects


def next_length(length: int) -> int:
    """Lengths have eight significant bits, which puts them less than 1% apart."""
    step = 1 << max(length.bit_length() - 8, 0)
    return (length // step + 1) * step


def _on_grid(length: int) -> int:
    return length >> (dropped := max(length.bit_length() - 8, 0)) << dropped


def bisected(low: int, high: int, fits: Callable[[int], bool], are_lengths: bool = True) -> int:
    """The last size before `high` that fits, or else `low`."""
    while (above := next_length(low) if are_lengths else low + 1) < high:
        middle = isqrt(max(low, 1) * high) if high > 4 * low else (low + high) // 2
        middle = max(_on_grid(middle) if are_lengths else middle, above)
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _sizes(values: Any) -> Column:
    return column(np.clip(np.rint(values), 1, 2.0**62))


def _through(one: Column, other: Column, at_one: int, at_other: int, at: int) -> Column:
    """Each size follows a straight line, but those of attention's scores, which are squares."""
    first, second = one.astype(float), other.astype(float)
    line = first + (second - first) * ((at - at_one) / (at_other - at_one))
    is_square = np.isclose(first * at_other**2, second * at_one**2, rtol=1e-9)
    return _sizes(np.where(is_square, first * (at / at_one) ** 2, line))


def _predicted(runs: dict[int, Run], base: int, twin: int | None, at: int) -> Run:
    run = runs[base]
    if twin is None:
        share = at / base
        scaled = np.where(np.isin(run.part, _GROWING), run.size * share, run.size)
        return run._replace(size=_sizes(scaled), pinned=_sizes(run.pinned * share))
    size = _through(run.size, runs[twin].size, base, twin, at)
    return run._replace(size=size, pinned=_through(run.pinned, runs[twin].pinned, base, twin, at))


def _largest(
    trials: Trials, setup: Setup, field: str, least: int, most: int, settings: Settings
) -> int:
    are_lengths, machine = field == "length", trials.machine
    above = next_length if are_lengths else lambda size: size + 1
    size = getattr(setup, field)
    runs = {size: trials.trial(setup).run}
    if trials.state_bytes(setup) > trials.room:
        return 0
    low, high = least - 1, most + 1  # a trial has shown that one fits, and that the other does not

    def would_fit(base: int, twin: int | None, at: int) -> bool:
        return _predicted(runs, base, twin, at).fits(machine, settings)

    while True:
        low, high = (size, high) if runs[size].fits(machine, settings) else (low, size)
        if above(low) >= high:
            return low if low >= least else 0
        twins = [each for each in runs if each != size and runs[each].has_lifetimes_of(runs[size])]
        twin = min(twins, key=lambda each: abs(each - size), default=None)
        fits = partial(would_fit, size, twin)
        guess = looked = bisected(low, high, fits, are_lengths)
        while twin and are_lengths and (looked := above(looked)) < high:
            if looked > guess * (1 + _LOOKS_ABOVE / 100):
                break
            guess = looked if fits(looked) else guess
        # Between two trials with the same blocks, a prediction needs no trial to confirm it.
        is_enclosed = twin and {size, twin} == {low, high}
        if are_lengths and (is_enclosed or (twin and guess == low == size)):
            return guess
        if len(runs) > _GUESSES:
            guess = (low + min(high, 4 * max(low, 1))) // 2
        size = max(guess, above(low))
        resized = replace(setup, length=size) if are_lengths else replace(setup, batch=size)
        runs[size] = trials.trial(resized).run


def largest_batch(trials: Trials, setup: Setup) -> int:
    """One that fits while the next does not, or 0."""
    return _largest(trials, setup, "batch", 1, MOST_BATCH, PLAIN)


def largest_length(trials: Trials, setup: Setup, settings: Settings = PLAIN) -> int | None:
    """To within 1%, or 0. None for a model without texts."""
    if not trials.architecture.has_texts:
        return None
    least = max(shortest_text(trials.model, setup), min(setup.length, 2))
    return _largest(trials, setup, "length", least, trials.architecture.most_length, settings)
