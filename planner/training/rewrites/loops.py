"""A loop over parts of the rows, as one operator that a compiler can call."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from planner.core.units import round_up
from planner.pytorch_internals.compiler import Backend, with_own_cache
from planner.pytorch_internals.eager import dispatcher_restored, without_modes

_ALIGNED_ROWS = 8


class Axis(NamedTuple):
    """The axis that holds the rows, as (outer, rows, inner). One of those two sizes may be -1."""

    axis: int
    outer: int
    inner: int


class Result(NamedTuple):
    rows: Axis | None  # None for a sum over the parts
    dtype: torch.dtype
    order: tuple[int, ...]  # of its axes in memory
    is_product: bool = False  # the body gives the two factors, so that the sum can be in float32


@dataclass(frozen=True, eq=False)
class Body:
    """The module takes the tensors, the count of all rows, other sizes, and this part's rows."""

    module: GraphModule
    inputs: tuple[Axis | None, ...]
    results: tuple[Result, ...]
    backend: Backend | None  # None runs it operator by operator

    @cached_property
    def function(self) -> Callable[..., Any]:
        forward: Callable[..., Any] = self.module.forward

        def part(*arguments: Any) -> Any:  # Dynamo passes over a frame that FX itself generated
            return forward(*arguments)

        return (
            torch.compile(with_own_cache(part), backend=self.backend) if self.backend else forward
        )

    def part(self, tensors: Sequence[Tensor], total: int, start: int, count: int) -> list[Tensor]:
        return [
            _part_of(t, rows, total, start, count).flatten(rows.axis, rows.axis + 2) if rows else t
            for t, rows in zip(tensors, self.inputs, strict=True)
        ]

    def run(self, *arguments: Any) -> Any:
        with without_modes(), dispatcher_restored(), torch.no_grad():
            return self.function(*arguments)

    def paired(self, values: Sequence[Tensor]) -> list[tuple[Result, Any]]:
        rest = iter(values)
        return [(r, (next(rest), next(rest)) if r.is_product else next(rest)) for r in self.results]


bodies: dict[str, Body] = {}
_chosen = threading.local()


def register(body: Body) -> str:
    """A name for the body that is the same in every process, as Inductor's cache needs."""
    facts = body.module.code, body.inputs, body.results, getattr(body.backend, "config", None)
    key = hashlib.sha256(repr(facts).encode()).hexdigest()[:20]
    bodies.setdefault(key, body)
    return key


@contextmanager
def parts(count: int, retrying: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """The number of parts belongs to the plan, so a new budget needs no compile.

    `retrying` runs work that the allocator may refuse, so that the loop need not start again.
    """
    _chosen.settings = count, retrying
    try:
        yield
    finally:
        del _chosen.settings


def part_rows(rows: int, count: int) -> int:
    most = -(-rows // count)
    return min(round_up(most, _ALIGNED_ROWS), rows) if most > 4 * _ALIGNED_ROWS else most


def _part_of(tensor: Tensor, rows: Axis, total: int, start: int, count: int) -> Tensor:
    """With three axes in place of the one that holds the rows."""
    axes = tensor.unflatten(rows.axis, (rows.outer, total, rows.inner))  # type: ignore[no-untyped-call]
    return axes.narrow(rows.axis + 1, start, count)  # type: ignore[no-any-return]


def _empty(result: Result, value: Any, total: Any, count: Any, dtype: torch.dtype) -> Tensor:
    first = value[0] if result.is_product else value
    shape = [first.shape[0], value[1].shape[1]] if result.is_product else list(first.shape)
    if result.rows:
        shape[result.rows.axis] = shape[result.rows.axis] // count * total
    return torch.empty_permuted(shape, result.order, dtype=dtype, device=first.device)


def summing_type(result: Result) -> torch.dtype:
    is_rounded = result.rows is None and result.dtype.is_floating_point
    return torch.promote_types(result.dtype, torch.float32) if is_rounded else result.dtype


@cache
def multiplies_into_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """cuBLAS can add a product of 16-bit factors to a float32 sum, on cards since Ampere."""
    try:
        with without_modes():
            factor, total = (
                torch.zeros(8, 8, dtype=t, device=device) for t in (dtype, torch.float32)
            )
            torch.addmm(total, factor, factor, out_dtype=torch.float32, out=total)
    except (RuntimeError, TypeError):
        return False
    return True


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif multiplies_into_float32(left.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))


@torch.library.custom_op("planner::in_parts", mutates_args=())
def in_parts(tensors: list[Tensor], sizes: list[int], key: str) -> list[Tensor]:
    body, total = bodies[key], sizes[0]
    chosen_parts, retrying = getattr(_chosen, "settings", (1, lambda work: work()))
    most, totals = part_rows(total, chosen_parts), list[Tensor]()
    tensors = [tensor.detach() for tensor in tensors]
    start = 0

    def run_part() -> Any:
        return body.run(*body.part(tensors, total, start, count), *sizes, count)

    while start < total:
        count = min(most, total - start)
        try:
            values = body.paired(retrying(run_part))
        except torch.OutOfMemoryError:
            if not start or count < 2 * _ALIGNED_ROWS:
                raise
            most = count // 2  # the sums have taken the gap that the first part had
            continue
        totals = totals or [retrying(partial(_total, *pair, total, count)) for pair in values]
        _collect(values, totals, total, start, count)
        del values
        start += count
    for at, result in enumerate(body.results):
        totals[at] = retrying(partial(totals[at].to, result.dtype))
    return totals


def _total(result: Result, value: Any, total: int, count: int) -> Tensor:
    made = _empty(result, value, total, count, summing_type(result))
    return made if result.rows else made.zero_()


def _collect(
    values: list[tuple[Result, Any]], totals: list[Tensor], total: int, start: int, count: int
) -> None:
    for (result, value), made in zip(values, totals, strict=True):
        if result.rows:
            place = _part_of(made, result.rows, total, start, count)
            place.copy_(_part_of(value, result.rows, count, 0, count))
        elif result.is_product:
            _add_product(made, *value)
        else:
            made.add_(value)


@in_parts.register_fake
def _(tensors: list[Tensor], sizes: list[int], key: str) -> list[Tensor]:
    body = bodies[key]
    values = body.paired(body.module.forward(*tensors, *sizes, sizes[0]))
    return [_empty(r._replace(rows=None), value, 1, 1, r.dtype) for r, value in values]
