"""What one training step did: its graphs in order, and the tensors that passed between them.

A step has *segments*. The odd ones are compiled graphs, and the even ones are the eager code around
them, which may be empty. Several calls before one backward pass are one step.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from planner.training.step.program import Program

SLICES_IN_FLIGHT = 3  # of an update: one arriving, one being stepped, and one leaving


class Weight(NamedTuple):
    """A tensor from before the step that gets a gradient."""

    identity: int
    size: int
    on_host: bool = False


@dataclass(frozen=True)
class Shared:
    """A storage that was made during the step, and that the user's code can hold."""

    size: int
    born: int
    freed: int | None = None
    first_eager_use: int | None = None  # autograd may have saved it there
    returned: bool = False


class Eager(NamedTuple):
    peak: int = 0  # of the shared storages, with workspaces and fetched weights
    # What its backward pass takes: at least the gradients of one operator's operands, and by
    # estimate their temporaries too. Both become the measured figure once that pass has run.
    backward_least: int = 0
    backward_most: int = 0
    unwatched: int = 0  # what code outside the calls has allocated here and still holds
    weights: frozenset[Weight] = frozenset()


class Entry(NamedTuple):
    """One run of a graph."""

    program: Program
    shared: tuple[tuple[str, int], ...] = ()  # which of its inputs and outputs are which storages
    weights: tuple[tuple[str, Weight], ...] = ()
    owned: frozenset[str] = frozenset()  # inputs that nobody else holds by the end of the calls
    fetched: frozenset[Weight] = frozenset()  # inputs that are there only while it runs

    @property
    def fetched_bytes(self) -> int:
        return sum(weight.size for weight in self.fetched)


@dataclass(frozen=True)
class Record:
    entries: tuple[Entry, ...]
    eager: tuple[Eager, ...]  # before each graph, and after the last
    shared: tuple[Shared, ...] = ()
    loss_bytes: int = 0  # what code outside the calls takes before the backward pass reaches them
    # What `torch.compile` would hold beyond these graphs' own plain programs, at their end.
    plain_logits_bytes: int = 0

    @classmethod
    def alone(cls, program: Program) -> "Record":
        """A step of nothing but this graph, whose results the caller keeps."""
        names = new_outputs(program)
        shared = tuple(Shared(program.values[name].size, 1, returned=True) for name in names)
        entry = Entry(program, tuple((name, at) for at, name in enumerate(names)))
        return cls((entry,), (Eager(), Eager()), shared)

    @property
    def programs(self) -> list[Program]:
        return [entry.program for entry in self.entries]

    @property
    def trains(self) -> bool:
        in_eager = any(eager.backward_least for eager in self.eager)
        return in_eager or any(entry.program.backward for entry in self.entries)

    @property
    def weights(self) -> set[Weight]:
        in_graphs = {weight for entry in self.entries for _, weight in entry.weights}
        return in_graphs.union(*(eager.weights for eager in self.eager))

    @property
    def handed_over(self) -> dict[int, tuple[int, str]]:
        """The shared storages that have become one graph's own, with that graph and its input."""
        return {
            at: (graph, name)
            for graph, entry in enumerate(self.entries)
            for name, at in entry.shared
            if name in entry.owned
        }

    def covers_backward(self, other: "Record", tolerance: int) -> bool:
        pairs = zip(self.eager, other.eager, strict=True)
        is_within = all(
            their.backward_most <= our.backward_most + tolerance for our, their in pairs
        )
        return is_within and other.loss_bytes <= self.loss_bytes + tolerance

    def with_weights_kept(self, identities: Container[int]) -> "Record":
        """The same step, had these weights not lived on the host."""

        def kept(weight: Weight) -> Weight:
            return weight._replace(on_host=False) if weight.identity in identities else weight

        entries = (
            entry._replace(
                weights=tuple((name, kept(weight)) for name, weight in entry.weights),
                fetched=frozenset(w for w in entry.fetched if w.identity not in identities),
            )
            for entry in self.entries
        )
        eager = (part._replace(weights=frozenset(map(kept, part.weights))) for part in self.eager)
        return replace(self, entries=tuple(entries), eager=tuple(eager))

    def with_programs(self, programs: Iterable[Program]) -> "Record":
        pairs = zip(self.entries, programs, strict=True)
        return replace(self, entries=tuple(entry._replace(program=new) for entry, new in pairs))

    def covers(self, other: "Record", tolerance: int) -> bool:
        """Whether a plan for this step serves one that has so far been `other`."""
        count = len(other.entries)
        if self.programs[:count] != other.programs:
            return False
        last = 2 * count
        ours, theirs = (
            [
                sum(s.size for s in record.shared if s.born <= last < (s.freed or last + 1)),
                *(n for eager in record.eager[: count + 1] for n in (eager.peak, eager.unwatched)),
            ]
            for record in (self, other)
        )
        if count < len(self.entries):  # what the last eager segment frees is yet to be seen
            del ours[0], theirs[0]
        return all(their <= our + tolerance for our, their in zip(ours, theirs, strict=True))


class Hosted(NamedTuple):
    """A weight that lives on the host, as its gradient and its state do."""

    identity: int
    name: str
    size: int
    trains: bool
    state: int

    @property
    def bytes(self) -> int:
        return self.size * (1 + self.trains) + self.state


class Update(NamedTuple):
    """What the optimizer's step takes on the device, beside its state."""

    least: int = 0  # a few parameters at a time
    whole: int = 0


@dataclass(frozen=True)
class Residents:
    """What is on the device for the whole of a step, or will be once the optimizer has stepped."""

    total: int = 0
    weights: dict[str, int] = field(default_factory=dict)  # by name, as the next two are
    gradients: dict[str, int] = field(default_factory=dict)
    state: dict[str, int] = field(default_factory=dict)
    accumulating: frozenset[int] = frozenset()  # the weights that have gradients, by identity
    names: dict[int, str] = field(default_factory=dict)
    to_come: int = 0  # the share of the total that is state which does not exist yet
    update: Update = field(default_factory=Update)
    hosted: tuple[Hosted, ...] = ()

    @cached_property
    def host_bytes(self) -> int:
        return sum(weight.bytes for weight in self.hosted)

    @property
    def other(self) -> int:
        named = (self.weights, self.gradients, self.state)
        return max(self.total - sum(sum(sizes.values()) for sizes in named), 0)


def new_outputs(program: Program) -> list[str]:
    return [
        name
        for name in dict.fromkeys(program.outputs)
        if name and name not in program.inputs and program.values[name].shape is not None
    ]
