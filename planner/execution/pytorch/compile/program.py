"""A compiled graph at one size of its inputs, as the kernel calls that a plan may repeat."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import CodeType
from typing import Any


@dataclass(frozen=True)
class Value:
    """What one variable of the code holds: a tensor that owns its bytes, or a number."""

    size: int = 0  # on the device that is planned for
    shape: tuple[int, ...] | None = None
    dtype: str | None = None


@dataclass(frozen=True)
class Step:
    """One kernel call. Its code names each value, and makes the views that it needs on the spot."""

    name: str
    code: str = ""
    reads: tuple[str, ...] = ()
    makes: tuple[str, ...] = ()
    # From a new value to the old one that it starts as. The code names only the new.
    overwrites: dict[str, str] = field(default_factory=dict)
    cost: int = 0
    flops: int = 0
    workspace: int = 0
    once: bool = False
    random: bool = False
    convolution: Any = None  # its probe, if it is one
    again: "Step | None" = None  # a repeat, where it differs: it reads saved copies or random state

    @property
    def repeat(self) -> "Step":
        return self.again or self


@dataclass(frozen=True, eq=False)
class Program:
    """The last step of each pass hands its results to the caller, as the variable `results`.

    The *seeds* are what the backward pass cannot do without: the inputs, and the results of steps
    that run once, from which all else can be made again.
    """

    values: dict[str, Value]
    namespace: dict[str, Any]
    gpu: int | None
    inputs: list[str]
    forward: list[Step]
    outputs: list[str | None]  # the value behind each result of the forward pass
    tangents: list[str]
    backward: list[Step]
    gradients: list[str | None]  # the value behind the gradient of each input
    seeds: frozenset[str]
    written: frozenset[str]  # the inputs that it changes in place
    recorded: "Program | None" = None  # the same, less what is there only to allow repeats

    @cached_property
    def outside(self) -> frozenset[str]:
        """The values that others hold too, so that no plan can free them."""
        return frozenset([*self.inputs, *filter(None, self.outputs), *self.tangents])

    @cached_property
    def lean(self) -> "Program":
        """The same work as one forward step that keeps only the seeds, and makes the rest later."""
        needed = {name for step in self.backward for name in step.reads}
        redone: list[Step] = []
        for step in reversed(self.forward):
            if not step.once and needed.intersection(step.makes):
                redone.append(step.repeat)
                needed.update(step.repeat.reads)
        kept = tuple(sorted(self.seeds.difference(self.inputs)))
        private = self.bytes_of(set(kept) - self.outside)
        whole = Step(
            "forward pass",
            source_of(self.forward, self.seeds),
            makes=kept,
            cost=sum(step.cost for step in self.forward),
            workspace=self._forward_peak() - private,
            once=True,
        )
        return replace(self, forward=[whole], backward=[*reversed(redone), *self.backward])

    @cached_property
    def lean_code(self) -> CodeType:
        return compiled(self.lean.forward[0].code)

    def bytes_of(self, names: Iterable[str]) -> int:
        return sum(self.values[name].size for name in names)

    def _forward_peak(self) -> int:
        live = peak = 0
        for step, freed in _with_frees(self.forward, self.seeds):
            reused = self.bytes_of(set(step.overwrites.values()) & set(freed))
            live += self.bytes_of(step.makes)
            peak = max(peak, live + step.workspace - reused)
            live -= self.bytes_of(set(freed).difference(self.inputs))
        return peak


_NOTHING = Step("nothing")


def _with_frees(steps: Sequence[Step], kept: Collection[str]) -> list[tuple[Step, list[str]]]:
    """Each step, and the values that it is the last to need before they are made again.

    A step whose results are all made again before they are read becomes one that does nothing.
    """
    live, found = set(kept), []
    for step in reversed(steps):
        if not (step.once or step.again or live.intersection(step.makes)):
            step = _NOTHING
        found.append((step, [n for n in dict.fromkeys(step.reads + step.makes) if n not in live]))
        live.difference_update(step.makes)
        live.update(step.reads)
    return found[::-1]


def sources_of(steps: Sequence[Step], kept: Collection[str] = ()) -> list[str]:
    """The code of each step, with the copies that it needs before and the frees that it allows."""
    sources = []
    for step, freed in _with_frees(steps, kept):
        lines = [
            f"{new} = {old}" if old in freed else f"{new} = copy_of({old})"
            for new, old in step.overwrites.items()
        ]
        lines += [step.code, f"del {', '.join(freed)}" if freed else ""]
        sources.append("\n".join(filter(None, lines)))
    return sources


def source_of(steps: Sequence[Step], kept: Collection[str]) -> str:
    return "\n".join(sources_of(steps, kept))


def compiled(source: str) -> CodeType:
    return compile(source, "<planned kernels>", "exec")
