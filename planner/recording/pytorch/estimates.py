"""The time that a call would take on a GPU, and its workspace, from its shapes alone."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod
from typing import Any

import torch

from planner.core import aten, costs
from planner.core.builder import is_contiguous
from planner.core.cards import Card
from planner.core.units import round_up
from planner.pytorch_internals.dispatch import OpOverload, storage_key
from planner.recording.pytorch.call_log import Call, Operand, Storage
from planner.recording.pytorch.operators import (
    Arguments,
    Keywords,
    Operator,
    dense_parts,
    describe,
    tensors_in,
)
from planner.recording.pytorch.reductions import partial_sums_bytes
from planner.recording.pytorch.sites import Site

_HALVES = (torch.float16, torch.bfloat16)
_OTHER_PRODUCTS = ("_scaled_mm", "_int_mm", "_grouped_mm", "_addmm_activation")
_FILLS = ("zero_", "fill_", "copy_", "normal_", "uniform_", "bernoulli_", "random_")
_GATHERS = ("embedding", "index", "index_select", "gather", "nll_loss_forward", "nll_loss_backward")
_REDUCTIONS = ("sum", "mean", "var", "max", "min", "softmax", "norm", "pool", "topk", "sort")
# They fill their result, and then copy into a part of it.
_PADS = ("constant_pad_nd", "slice_backward", "select_backward")
_NEED_CONTIGUOUS = ("softmax", "layer_norm", "rms_norm")
_ATTENTION_TILE, _LEAST_TILE = 128, 64
_ROWS_PER_PARTIAL_SUM = 10  # in the gradient of an embedding


def operator_costs(
    function: OpOverload, args: Arguments, kwargs: Keywords, result: Any, card: Card
) -> tuple[int, int]:
    """The nanoseconds and the workspace's bytes of one call, on real or fake tensors."""
    operator = describe(function)
    storages: dict[int, Storage] = {}

    def operands(tensors: list[torch.Tensor]) -> list[Operand]:
        found = []
        for tensor in dense_parts(tensors):
            key = storage_key(tensor.untyped_storage())
            storage = storages.setdefault(key, Storage(0, tensor.device, "activation", None))
            shape, strides = tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride()))
            offset = int(tensor.storage_offset())
            found.append(Operand(storage, tensor.dtype, shape, strides, offset))
        return found

    inputs = operands(operator.tensors(args, kwargs))
    written, known = operands(operator.written(args, kwargs)), len(storages)
    outputs = operands(tensors_in([result]))
    created, given = list(storages.values())[known:], operator.given(args, kwargs)
    call = Call(operator, inputs, written, outputs, created, False, Site(), "forward", given)
    return nanoseconds(call, card), workspace(call, card)


def reads_arguments(operator: Operator) -> bool:
    """Whether its estimates depend on more than its tensors."""
    return aten.is_attention(operator.name) or "convolution" in operator.name


def _without_out(call: Call) -> Call:
    """An `out=` tensor is not read, and must not be taken for a product's factor."""
    if not (call.operator.has_out and call.written):
        return call
    return replace(call, inputs=call.inputs[: -len(call.written)])


def _bytes(operand: Operand) -> int:
    """A broadcast tensor is read once, and a strided one only where it has elements."""
    return min(operand.span[1], prod(operand.shape) * operand.dtype.itemsize)


def _flops(call: Call) -> float:
    name, arguments = call.operator.name, call.arguments
    inputs, outputs = ([o.shape for o in operands] for operands in (call.inputs, call.outputs))
    if name in _OTHER_PRODUCTS:
        left, right = inputs[1:3] if name == "_addmm_activation" else inputs[:2]
        return 2 * (prod(left) * right[-1] if len(left) <= len(right) else prod(right) * left[-2])
    flops: float = aten.flops(name, inputs, outputs, bool(arguments.get("transposed")))
    if aten.is_attention(name):  # its kernels work on whole tiles
        query, key = inputs[1:3] if name.endswith("backward") else inputs[:2]
        flops *= prod(round_up(n, _LEAST_TILE) / max(n, 1) for n in (*query[-2:], key[-2]))
    if name == "convolution_backward":
        flops *= sum(arguments["output_mask"][:2]) / 2
    return flops / 2 if arguments.get("is_causal") else flops


def _weight(convolution: Call) -> Operand:
    return convolution.inputs[2 if convolution.operator.name.endswith("backward") else 1]


def _transposed_bytes(call: Call) -> int:
    """Tensor cores take channels last, so cuDNN transposes a convolution's other operands."""
    if call.operator.name not in ("convolution", "convolution_backward"):
        return 0
    images = [o for o in (*call.inputs, *call.outputs[:1]) if len(o.shape) > 3]
    return sum(map(_bytes, images)) if all(is_contiguous(o.shape, o.strides) for o in images) else 0


def _is_aligned(call: Call) -> bool:
    return not any(max(o.strides[-2:]) % 8 for o in (*call.inputs[-2:], *call.outputs))


def _rate(call: Call, card: Card) -> tuple[float, float]:
    """The published teraflops that apply, and the share of them that its kernel reaches."""
    name, dtype = call.operator.name, call.inputs[0].dtype
    is_convolution = "convolution" in name
    if is_convolution and call.arguments["groups"] > 1 and _weight(call).shape[1] == 1:
        return card.float32_tflops, costs.DEPTHWISE_RATE
    if dtype.itemsize < 4:
        tflops = card.half_tflops * 2 / dtype.itemsize
    elif is_convolution or torch.backends.cuda.matmul.fp32_precision == "tf32":
        tflops = card.tf32_tflops
    else:
        tflops = card.float32_tflops
    if aten.is_attention(name):
        rate = (
            costs.ATTENTION_RATE_WITH_DROPOUT
            if call.arguments.get("dropout_p")
            else costs.ATTENTION_RATE
        )
    elif name in aten.MATRIX_PRODUCTS and dtype in _HALVES and not _is_aligned(call):
        rate = min(costs.UNALIGNED_RATE, costs.UNALIGNED_MOST_TFLOPS / tflops)
    else:
        rate = costs.CONVOLUTION_RATE if is_convolution else costs.PRODUCT_RATE
    return tflops, rate if tflops == card.float32_tflops else costs.tensor_core_share(rate, card)


def _moved_bytes(call: Call) -> int:
    name = call.operator.name
    read = sum(map(_bytes, dict.fromkeys(call.inputs)))
    written = sum(map(_bytes, dict.fromkeys([*call.outputs, *call.written])))
    if name.endswith("_like") or name.startswith("new_"):
        read = 0
    elif name in _FILLS:
        read -= written
    elif name in _GATHERS:
        read = 0 if name.endswith("backward") else written
    elif name in _PADS:
        written += read
    elif "batch_norm" in name or name == "native_layer_norm_backward":
        read *= 2  # one pass for the statistics, and one to apply them
    return read + written


def _innermost_axis(operand: Operand) -> int:
    axes = (axis for axis, size in enumerate(operand.shape) if size > 1)
    return min(axes, key=operand.strides.__getitem__, default=0)


def _least_ns(call: Call, card: Card) -> float:
    """Short rows and small windows leave most of each block's threads idle."""
    name, is_backward = call.operator.name, call.operator.name.endswith("backward")
    if aten.is_attention(name):
        heads = prod(call.inputs[0].shape[:-2])
        return costs.blocks_ns(heads, costs.ATTENTION_HEAD_NS[is_backward], card)
    if "layer_norm" in name or "rms_norm" in name:
        rows = prod(call.inputs[0].shape[:-1])
        return costs.blocks_ns(rows, costs.NORM_ROW_NS[is_backward], card)
    return 0


def _bandwidth(call: Call) -> float:
    name = call.operator.name
    if "pool" in name and name.endswith("backward"):
        return costs.SCATTER_BANDWIDTH
    if name in ("roll", "flip"):
        return costs.STRIDED_BANDWIDTH
    if name == "cat" and all(is_contiguous(o.shape, o.strides) for o in call.inputs):
        return costs.VECTOR_BANDWIDTH
    if any(word in name for word in _REDUCTIONS):
        return costs.REDUCTION_BANDWIDTH
    if not (call.operator.is_elementwise or name in ("_to_copy", "copy_", "clone", "cat")):
        return costs.VECTOR_BANDWIDTH
    operands = [operand for operand in (*call.inputs, *call.outputs) if operand.shape]
    whole = [o for o in operands if o.shape == operands[-1].shape and 0 not in o.strides]
    if len(set(map(_innermost_axis, whole))) > 1:
        return costs.PERMUTED_BANDWIDTH
    layouts = {(o.shape, o.strides) for o in operands}
    types = {o.dtype for o in operands} - {torch.bool}
    is_uniform = len(layouts) <= 1 and (len(types) <= 1 or name == "_to_copy")
    return costs.VECTOR_BANDWIDTH if is_uniform else costs.STRIDED_BANDWIDTH


def nanoseconds(call: Call, card: Card) -> int:
    if call.is_view or "empty" in call.operator.name:
        return 0
    call = _without_out(call)
    moved = _moved_bytes(call)
    if flops := _flops(call):
        working = max(costs.computing_ns(flops, *_rate(call, card)), costs.moving_ns(moved, card))
    else:
        working = costs.moving_ns(moved, card, _bandwidth(call))
    copying = costs.moving_ns(2 * _transposed_bytes(call), card)
    copying += costs.moving_ns(2 * _copied_bytes(call), card, costs.PERMUTED_BANDWIDTH)
    return costs.LAUNCH_NS + int(max(working, _least_ns(call, card)) + copying)


def _attention_backward_workspace(call: Call) -> int:
    """The queries' gradient is summed in float32, and grouped keys get a gradient for each head."""
    query, key = call.inputs[1:3]
    batch, heads, length, width = query.shape
    sums = batch * heads * round_up(length, _ATTENTION_TILE) * (round_up(width, 32) + 1) * 4
    groups = heads // key.shape[1]
    return sums + (2 * groups * prod(key.shape) * key.dtype.itemsize if groups > 1 else 0)


def workspace(call: Call, card: Card) -> int:
    """The temporaries of PyTorch's CUDA kernels that grow with their inputs."""
    call = _without_out(call)
    name, inputs = call.operator.name, call.inputs
    if aten.is_attention(name) and name.endswith("backward"):
        return _attention_backward_workspace(call)
    if name == "embedding_dense_backward":
        rows, (words, width) = prod(inputs[1].shape), call.outputs[0].shape
        return (rows // _ROWS_PER_PARTIAL_SUM + min(rows, words)) * width * 4
    if name in ("sum", "mean"):
        return partial_sums_bytes(call, card)
    if name == "roll" and len(call.arguments["shifts"]) > 1:  # one dimension at a time
        return _bytes(call.outputs[0])
    return _copied_bytes(call) + _transposed_bytes(call)


def host_workspace(call: Call) -> int:
    """The copies that PyTorch's CPU kernels make. What oneDNN takes besides is left out."""
    if call.operator.name == "gelu_backward" and call.arguments.get("approximate") != "tanh":
        return _strided_bytes(call.inputs[:1])  # oneDNN computes this one
    return _copied_bytes(call)


def _copied_bytes(call: Call) -> int:
    """A kernel copies an operand whose layout it cannot read, such as the gradient of a sum."""
    name = call.operator.name
    if name in aten.MATRIX_PRODUCTS:
        return _strided_bytes(o for o in call.inputs[-2:] if not _suits_blas(o))
    return _strided_bytes(call.inputs) if any(word in name for word in _NEED_CONTIGUOUS) else 0


def _suits_blas(operand: Operand) -> bool:
    sides = zip(operand.shape[-2:], operand.strides[-2:], strict=True)
    steps = sorted(stride for size, stride in sides if size > 1)
    return len(steps) < 2 or steps[0] == 1


def _strided_bytes(operands: Iterable[Operand]) -> int:
    strided = (o for o in operands if not is_contiguous(o.shape, o.strides))
    return sum(prod(o.shape) * o.dtype.itemsize for o in strided)
