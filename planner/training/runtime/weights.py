"""Weights that live on the host, and the copies of them that a call computes with.

They stay the model's own parameters, on the CPU. While a call runs, a module that is asked for one
gives a copy on the device, whose gradient goes back to the parameter.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from planner.pytorch_internals import eager
from planner.pytorch_internals.dispatch import dispatches_itself
from planner.training.runtime.pinned import PinnedPool
from planner.training.runtime.transfers import Copy, Fetch
from planner.training.tensors import allocated_bytes, key_of


class HostView:
    """A view of a weight's copy, which holds only the weight."""

    def __init__(self, streamer: "Streamer", weight: Tensor, view: Tensor) -> None:
        self._streamer, self.weight = streamer, weight
        self._layout = view.dtype, view.shape, view.stride(), view.storage_offset()

    def fetch(self) -> Fetch:
        copy, data = self._streamer.start(self.weight)
        dtype, shape, strides, offset = self._layout
        view = torch.empty(0, dtype=dtype, device=data.device)
        return Fetch(copy, view.set_(data.untyped_storage(), offset, shape, strides))


class _Arriving(torch.autograd.Function):
    """Autograd runs this node on the host's thread, so the device's thread need not wait."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, events: list[Any]) -> Tensor:
        ctx.events = events
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        while ctx.events:
            ctx.events.pop().synchronize()
        return gradient, None


class _Fetching(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, data: list[Tensor], send: Callable[..., Tensor]
    ) -> Tensor:
        ctx.send = send
        return data.pop().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.send(gradient), None, None


class _FetchingWeights(dict[str, Any]):
    def __init__(self, weights: dict[str, Any], fetch: Callable[[Any], Any]) -> None:
        super().__init__(weights)
        self._fetch = fetch

    def __getitem__(self, name: str) -> Any:
        return self._fetch(super().__getitem__(name))


class Streamer:
    def __init__(self, pool: PinnedPool) -> None:
        self.pool, self.device = pool, torch.device("cpu")
        self.hosted: dict[int, Tensor] = {}
        self.around: Callable[[Callable[[], Any]], Any] = lambda work: work()  # each allocation
        self.on_fetch: Callable[[int], None] = lambda _: None  # told the bytes that are fetched now
        self._holders: list[tuple[nn.Module, dict[str, Any]]] = []
        self._copies: dict[int, tuple[weakref.ref[Any], Tensor, int]] = {}  # by the storage's key
        self._ahead: dict[int, tuple[Copy, Tensor]] = {}
        self._recent: dict[tuple[int, bool], Tensor] = {}
        self._sending: list[list[Copy]] = [[], []]  # from the turn before, and from this one

    def take(self, modules: Sequence[nn.Module], device: torch.device) -> None:
        """Leaves their weights on the host, or moves them there. All else goes to the device."""
        self.device = device
        for module in modules:
            buffers, weights = eager.buffers_of(module), eager.weights_of(module)
            buffers |= {name: b.to(device) for name, b in buffers.items() if b is not None}
            for name, weight in weights.items():
                if weight is None or id(weight) in self.hosted:
                    continue
                if type(weight) is not nn.Parameter:  # it may be quantized by the move
                    weights[name] = weight = _moved(weight, device)
                if not dispatches_itself(type(weight)) and weight.numel():
                    self.hosted[id(weight)] = weight
                    if weight.is_cuda:
                        weight.data = self.sent(weight.data)
                        weight.grad = None if weight.grad is None else self.sent(weight.grad)
        self._holders = [(module, eager.weights_of(module)) for module in modules]

    def keep(self, weight: Tensor) -> None:
        """Moves one weight to the device, to stay."""
        del self.hosted[id(weight)]
        gradient, weight.grad = weight.grad, None
        weight.data = weight.data.to(self.device)
        weight.grad = None if gradient is None else gradient.to(self.device)

    def sent(self, data: Tensor) -> Tensor:
        return self.pool.like(data).copy_(data)

    def weight_behind(self, tensor: Tensor) -> Tensor | None:
        found = self._copies.get(key_of(tensor)) if self._copies else None
        return found[1] if found and found[0]() is not None else None

    def is_copy_of(self, tensor: Tensor, weight: Tensor) -> bool:
        """As `fetched` would give it now."""
        trains = weight.requires_grad and torch.is_grad_enabled()
        return (tensor.shape, tensor.stride(), tensor.requires_grad) == (
            weight.shape,
            weight.stride(),
            trains,
        )

    def start(self, weight: Tensor) -> tuple[Copy, Tensor]:
        with eager.unwatched(), eager.without_torch_function(), torch.no_grad():
            source = weight.data
            data = self.around(lambda: torch.empty_like(source, device=self.device))
            copy = Copy([(source, data)], self.device)
            if (
                not source.is_pinned()
            ):  # by way of the device, so that the host never holds it twice
                copy.wait()
                weight.data = self.sent(data)
            storage, size = data.untyped_storage(), allocated_bytes(data, self.device)
            self._copies = {
                key: entry for key, entry in self._copies.items() if entry[0]() is not None
            }
            self._copies[key_of(data)] = weakref.ref(storage), weight, size
        return copy, data

    def fetched(self, weight: Any) -> Any:
        """A weight that is not on the host is given back as it is."""
        if id(weight) not in self.hosted:
            return weight
        trains = weight.requires_grad and torch.is_grad_enabled()
        if (key := (id(weight), trains)) not in self._recent:
            if id(weight) not in self._ahead and weight.dim() > 1:
                self._recent.clear()
            self._recent[key] = self._copy_of(weight, trains)
            self.on_fetch(sum(size for ref, _, size in self._copies.values() if ref() is not None))
        return self._recent[key]

    def _copy_of(self, weight: Tensor, trains: bool) -> Tensor:
        copy, data = (
            self._ahead.pop(id(weight)) if id(weight) in self._ahead else self.start(weight)
        )
        copy.wait()
        events: list[Any] = []

        def send(gradient: Tensor) -> Tensor:
            with eager.unwatched():
                target = self.pool.like(weight)
                if gradient.stride() != target.stride():
                    gradient = torch.empty_like(target, device=self.device).copy_(gradient)
                self._sending[1].append(sending := Copy([(gradient, target.detach())], self.device))
            events.append(sending.done)
            return target

        with eager.unwatched(), eager.without_torch_function():
            if not trains:
                return eager.with_data(weight, data)
            return _Fetching.apply(_Arriving.apply(weight, events), [data], send)  # type: ignore[no-any-return]

    def next_turn(self) -> None:
        """Gradients have had a graph's time to reach the host, and their memory is needed."""
        self._recent.clear()
        self._sending = [self._sending[1], []]

    def release(self) -> None:
        self._recent.clear()
        self._ahead.clear()
        self._sending = [[], []]

    @contextmanager
    def on_demand(self) -> Iterator[None]:
        for module, weights in self._holders:
            eager.set_weights_of(module, _FetchingWeights(weights, self.fetched))
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                yield
        finally:
            for module, weights in self._holders:
                eager.set_weights_of(module, weights)
            self._recent.clear()
            self._ahead.clear()

    @contextmanager
    def block(self, modules: Sequence[nn.Module], following: Sequence[nn.Module]) -> Iterator[None]:
        """Gives the modules plain copies, which a compiler can trace, and fetches the next ones."""
        self._recent.clear()
        before = [eager.weights_of(module) for module in modules]
        own = {id(w): w for weights in before for w in weights.values() if id(w) in self.hosted}
        self._ahead = {key: entry for key, entry in self._ahead.items() if key in own}
        copies = {
            key: self._copy_of(w, w.requires_grad and torch.is_grad_enabled())
            for key, w in own.items()
        }
        for weight in (w for m in following for w in eager.weights_of(m).values()):
            if id(weight) in self.hosted and id(weight) not in self._ahead:
                self._ahead[id(weight)] = self.start(weight)
        try:
            for module, weights in zip(modules, before, strict=True):
                eager.set_weights_of(module, {n: copies.get(id(w), w) for n, w in weights.items()})
            del copies
            yield
        finally:
            for module, weights in zip(modules, before, strict=True):
                eager.set_weights_of(module, weights)

    def _pack(self, tensor: Tensor) -> Any:
        """Hooks turn off autograd's own check for writes, so this makes it."""
        with eager.unwatched(), eager.without_torch_function():
            weight = None if dispatches_itself(type(tensor)) else self.weight_behind(tensor)
            held = tensor.detach() if weight is None else weight
            view = None if weight is None else HostView(self, weight, tensor)
            return held, eager.version_of(held), view

    def _unpack(self, packed: Any) -> Tensor:
        held, version, view = packed
        if eager.version_of(held) != version:
            raise modified_error(held)
        if view is None:
            return held  # type: ignore[no-any-return]
        with eager.unwatched():
            return view.fetch().wait()  # type: ignore[no-any-return]


def modified_error(tensor: Tensor) -> RuntimeError:
    return RuntimeError(
        f"a tensor of shape {list(tensor.shape)} that the backward pass needs has been modified by "
        "an inplace operation since the forward pass. Under planner.compile that goes for every "
        "weight, as kernels are repeated"
    )


def _moved(weight: Any, device: torch.device) -> Any:
    moved = weight.to(device)
    return moved if isinstance(moved, nn.Parameter) else nn.Parameter(moved, weight.requires_grad)
