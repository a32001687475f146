"""Where in a trace each module of the model ran."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from string import digits

from planner.core.trace import Trace

_ALIKE = 0.5  # two blocks are of one kind if they share this much of their submodules' names


def ancestry(name: str) -> Iterator[str]:
    """The module and those that contain it, innermost first, without the root."""
    while name:
        yield name
        name = name.rpartition(".")[0]


def _is_numbered(name: str) -> bool:
    return name.rpartition(".")[2].isdigit()


class ModuleCalls:
    """`forward` has each module's calls, and `backward` the operators that differentiate them."""

    def __init__(self, trace: Trace) -> None:
        ops = trace.ops
        listed = trace.source.get("modules")
        self._listed = listed if isinstance(listed, dict) else None
        self._own = {name for op, name in ops.module.items() if ops.phase.get(op) == "forward"}
        runs: dict[str, list[range]] = defaultdict(list)
        self.backward: dict[str, list[int]] = defaultdict(list)
        for op, innermost in sorted(ops.module.items()):
            for name in ancestry(innermost):
                if ops.phase.get(op) == "backward":
                    self.backward[name].append(op)
                elif ops.phase.get(op) == "forward":
                    joins = runs[name] and runs[name][-1].stop == op
                    runs[name].append(range(runs[name].pop().start if joins else op, op + 1))
        self.forward = {
            name: self._calls(name, found) for name, found in runs.items() if self._was_called(name)
        }

    def blocks(self) -> list[str]:
        """The repeated blocks that people checkpoint: the outermost numbered modules.

        A stage, which only runs a list of like blocks, gives way to those blocks. A single layer
        in a list, as in a classifier, is no block.
        """
        inner: dict[str, list[str]] = defaultdict(list)
        for name in filter(_is_numbered, self.forward):
            outer = (o for o in ancestry(name) if o != name and o in self.forward)
            inner[next(filter(_is_numbered, outer), "")].append(name)
        blocks, pending = [], inner[""][::-1]
        while pending:
            name = pending.pop()
            if self._is_stage(name, inner[name]):
                pending += inner[name][::-1]
            else:
                blocks.append(name)
        with_parts = {o for name in self.forward for o in ancestry(name) if o != name}
        return [name for name in blocks if name in with_parts]

    def _is_stage(self, name: str, inner: list[str]) -> bool:
        length = sum(len(call) for part in inner for call in self.forward[part])
        if len(inner) < 2 or length < sum(map(len, self.forward[name])):
            return False
        parts = [
            {other.removeprefix(part) for other in self._own if other.startswith(f"{part}.")}
            for part in inner
        ]
        return all(len(a & b) > _ALIKE * len(a | b) for a, b in pairwise(parts))

    def _was_called(self, name: str) -> bool:
        """A `ModuleList` never is, so nothing can be wrapped around its `forward`."""
        if self._listed is not None:
            return name in self._listed and not self._is_second_model(name.partition(".")[0])
        return name in self._own or _is_numbered(name)

    def _is_second_model(self, name: str) -> bool:
        """It goes by its class's name, which the main model's `get_submodule` would not find."""
        match self._listed and self._listed.get(name):
            case {"type": str(kind)} if not name.isdigit():
                return name.rstrip(digits) == kind.rstrip(digits)
        return False

    def _calls(self, name: str, runs: list[range]) -> list[range]:
        """Calls that follow each other without a gap are one run, which is parted evenly."""
        match self._listed and self._listed[name]:
            case {"calls": int(count)} if count > len(runs):
                length, rest = divmod(sum(map(len, runs)), count)
                if not rest and all(len(run) % length == 0 for run in runs):
                    return [range(at, at + length) for run in runs for at in run[::length]]
        return runs
