"""Tensors that take no memory.

They are plain tensors, so no library takes them for a sign of tracing. Large ones all point into
one read-only mapping of zeros. Small ones have memory, and values where those are known, since
programs branch on masks, lengths and indices.
"""

import mmap
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import count
from math import prod
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from planner.pytorch_internals import fake

_MAPPED_BYTES = 2**42  # address space only
_MOST_KNOWN_FLOATS = 2**16  # more would take in weights, and their values decide nothing
_MOST_KNOWN_INTEGERS = 2**22  # an attention mask of 2,048 by 2,048
_addresses = count(0, 512)  # libraries tell tensors apart by address

MADE_UP = "the script read values from fake tensors, and was given 1 or False"


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def storage_bytes(self) -> int:
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else (self.offset + last + 1) * self.dtype.itemsize

    @property
    def is_small(self) -> bool:
        is_float = self.dtype.is_floating_point or self.dtype.is_complex
        return prod(self.shape) <= (_MOST_KNOWN_FLOATS if is_float else _MOST_KNOWN_INTEGERS)


@dataclass(slots=True)
class Placeholder:
    """Stands for one storage's memory."""

    size: int
    memory: torch.UntypedStorage | None = None  # of a small one
    is_known: bool = False
    guess: str | None = None  # what to tell the user if the program depends on the values


@cache
def _zeros() -> tuple[Any, int, int]:
    """The mapping, its address, and how far into it a storage may begin."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]  # as `ulimit -v` sets it on many clusters
    size = _MAPPED_BYTES if limit == resource.RLIM_INFINITY else min(limit // 16, _MAPPED_BYTES)
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    return mapping, np.frombuffer(mapping, np.uint8).ctypes.data, size // 1024 * 512


def new_storage(size: int, device: torch.device, is_small: bool) -> torch.UntypedStorage:
    memory = torch.UntypedStorage(size) if is_small else None  # type: ignore[no-untyped-call]
    _, start, span = _zeros()
    nowhere = start + next(_addresses) % span
    storage: Any = fake.storage_at(nowhere if memory is None else memory.data_ptr(), size, device)
    storage.placeholder = Placeholder(size, memory)
    return storage  # type: ignore[no-any-return]


@lru_cache(2**12)
def _needs(layout: Layout) -> tuple[int, bool]:
    return layout.storage_bytes, layout.is_small


def new_tensor(layout: Layout, device: torch.device, has_memory: bool = False) -> torch.Tensor:
    size, is_small = _needs(layout)
    return fake.tensor_on(new_storage(size, device, has_memory or is_small), *layout)


def placeholder_of(tensor: torch.Tensor) -> Placeholder | None:
    """None for a tensor that has real memory."""
    if tensor.layout != torch.strided:
        return None
    return getattr(tensor.untyped_storage(), "placeholder", None)


def values_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """A real tensor on the host that shares its values, if they are known."""
    if (placeholder := placeholder_of(tensor)) is None:
        return tensor
    if placeholder.memory is None or not placeholder.is_known:
        return None
    return fake.tensor_on(placeholder.memory, *Layout.of(tensor))


def set_values(tensor: torch.Tensor, values: torch.Tensor, guess: str | None) -> None:
    """`tensor` must be new, and have memory."""
    placeholder: Any = placeholder_of(tensor)
    placeholder.is_known, placeholder.guess = True, guess
    fake.tensor_on(placeholder.memory, *Layout.of(tensor)).copy_(values)


def read(tensor: torch.Tensor, note: Callable[[str], None]) -> torch.Tensor:
    """Its values, made up if need be."""
    with fake.without_dispatch_modes(), fake.without_function_modes():
        placeholder, values = placeholder_of(tensor), values_of(tensor)
        if placeholder and (values is None or placeholder.guess):
            note(placeholder.guess or MADE_UP)
        if values is None:
            one = torch.tensor(tensor.dtype != torch.bool, dtype=tensor.dtype)
            return one.expand(tensor.shape)
        return values


@contextmanager
def readable(note: Callable[[str], None]) -> Iterator[None]:
    """Covers the methods that reach a tensor's memory without an operator."""
    storage_type = torch.UntypedStorage
    size, resize, show = storage_type.nbytes, storage_type.resize_, torch.Tensor.__repr__

    def reading(method: Callable[..., Any]) -> Callable[..., Any]:
        def on_values(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if placeholder_of(tensor) is None:
                return method(tensor, *args, **kwargs)
            with fake.without_dispatch_modes(), fake.without_function_modes():
                return method(read(tensor, note), *args, **kwargs)

        return on_values

    def describe(tensor: torch.Tensor, **options: Any) -> str:
        if placeholder_of(tensor) is None:
            return show(tensor, **options)  # type: ignore[no-any-return, no-untyped-call]
        return f"tensor(..., device='{tensor.device}', size={tuple(tensor.shape)})"

    def stated_size(storage: Any) -> int:
        return int(storage.placeholder.size) if hasattr(storage, "placeholder") else size(storage)

    def resize_on_paper(storage: Any, new_size: int) -> Any:
        if not hasattr(storage, "placeholder"):
            return resize(storage, new_size)
        storage.placeholder.size, storage.placeholder.is_known = new_size, False
        return storage

    def move_on_paper(storage: Any, *, device: Any, non_blocking: bool = False) -> Any:
        """As `torch.load` does with a file that was saved from a GPU."""
        return new_storage(storage.nbytes(), fake.stand_in_for(device), is_small=False)

    sizes: Any = {"nbytes": stated_size, "size": stated_size, "resize_": resize_on_paper}
    readers: Any = {name: reading(getattr(torch.Tensor, name)) for name in ("tolist", "numpy")}
    with (
        patch.multiple(torch.Tensor, __repr__=describe, **readers),
        patch.multiple(storage_type, to=move_on_paper, **sizes),
    ):
        yield
