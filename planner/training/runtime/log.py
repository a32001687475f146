"""Builds the record of a step while it runs."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from planner.core import aten
from planner.pytorch_internals.eager import base_of, in_custom_function
from planner.pytorch_internals.running import bytes_of
from planner.training.step.program import Program
from planner.training.step.record import Eager, Entry, Record, Shared, Weight, new_outputs
from planner.training.tensors import allocated_bytes, key_of

_ONE_KERNEL_BACKWARD = aten.MATRIX_PRODUCTS.union(
    ["add", "clone", "_to_copy", "relu", "gelu", "silu", "tanh", "sigmoid", "native_dropout"]
)


class Storages:
    """Living storages, each with a number and a size."""

    def __init__(self) -> None:
        self.numbers: dict[int, int] = {}  # by the storage's key
        self.total = 0
        self._watches: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._dead: list[weakref.ref[Any]] = []
        self._keys: dict[weakref.ref[Any], int] = {}

    def add(self, tensor: Tensor, number: int, size: int) -> None:
        # The callback has no Python frame, which Dynamo would try to compile.
        watch, key = weakref.ref(tensor.untyped_storage(), self._dead.append), key_of(tensor)
        self.numbers[key], self._watches[key], self._keys[watch] = number, (watch, size), key
        self.total += size

    def remove(self, key: int) -> int:
        watch, size = self._watches.pop(key)
        del self._keys[watch]
        self.total -= size
        return self.numbers.pop(key)

    def freed(self) -> list[int]:
        """The numbers of those that have gone since the last call."""
        gone = []
        while self._dead:
            if (watch := self._dead.pop()) in self._keys:
                gone.append(self.remove(self._keys[watch]))
        return gone

    def living(self) -> list[Any]:
        return [storage for watch, _ in self._watches.values() if (storage := watch()) is not None]


class StepLog:
    """`weight_of` says which weight a tensor is or stands for, and whether it is only fetched."""

    def __init__(
        self, device: torch.device, weight_of: Callable[[Tensor], tuple[Weight, bool]]
    ) -> None:
        self.device, self._weight_of = device, weight_of
        self.entries: list[Entry] = []
        self.eager = [Eager()]
        self.older: dict[int, Tensor] = {}  # the tensors from before the step that it has read
        self.weights: set[Weight] = set()  # those that its graphs train
        self.storages = Storages()
        self.loss_bytes = self.plain_logits_bytes = 0
        self._shared: list[Shared] = []
        self._backward_needs: dict[int, int] = {}  # by eager segment
        self._in_backward, self._backward_segment = Storages(), -1
        # The gradients that graphs have returned. To look at a storage would stop sums in place.
        self._passed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._saved_bytes = 0  # of those and the forward pass's storages, when the segment began
        self._copied: dict[int, int] = {}  # by eager segment, its results in another layout

    @property
    def segment(self) -> int:
        return 2 * len(self.entries)

    @property
    def live_bytes(self) -> int:
        for at in self.storages.freed():
            self._shared[at] = replace(self._shared[at], freed=self.segment)
        return self.storages.total

    def note_eager(
        self, name: str, inputs: list[Tensor], outputs: list[Tensor], workspace: int = 0
    ) -> None:
        _ = self.live_bytes
        eager, numbers = self.eager[-1], self.storages.numbers
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        weights, fetched, operands = set(), 0, 0
        for tensor in inputs:
            if key_of(tensor) in numbers and not self._is_gathered(tensor):
                operands += tensor.nbytes * tensor.requires_grad
                continue
            weight, is_fetched = self._weight_of(tensor)
            fetched += weight.size * is_fetched
            if not is_fetched:
                self.older.setdefault(key_of(tensor), tensor)
            if tensor.requires_grad and weight.size:
                weights.add(weight)
        known = set(map(key_of, inputs))
        for tensor in outputs:
            if (
                (key := key_of(tensor)) not in numbers
                and key not in known
                and key not in self.older
            ):
                self._add(tensor, allocated_bytes(tensor, self.device), self.segment)
        # A custom autograd function runs its operators with gradients off, and may save them too.
        for key in map(key_of, inputs + outputs):
            if key in numbers and self._shared[numbers[key]].first_eager_use is None:
                at = numbers[key]
                self._shared[at] = replace(self._shared[at], first_eager_use=self.segment)
        size = trains * (operands + sum(t.nbytes for t in outputs if t.device == self.device))
        factor = 1 if name in _ONE_KERNEL_BACKWARD else 2  # a formula has temporaries
        self.eager[-1] = eager._replace(
            peak=max(eager.peak, self.storages.total + workspace + fetched),
            backward_least=max(eager.backward_least, size),
            backward_most=max(eager.backward_most, factor * size + trains * (workspace + fetched)),
            weights=eager.weights | weights if trains or in_custom_function() else eager.weights,
        )

    def note_gradients(self, tensors: Sequence[Tensor]) -> None:
        """These get gradients from eager code that no operator shows."""
        outside = (t for t in tensors if t.requires_grad and key_of(t) not in self.storages.numbers)
        weights = self.eager[-1].weights | {self._weight_of(tensor)[0] for tensor in outside}
        least = max(self.eager[-1].backward_least, 1)
        self.eager[-1] = self.eager[-1]._replace(weights=weights, backward_least=least)

    def note_held(self, size: int, is_lasting: bool = False) -> None:
        """Bytes that are held now, unseen by any operator."""
        eager = self.eager[-1]
        if is_lasting:
            self.eager[-1] = eager._replace(unwatched=eager.unwatched + size)
        else:
            self.eager[-1] = eager._replace(peak=max(eager.peak, self.live_bytes + size))

    def before_graph(self, program: Program, args: Sequence[Any]) -> list[str]:
        """Gives the inputs that are only fetched."""
        _ = self.live_bytes
        shared, weights, fetched = [], [], {}
        for name, arg in zip(program.inputs, args, strict=True):
            if not isinstance(arg, Tensor):
                continue
            if (key := key_of(arg)) in self.storages.numbers and not self._is_gathered(arg):
                shared.append((name, self.storages.numbers[key]))
                continue
            weight, is_fetched = self._weight_of(arg)
            if is_fetched:
                fetched[name] = weight
            else:
                self.older[key] = arg
            if arg.requires_grad and program.backward:
                weights.append((name, weight))
        self.weights.update(weight for _, weight in weights)
        self.entries.append(
            Entry(program, tuple(shared), tuple(weights), fetched=frozenset(fetched.values()))
        )
        self.eager.append(Eager())
        return list(fetched)

    def after_graph(self, results: Sequence[Any]) -> None:
        entry = self.entries[-1]
        program, names = entry.program, list(entry.shared)
        made = dict(zip(program.outputs, results, strict=False))
        _ = self.live_bytes
        for name in new_outputs(program):
            names.append((name, self._add(made[name], program.values[name].size, self.segment - 1)))
        self.entries[-1] = entry._replace(shared=tuple(names))
        self.eager[-1] = Eager(self.storages.total)

    def hand_over(self, graph: int, inputs: dict[str, Tensor]) -> None:
        """That graph is all that still holds these inputs of its own."""
        for tensor in inputs.values():
            at = self.storages.remove(key_of(tensor))
            self._shared[at] = replace(self._shared[at], freed=self.segment)
        entry = self.entries[graph]
        self.entries[graph] = entry._replace(owned=entry.owned.union(inputs))

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether it was made in this step, on this device."""
        return tensor.device == self.device and key_of(tensor) in self.storages.numbers

    def movable(self) -> list[Any]:
        storages = self.storages.living() + self._in_backward.living()
        return [bytes_of(storage) for storage in storages]

    def note_returned(self, tensors: Sequence[Tensor]) -> None:
        _ = self.live_bytes
        for at in (self.storages.numbers.get(key) for key in map(key_of, tensors)):
            if at is not None:
                self._shared[at] = replace(self._shared[at], returned=True)

    def note_dropped(self) -> None:
        """The results that the caller has let go of before the backward pass."""
        for at in self.storages.freed():
            self._shared[at] = replace(self._shared[at], returned=False)

    def note_backward(
        self, segment: int, outputs: list[Tensor], known: set[int], more: int
    ) -> None:
        """An operator of an eager segment's backward pass. `more` is held beside its results."""
        self.storages.freed()
        if segment != self._backward_segment:
            self._in_backward, self._backward_segment = Storages(), segment
            self._saved_bytes = self._given_bytes()
        made = self._in_backward
        made.freed()
        for tensor in outputs:
            if (key := key_of(tensor)) not in known and key not in made.numbers:
                made.add(tensor, 0, allocated_bytes(tensor, self.device))
        need = made.total + more - (self._saved_bytes - self._given_bytes())
        self._backward_needs[segment] = max(self._backward_needs.get(segment, 0), need)

    def _given_bytes(self) -> int:
        return self.storages.total + sum(gradient.nbytes for gradient in self._passed.values())

    def note_tangents(self, graph: int, tangents: Sequence[Tensor]) -> None:
        """One that nothing was seen to make is autograd's copy, in the graph's own layout."""
        segment, made = 2 * graph + 2, self._in_backward
        if segment < self.segment or segment in self._backward_needs:
            made.freed()
            others = (t for t in tangents if id(base_of(t)) not in self._passed)
            copies = (t for t in others if key_of(t) not in made.numbers)
            self._copied[segment] = sum(allocated_bytes(t, self.device) for t in copies)

    def note_passed(self, gradients: Sequence[Tensor]) -> None:
        bases = (base_of(gradient) for gradient in gradients if gradient.device == self.device)
        self._passed.update({id(base): base for base in bases})

    def record(self, is_measured: bool = False) -> Record:
        eager = list(self.eager)
        for at, segment in enumerate(eager if is_measured else ()):
            # The trace counts the weights' gradients by themselves.
            least, most = segment.backward_least, segment.backward_most
            if 2 * at in self._backward_needs:
                own = sum(weight.size for weight in segment.weights)
                least = most = max(self._backward_needs[2 * at] - own, 1)
            copied = self._copied.get(2 * at, 0)
            eager[at] = segment._replace(backward_least=least + copied, backward_most=most + copied)
        parts = tuple(self.entries), tuple(eager), tuple(self._shared)
        return Record(*parts, self.loss_bytes, self.plain_logits_bytes)

    def _is_gathered(self, tensor: Tensor) -> bool:
        """FSDP makes a weight's storage at its first use, and then frees it by resizing it."""
        if not isinstance(base_of(tensor), torch.nn.Parameter):
            return False
        at = self.storages.remove(key_of(tensor))
        self._shared[at] = replace(self._shared[at], freed=self._shared[at].born)
        return True

    def _add(self, tensor: Tensor, size: int, segment: int) -> int:
        self.storages.add(tensor, len(self._shared), size)
        self._shared.append(Shared(size, segment))
        return len(self._shared) - 1
