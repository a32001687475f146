"""The operators that do one chain's work in parts."""

from collections.abc import Sequence
from fractions import Fraction
from math import ceil
from typing import Any

from msgspec.structs import replace

from planner.core import rowwise
from planner.core.builder import is_contiguous
from planner.core.costs import LAUNCH_NS, card_of, fused_kernel_ns
from planner.core.records import BufferRecord, OpRecord
from planner.core.rowwise import Axes, Cut
from planner.passes.editing import Draft, arguments_of
from planner.passes.layouts import element_bytes, elements, span_bytes, strides_of
from planner.passes.splitting.chains import Chain, results_of, spans_storage


class Parts:
    """Writes the operators of a chain's *phases*: stretches that run part after part."""

    def __init__(self, draft: Draft, chain: Chain, count: int) -> None:
        self._draft, self._units = draft, chain.units
        self._bounds = [Fraction(chain.units * k // count, chain.units) for k in range(count + 1)]
        self._parts: dict[str, list[str]] = {}  # of each storage that was made in parts

    def has_parts_for(self, name: str, axes: Axes, made: Sequence[str] = ()) -> bool:
        storage = self._draft.storage(name).id
        return (storage in self._parts or storage in made) and spans_storage(
            self._draft, name, axes
        )

    def write(self, phase: Sequence[tuple[OpRecord, Cut]], joined: set[str]) -> list[OpRecord]:
        """`joined` are the results that must also exist whole."""
        self._ops: list[OpRecord] = []
        self._sums: dict[str, str] = {}  # each summed result so far
        for op, _ in phase:
            if is_loss(op):
                self._count_labels(op)
        for part in range(len(self._bounds) - 1):
            for op, cut in phase:
                self._write_part(op, cut, part)
        for op, cut in phase:
            for name, axes in zip(results_of(self._draft, op), cut.outputs, strict=True):
                if axes and name in joined:
                    self._join(op, name)
                elif axes:
                    self._draft.buffers[name].overwrites = None
                elif name in self._sums:
                    self._finish_sum(op, name)
        return self._ops

    def _copying_ns(self, moved_bytes: int) -> int:
        return fused_kernel_ns(moved_bytes, 0, card_of(self._draft.trace))

    def _write_part(self, op: OpRecord, cut: Cut, part: int) -> None:
        draft, share = self._draft, self._bounds[part + 1] - self._bounds[part]
        named, results = arguments_of(op), results_of(draft, op)
        inputs = [
            self._input(name, axes, part) for name, axes in zip(named, cut.inputs, strict=True)
        ]
        whole = sum(
            draft.extent(name) for name, axes in zip(named, cut.inputs, strict=True) if not axes
        )
        new = replace(op, name=op.name.removesuffix("_"), inputs=inputs, outputs=[], saves=[])
        new.arguments = dict(op.arguments or {})
        new.cost = max(ceil(op.cost * share), self._copying_ns(whole) - LAUNCH_NS) + LAUNCH_NS
        if is_loss(op) and not cut.outputs[0]:
            new.arguments["reduction"] = rowwise.SUM
        elif op.name == "mean" and not cut.outputs[0]:
            new.name, new.overload = "sum", op.overload and "dim_IntList"
        self._ops.append(new)

        for name, axes in zip(results, cut.outputs, strict=True):
            made = self._new(draft.buffers[name], f"{name}.part{part}")
            new.outputs.append(made.id)
            if axes:
                self._narrow(made, axes, share)
                made.size = int((made.size or 0) * share)
                self._parts.setdefault(name, []).append(made.id)
                self._keep_in_place(new, made, draft.buffers[name].overwrites, part)
                for argument in set(rowwise.SIZE_ARGUMENTS).intersection(new.arguments):
                    new.arguments[argument] = list(made.shape or ())
            elif not (is_loss(op) and name == results[1]):
                self._add_to_sum(new, name, made)
        for name in op.outputs[len(results) :]:
            scratch = self._new(draft.buffers[name], f"{name}.part{part}")
            scratch.size = ceil((scratch.size or 0) * share)
            scratch.shape = scratch.shape and (scratch.size // element_bytes(scratch),)
            new.outputs.append(scratch.id)

    def _keep_in_place(self, op: OpRecord, made: BufferRecord, old: str | None, part: int) -> None:
        if old is not None and (parts := self._parts.get(self._draft.storage(old).id)):
            made.overwrites = parts[part]
            op.inputs += [] if parts[part] in op.inputs else [parts[part]]

    def _add_to_sum(self, op: OpRecord, name: str, made: BufferRecord) -> None:
        earlier, self._sums[name] = self._sums.get(name), made.id
        if earlier is None:
            return
        if op.name == "mm":  # the product adds to the sum as it goes
            assert op.arguments
            left, right = op.arguments["self"], op.arguments["mat2"]
            op.name, made.overwrites = "addmm_", earlier
            op.arguments = {"self": {"input": len(op.inputs)}, "mat1": left, "mat2": right}
            op.inputs.append(earlier)
            op.cost += self._copying_ns(2 * (made.size or 0)) - LAUNCH_NS
        else:
            total = self._new(made, f"{made.id}.sum")
            total.overwrites, self._sums[name] = earlier, total.id
            self._add(op, "add_.Tensor", total, self=earlier, other=made.id)

    def _finish_sum(self, op: OpRecord, name: str) -> None:
        draft, total = self._draft, self._sums[name]
        result = draft.buffers[name]
        result.overwrites = None
        if op.name == "mean":
            count = elements(draft.buffers[op.inputs[0]]) // elements(result)
            self._add(op, "div.Scalar", result, self=total, other=count)
        elif is_loss(op) and (op.arguments or {})["reduction"] == rowwise.MEAN:
            self._add(op, "div.Tensor", result, self=total, other=op.outputs[1])
        else:  # the last version of the sum is the result
            result.overwrites = draft.buffers.pop(total).overwrites
            for new in self._ops:
                new.outputs = [name if made == total else made for made in new.outputs]

    def _count_labels(self, op: OpRecord) -> None:
        """A mean's divisor comes from all the labels, and the first part's gradient needs it."""
        draft, arguments = self._draft, op.arguments or {}
        total = draft.buffers[op.outputs[1]]
        labels = self._whole(op.inputs[arguments["target"]["input"]])
        rows = elements(draft.buffers[labels])

        def row_values(word: str, dtype: str | None) -> BufferRecord:
            values = BufferRecord(draft.unused_id(f"{total.id}.{word}"), kind="activation")
            values.shape, values.dtype = (rows,), dtype
            values.size = rows * element_bytes(values)
            draft.add(values)
            return values

        counted = row_values("counted", "bool")
        self._add(op, "ne.Scalar", counted, self=labels, other=arguments["ignore_index"])
        if (at := rowwise.position(arguments.get("weight"))) is not None:
            classes, weights = row_values("classes", "int64"), row_values("weights", total.dtype)
            self._add(op, "mul.Tensor", classes, self=labels, other=counted.id)
            self._add(op, "take", weights, self=self._whole(op.inputs[at]), index=classes.id)
            mask, counted = counted, row_values("weighted", total.dtype)
            self._add(op, "mul.Tensor", counted, self=weights.id, other=mask.id)
        self._add(op, "sum", total, self=counted.id, dtype=f"torch.{total.dtype}")

    def _join(self, op: OpRecord, name: str) -> None:
        """Parts are whole rows, so end to end they are the storage."""
        draft, flat = self._draft, []
        result = draft.buffers[name]
        result.overwrites = None
        for part in self._parts.pop(name):
            view = BufferRecord(draft.unused_id(f"{part}.flat"), view_of=part, dtype=result.dtype)
            view.shape = (draft.extent(part) // element_bytes(result),)
            flat.append(draft.add(view))
        arguments = {"tensors": [{"input": at} for at in range(len(flat))]}
        cost = self._copying_ns(2 * (result.size or 0))
        self._ops.append(_beside(op, "cat", flat, name, cost, arguments))

    def _add(self, beside: OpRecord, name: str, result: BufferRecord, /, **given: Any) -> None:
        inputs = [
            value for key, value in given.items() if isinstance(value, str) and key != "dtype"
        ]
        arguments = {k: {"input": inputs.index(v)} if v in inputs else v for k, v in given.items()}
        cost = self._copying_ns(sum(map(self._draft.extent, [*inputs, result.id])))
        self._ops.append(_beside(beside, name, inputs, result.id, cost, arguments))

    def _new(self, like: BufferRecord, wish: str) -> BufferRecord:
        made = replace(like, id=self._draft.unused_id(wish), start=None, end=None, keep=False)
        made.overwrites = None
        self._draft.add(made)
        return made

    def _whole(self, name: str) -> str:
        """A view that no operator makes, so that only its storage has to come first."""
        draft = self._draft
        if draft.buffers[name].view_of is None:
            return name
        view = self._new(draft.buffers[name], f"{name}.whole")
        view.view_of = draft.storage(name).id
        return view.id

    def _input(self, name: str, axes: Axes, part: int) -> str:
        if not axes:
            return self._whole(name)
        draft, (first, last) = self._draft, self._bounds[part : part + 2]
        buffer, storage = draft.buffers[name], draft.storage(name).id
        in_parts = self.has_parts_for(name, axes)
        if in_parts and name == storage:
            return self._parts[storage][part]
        view = BufferRecord(draft.unused_id(f"{name}.rows{part}"), view_offset=buffer.view_offset)
        view.shape, view.strides, view.dtype = buffer.shape, buffer.strides, buffer.dtype
        view.view_of = self._parts[storage][part] if in_parts else storage
        shape, strides = buffer.shape or (), strides_of(buffer)
        if not in_parts:
            outermost = next((axis for axis in axes if shape[axis] != 1), axes[0])
            view.view_offset += int(shape[outermost] * strides[outermost] * first) * element_bytes(
                buffer
            )
        self._narrow(view, axes, last - first)
        view.view_size = span_bytes(view)
        return draft.add(view)

    def _narrow(self, buffer: BufferRecord, axes: Axes, share: Fraction) -> None:
        """The rank stays, so every `dim` argument holds: [8, 1024] in 16 parts is [1, 512]."""
        shape, strides, rows = list(buffer.shape or ()), strides_of(buffer), 1
        for axis in axes:
            rows, shape[axis] = rows * shape[axis], 1
            if rows % self._units == 0:
                shape[axis] = int(rows * share)
                break
        buffer.shape = tuple(shape)
        buffer.strides = None if is_contiguous(shape, strides) else strides


def is_loss(op: OpRecord) -> bool:
    """Its second result, the total weight of the labels, is counted before the parts."""
    return op.name == "nll_loss_forward"


def _beside(
    op: OpRecord, name: str, inputs: list[str], output: str, cost: int, arguments: dict[str, Any]
) -> OpRecord:
    name, _, overload = name.partition(".")
    new = OpRecord(name, inputs, [output], cost, overload=overload or None, arguments=arguments)
    new.module, new.line, new.phase = op.module, op.line, op.phase
    return new
