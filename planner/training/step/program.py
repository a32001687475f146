"""A compiled graph at one size of its inputs, as the kernels that a plan may repeat."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from math import prod
from types import CodeType
from typing import Any, NamedTuple

from planner.training.tensors import UNSPLIT_REMAINDER

FETCHING = "fetch"  # before the name of a value, while that is on its way from the host


@dataclass(frozen=True)
class Value:
    """What one variable of the code holds: a tensor that owns its bytes, or a number."""

    size: int = 0  # on the device that is planned for
    shape: tuple[int, ...] | None = None
    dtype: str | None = None


class LoopCosts(NamedTuple):
    """Of a kernel that runs in parts."""

    rows: int
    fixed_bytes: int  # its sums in float32
    whole_bytes: int  # what it would hold besides, with all the rows in one part
    copied_bytes: int  # the share of that which is copies of its operands
    late_bytes: int  # of its results, which exist only once the last part has gone
    part_cost: int  # what each further part adds, by reading the weights again


@dataclass(frozen=True)
class Kernel:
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
    loop: LoopCosts | None = None
    probes: tuple[Any, ...] = ()  # library calls whose workspace is still an estimate
    tuned: Any = None  # a Triton kernel, which may time its variants at its first run
    again: "Kernel | None" = None  # a repeat, where it differs: it reads copies or random state

    @property
    def repeat(self) -> "Kernel":
        return self.again or self


class Instruction(NamedTuple):
    """A kernel with the copies that it needs before and the frees that it allows."""

    code: CodeType
    reads: tuple[str, ...]
    takes: int  # the most that the allocator may count for it while it runs
    leaves: int  # the most by which that count is higher afterwards
    kernel: Kernel


@dataclass(frozen=True, eq=False)
class Program:
    """The last kernel of each pass hands its results to the caller, as the variable `results`.

    The *checkpoints* are what the backward pass cannot do without: inputs, and the results of
    kernels that run once. All else can be made again from them.
    """

    values: dict[str, Value]
    namespace: dict[str, Any]
    gpu: int | None
    inputs: list[str]
    forward: list[Kernel]
    outputs: list[str | None]  # the value behind each result of the forward pass
    tangents: list[str]
    backward: list[Kernel]
    gradients: list[str | None]  # the value behind the gradient of each input
    checkpoints: frozenset[str]
    written: frozenset[str]  # the inputs that it changes in place
    plain: "Program | None" = None  # as `torch.compile` runs it, where that is known to differ
    memo: dict[Any, Any] = field(default_factory=dict, init=False)  # what is derived from it

    @cached_property
    def outside(self) -> frozenset[str]:
        """The values that others hold too, so that no plan can free them."""
        return frozenset([*self.inputs, *filter(None, self.outputs), *self.tangents])

    @cached_property
    def is_split(self) -> bool:
        return any(kernel.loop for kernel in self.forward + self.backward)

    @cached_property
    def large_values(self) -> int:
        """How many are large enough for the allocator to count more than was asked."""
        return sum(value.size > UNSPLIT_REMAINDER for value in self.values.values())

    @cached_property
    def activation_bytes(self) -> int:
        """Of its results, which are as a rule the checkpoints of the next graph."""
        return self.bytes_of(set(filter(None, self.outputs)).difference(self.inputs))

    @cached_property
    def activation_rows(self) -> int:
        shapes = (self.values[name].shape for name in filter(None, self.outputs))
        return max((prod(shape[:-1]) for shape in shapes if shape and len(shape) < 4), default=0)

    def most_bytes_of(self, name: str) -> int:
        return _most_counted(self.bytes_of([name]))

    @cached_property
    def lean(self) -> "Program":
        """The same work, where the forward pass keeps only the checkpoints."""
        makers = {name: k for k in self.forward if not k.once for name in k.makes}
        ranks = {id(kernel): at for at, kernel in enumerate(self.forward)}
        backward, present = [], set(self.checkpoints)
        for kernel in self.backward:
            missing, pending = {}, list(kernel.reads)
            while pending:
                if (name := pending.pop()) in makers and name not in present:
                    missing[id(makers[name])] = makers[name]
                    present.update(makers[name].makes)
                    pending += makers[name].repeat.reads
            backward += [missing[key].repeat for key in sorted(missing, key=ranks.__getitem__)]
            backward.append(kernel)
        kept = tuple(sorted(self.checkpoints.difference(self.inputs)))
        whole = Kernel(
            "forward pass",
            makes=kept,
            cost=sum(kernel.cost for kernel in self.forward),
            flops=sum(kernel.flops for kernel in self.forward),
            workspace=self._forward_peak() - self.bytes_of(set(kept) - self.outside),
            once=True,
        )
        return replace(self, forward=[whole], backward=backward)

    @cached_property
    def lean_forward(self) -> list[Instruction]:
        return self.instructions(self.forward, self.checkpoints)

    def bytes_of(self, names: Iterable[str]) -> int:
        values = (self.values.get(name.removeprefix(FETCHING)) for name in names)
        return sum(value.size for value in values if value)

    def instructions(
        self, kernels: Sequence[Kernel], kept: Collection[str] = ()
    ) -> list[Instruction]:
        found = []
        for kernel, freed in _with_frees(kernels, kept):
            reused = {new for new, old in kernel.overwrites.items() if old in freed}
            lines = [
                f"{new} = {old}" if new in reused else f"{new} = copy_of({old})"
                for new, old in kernel.overwrites.items()
            ]
            lines += [kernel.code, f"del {', '.join(freed)}" if freed else ""]
            made = sum(self.most_bytes_of(n) for n in kernel.makes if n not in reused)
            given_up = set(freed) - self.outside - set(kernel.overwrites.values())
            takes = made + _most_counted(kernel.workspace)
            code = _compiled("\n".join(filter(None, lines)))
            leaves = made - self.bytes_of(given_up)
            found.append(Instruction(code, kernel.reads, takes, leaves, kernel))
        return found

    def _forward_peak(self) -> int:
        live = peak = 0
        for kernel, freed in _with_frees(self.forward, self.checkpoints):
            reused = self.bytes_of(set(kernel.overwrites.values()) & set(freed))
            live += self.bytes_of(kernel.makes)
            peak = max(peak, live + kernel.workspace - reused)
            live -= self.bytes_of(set(freed).difference(self.inputs))
        return peak


def _most_counted(size: int) -> int:
    return size + UNSPLIT_REMAINDER * (size > UNSPLIT_REMAINDER)


_NOTHING = Kernel("nothing")


def _with_frees(kernels: Sequence[Kernel], kept: Collection[str]) -> list[tuple[Kernel, list[str]]]:
    """Each kernel, and the values that it is the last to need before they are made again.

    A kernel whose results are all made again before they are read becomes one that does nothing.
    """
    live, found = set(kept), []
    for kernel in reversed(kernels):
        if not (kernel.once or kernel.again or live.intersection(kernel.makes)):
            kernel = _NOTHING
        named = dict.fromkeys(kernel.reads + kernel.makes)
        found.append((kernel, [name for name in named if name not in live]))
        live.difference_update(kernel.makes)
        live.update(kernel.reads)
    return found[::-1]


@lru_cache(2**14)
def _compiled(source: str) -> CodeType:
    return compile(source, "<planned kernels>", "exec")
