"""When the tensors of a `TensorPool` are needed."""

import operator
from collections.abc import Iterable, Sequence
from enum import Flag, auto
from typing import NamedTuple

from planner.core.errors import InputError, quote, suggest


class Lifespan(Flag):
    """Members combine with `|`. As text, they are written like `"forward|gradient"`."""

    FORWARD = auto()
    GRADIENT = auto()
    DERIVATIVE = auto()
    APPLY = auto()
    _THROUGHOUT = auto()
    BACKWARD = GRADIENT | DERIVATIVE | APPLY
    ITERATION = FORWARD | BACKWARD
    EPOCH = ITERATION | _THROUGHOUT
    PERMANENT = EPOCH


class LayerSteps(NamedTuple):
    """The steps at which one layer runs."""

    forward: int
    gradient: int  # of its weights
    derivative: int  # of its input
    apply: int


Steps = LayerSteps | Iterable[int] | int


def layer_steps(layers: int | Sequence[bool]) -> list[LayerSteps]:
    """Number the steps of so many layers, or of layers that are each trainable or not."""
    trainable = [True] * layers if isinstance(layers, int) else layers
    steps, step = [], len(trainable)
    for layer in reversed(range(len(trainable))):
        stride = 1 if trainable[layer] else 0  # a layer without weights needs only one step
        steps.append(LayerSteps(layer, step, step + stride, step + 2 * stride))
        step += 2 * stride + 1
    return steps[::-1]


class Use(NamedTuple):
    """What one request says about when a tensor is needed."""

    steps: frozenset[int]
    backward_steps: frozenset[int]
    throughout: bool

    @classmethod
    def of(cls, lifespan: Lifespan | str, steps: Steps) -> "Use":
        lifespan = _parse(lifespan)
        if isinstance(steps, LayerSteps):
            phases = {p: step for p, step in steps._asdict().items() if _parse(p) in lifespan}
            chosen = _whole_numbers(phases.values())
            backward = [step for phase, step in phases.items() if phase != "forward"]
        else:
            chosen = _whole_numbers(steps if isinstance(steps, Iterable) else [steps])
            first = 1 if Lifespan.FORWARD in lifespan else 0
            backward = chosen[first:] if lifespan & Lifespan.BACKWARD else []
        return cls(frozenset(chosen), frozenset(backward), lifespan == Lifespan.PERMANENT)


def _parse(lifespan: Lifespan | str) -> Lifespan:
    if isinstance(lifespan, Lifespan):
        return lifespan
    known = {name.lower(): flag for name, flag in Lifespan.__members__.items() if name[0] != "_"}
    combined = Lifespan(0)
    for word in map(str.strip, str(lifespan).lower().split("|")):
        if word not in known:
            raise InputError(f"unknown lifespan {quote(word)}; {suggest(word, known)}")
        combined |= known[word]
    return combined


def _whole_numbers(steps: Iterable[int]) -> list[int]:
    try:
        ordered = sorted(map(operator.index, steps))
    except TypeError:
        raise InputError(f"steps are whole numbers, not {quote(steps)}") from None
    if ordered and ordered[0] < 0:
        raise InputError(f"step {ordered[0]} is negative")
    return ordered
