"""Facts about PyTorch's operators that their schemas leave out. Names have no `aten::`.

Live recordings and execution traces both rely on these, so this module needs no PyTorch.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

Argument = Callable[[str], Any]  # an argument of one call by its name, or None
Shape = Sequence[int]

# Their schemas mark a write, but they change only a tensor's description.
RESHAPES_IN_PLACE = frozenset(
    {"as_strided_", "detach_", "record_stream", "rename_", "requires_grad_", "resize_"}
    | {"resize_as_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"}
)
# Their schemas promise a new tensor, but they return views.
UNMARKED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})
RUNNING_STATISTICS = ("running_mean", "running_var")
MATRIX_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})
# Their first operand has the rows, and all the others describe one quantized weight.
QUANTIZED_PRODUCTS = frozenset(
    {"bitsandbytes::gemm_4bit", "bitsandbytes::int8_linear_matmul", "_int_mm"}
    | {"_weight_int8pack_mm", "_weight_int4pack_mm"}
)

_ELEMENTWISE = frozenset(
    {"abs", "add", "addcdiv", "addcmul", "clamp", "clamp_max", "clamp_min", "cos", "div", "elu"}
    | {"erf", "exp", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "lerp", "log"}
    | {"masked_fill", "maximum", "minimum", "mish", "mul", "neg", "pow", "reciprocal", "relu"}
    | {"relu6", "rsqrt", "rsub", "sigmoid", "silu", "sin", "softplus", "sqrt", "square", "sub"}
    | {"tanh", "threshold", "where"}
)
_IDLE_BATCH_NORMS = ("backward", "no_training", "no_update", "functional")


def is_elementwise(name: str) -> bool:
    return name.removesuffix("_backward").removesuffix("_") in _ELEMENTWISE


def is_batch_norm(name: str) -> bool:
    """In training it writes its running statistics, and its outputs do not depend on them."""
    return "batch_norm" in name and not any(word in name for word in _IDLE_BATCH_NORMS)


def is_attention(name: str) -> bool:
    """A fused kernel, forward or backward, that never holds the whole matrix of scores."""
    return name.startswith("_scaled_dot_product") and "math" not in name


def draws_random(name: str, takes_seed: bool, argument: Argument) -> bool:
    """Attention and recurrent layers take a seed even with their dropout off."""
    if "backward" in name or argument("train") is False or argument("training") is False:
        return False
    for rate in map(argument, ("p",) if "dropout" in name else ("dropout_p", "dropout")):
        if rate is not None:
            return bool(rate != 0)
    return takes_seed or name.startswith("rand")


def flops(name: str, inputs: Sequence[Shape], outputs: Sequence[Shape], transposed: bool) -> int:
    """Of a matrix product, a convolution or attention, with nothing masked or skipped.

    An execution trace's digest covers the costs that come from these, so they must not change.
    """
    if len(inputs) < 2 or not outputs:
        return 0
    if name in MATRIX_PRODUCTS:
        return 2 * prod(outputs[0]) * prod(inputs[-2][-1:])
    if name == "convolution":
        return 2 * prod(inputs[0] if transposed else outputs[0]) * prod(inputs[1][1:])
    if name == "convolution_backward" and len(inputs) > 2:
        return 4 * prod(inputs[1] if transposed else inputs[0]) * prod(inputs[2][1:])
    if is_attention(name):
        backward = name.endswith("backward") and len(inputs) > 2
        query, key = inputs[backward : backward + 2]
        return (10 if backward else 4) * prod(query) * prod(key[-2:-1])
    return 0
