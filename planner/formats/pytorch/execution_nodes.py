"""The nodes of a PyTorch execution trace, the same whichever schema wrote them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from planner.core.errors import InputError, quote
from planner.core.units import MAX_BYTES
from planner.formats.pytorch.kineto import decode_foreign

_LONGEST_LIST = 4097  # PyTorch writes this many items of a list, and drops the rest


class _Values(msgspec.Struct, gc=False):
    values: list[Any] = []
    shapes: list[Any] = []
    types: list[str] = []
    strides: list[Any] = []


class _Attribute(msgspec.Struct, gc=False):
    name: str
    value: Any = None


class _NodeRecord(msgspec.Struct, gc=False):
    """Schema 1.0.1 has flat fields; later ones have `ctrl_deps`, objects and `attrs`."""

    id: int
    name: str
    inputs: _Values | list[Any]
    outputs: _Values | list[Any]
    ctrl_deps: int | None = None
    attrs: list[_Attribute] = []
    parent: int | None = None
    rf_id: int = 0
    op_schema: str = ""
    input_shapes: list[Any] = []
    input_types: list[str] = []
    output_shapes: list[Any] = []
    output_types: list[str] = []


class _Document(msgspec.Struct):
    nodes: list[_NodeRecord]
    schema: str = ""
    pid: Any = None


class Tensor(NamedTuple):
    storage_id: int  # recycled once the storage is freed
    device: str
    offset: int
    elements: int
    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None before schema 1.1.1

    @property
    def end(self) -> int:
        """How far into its storage it reaches. Without strides, it is taken to be dense."""
        span = self.elements
        if self.strides is not None and span:
            span = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return (self.offset + span) * self.element_bytes if span else 0


class Parameter(NamedTuple):
    name: str
    type: str  # with its alias marks, such as `Tensor(a!)`


@dataclass(eq=False)
class Node:
    id: int
    name: str
    record_id: int  # what a profiler trace of the same run may call it
    parameters: tuple[Parameter, ...] | None  # None without a schema: a label, or a bare kernel
    is_kernel: bool
    values: list[Any]
    arguments: list[list[Tensor]]  # the tensors in each of `values`
    outputs: list[Tensor]
    children: list["Node"] = field(default_factory=list)

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for tensors in self.arguments for tensor in tensors]

    def value(self, *names: str) -> Any:
        """The first argument that has one of these names, or None."""
        pairs = zip(self.parameters or (), self.values, strict=False)
        return next((value for parameter, value in pairs if parameter.name in names), None)

    def walk(self) -> Iterator["Node"]:
        """Itself and everything that it called, in order."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += reversed(node.children)


class Recording(NamedTuple):
    roots: list[Node]
    schema: str
    pid: Any
    notes: list[str]


def read_nodes(data: bytes) -> Recording:
    document, notes = decode_foreign(data, _Document)
    nodes: dict[int | None, Node] = {}
    roots: list[Node] = []
    for record in sorted(document.nodes, key=lambda record: record.id):
        try:
            if record.id in nodes:
                raise InputError("its id is repeated")
            node = _node(record)
        except InputError as error:
            raise InputError(f"node {record.id} ({quote(record.name)}): {error}") from None
        parent = nodes.get(record.parent if record.ctrl_deps is None else record.ctrl_deps)
        (parent.children if parent else roots).append(node)
        nodes[record.id] = node
    if cut := [node.name for node in nodes.values() if _has_cut_list(node)]:
        notes.append(
            f"PyTorch cuts a list of tensors off after {_LONGEST_LIST:,}, as in {quote(cut[0])}, "
            "so the peak may be too low; planner record sees whole lists"
        )
    return Recording(roots, document.schema, document.pid, notes)


def _has_cut_list(node: Node) -> bool:
    pairs = zip(node.values, node.arguments, strict=True)
    return len(node.outputs) == _LONGEST_LIST or any(
        tensors and len(value) == _LONGEST_LIST for value, tensors in pairs
    )


def _node(record: _NodeRecord) -> Node:
    record.name = record.name.strip()
    attributes = {attribute.name: attribute.value for attribute in record.attrs}
    schema = attributes.get("op_schema", record.op_schema)
    record_id = attributes.get("rf_id", record.rf_id)
    if not isinstance(schema, str) or not isinstance(record_id, int):
        raise InputError("op_schema must be text, and rf_id a whole number")
    inputs, outputs = record.inputs, record.outputs
    if isinstance(inputs, list):
        inputs = _Values(inputs, record.input_shapes, record.input_types)
    if isinstance(outputs, list):
        outputs = _Values(outputs, record.output_shapes, record.output_types)
    is_operator = schema or record.name.startswith("aten::")
    return Node(
        record.id,
        record.name,
        record_id,
        _parameters(schema) if is_operator else None,
        bool(attributes.get("kernel_backend") or attributes.get("kernel_file")),
        inputs.values,
        _tensors_by_value(inputs),
        [tensor for tensors in _tensors_by_value(outputs) for tensor in tensors],
    )


@lru_cache(maxsize=4096)
def _parameters(schema: str) -> tuple[Parameter, ...]:
    """From `aten::add_.Tensor(Tensor(a!) self, Tensor other, *, Scalar alpha=1) -> Tensor(a!)`."""
    listed = schema.partition("(")[2].rpartition(") -> ")[0]
    parts = re.sub(r'=(\[[^]\[]*\]|"[^"]*"|[^,]*)', "", listed).split(",")
    pairs = (part.strip().rpartition(" ") for part in parts)
    return tuple(Parameter(name, kind) for kind, _, name in pairs if kind)


def _tensors_by_value(listed: _Values) -> list[list[Tensor]]:
    if len(listed.types) != len(listed.values):
        raise InputError(f"it has {len(listed.values)} values but {len(listed.types)} types")
    found: list[list[Tensor]] = [[] for _ in listed.values]
    for at, kind in enumerate(listed.types):
        if "Tensor" in kind:
            layout = _item(listed.shapes, at), _item(listed.strides, at)
            found[at] = _tensors(listed.values[at], *layout, kind.startswith("Tensor"))
    return found


def _item(items: Any, at: int) -> Any:
    return items[at] if isinstance(items, list) and at < len(items) else None


def _tensors(value: Any, shape: Any, strides: Any, is_tensor: bool) -> list[Tensor]:
    """The tensors with memory in a value, which may be a list of them with other things."""
    if not isinstance(value, list) or not value:
        if is_tensor:
            raise InputError(f"{quote(value)} is not a tensor")
        return []
    if not is_tensor and not isinstance(value[0], int):
        parts = ((item, _item(shape, at), _item(strides, at)) for at, item in enumerate(value))
        return [tensor for part in parts for tensor in _tensors(*part, False)]
    if not is_tensor and not isinstance(value[-1], str):
        return []
    if len(value) != 6 or not _are_counts(value[:5]) or not isinstance(value[5], str):
        raise InputError(f"{quote(value)} is not a tensor: expected five counts and a device")
    _, storage_id, offset, count, element_bytes, device = value
    if device in ("", "meta") or not storage_id:
        return []
    shape = tuple(shape) if _are_counts(shape) else (count,)
    strides = tuple(strides) if _are_counts(strides) and len(strides) == len(shape) else None
    tensor = Tensor(storage_id, device, offset, count, element_bytes, shape, strides)
    if not 0 <= tensor.end <= MAX_BYTES:
        raise InputError(f"the size of the tensor {quote(value)} is out of range")
    return [tensor]


def _are_counts(values: Any) -> bool:
    return isinstance(values, list) and all(type(n) is int and 0 <= n < 2**64 for n in values)
