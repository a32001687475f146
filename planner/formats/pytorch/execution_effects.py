"""What the operator of an execution trace's node does besides making its outputs."""

import re

from planner.formats.pytorch.execution_nodes import Node, Tensor

# Their schemas mark a write, but they change only a tensor's description.
_RESHAPES_IN_PLACE = re.compile(
    "aten::(as_strided_|detach_|record_stream|rename_|requires_grad_|resize_|resize_as_|squeeze_"
    "|swapaxes_|swapdims_|t_|transpose_|unsqueeze_)"
)
_ELEMENTWISE = re.compile(
    "aten::(abs|add|addcdiv|addcmul|clamp|clamp_max|clamp_min|cos|div|elu|erf|exp|gelu|hardsigmoid"
    "|hardswish|hardtanh|leaky_relu|lerp|log|masked_fill|maximum|minimum|mish|mul|neg|pow"
    "|reciprocal|relu|relu6|rsqrt|rsub|sigmoid|silu|sin|softplus|sqrt|square|sub|tanh|threshold"
    "|where)(_|_backward)?"
)


def written(node: Node) -> list[Tensor]:
    """The inputs that it changes, apart from running statistics."""
    if node.is_kernel or node.name.startswith("c10d::"):  # nothing says which, so any might be
        return node.inputs
    if _RESHAPES_IN_PLACE.fullmatch(node.name):
        return []
    if not node.parameters and node.name.startswith("aten::") and node.name.endswith("_"):
        return node.arguments[0] if node.arguments else []
    pairs = zip(node.parameters or (), node.arguments, strict=False)
    return [tensor for parameter, tensors in pairs if "!" in parameter.type for tensor in tensors]


def running_statistics(node: Node) -> list[Tensor]:
    """Batch norm writes them in training, and most of its schemas do not say so."""
    idle = ("backward", "no_training", "no_update", "functional")
    if "batch_norm" not in node.name or any(word in node.name for word in idle):
        return []
    if node.value("training") is False:
        return []
    pairs = zip(node.parameters or (), node.arguments, strict=False)
    return [t for parameter, tensors in pairs if "running_" in parameter.name for t in tensors]


def runs_once(node: Node) -> bool:
    """It draws random numbers, or is not PyTorch's own and so might do anything."""
    if node.parameters is None:
        return node.is_kernel
    if not node.name.startswith(("aten::", "prims::")):
        return True
    if "backward" in node.name or node.value("train", "training") is False:
        return False
    rate = node.value("p") if "dropout" in node.name else node.value("dropout_p", "dropout")
    if rate is not None:
        return bool(rate != 0)
    has_generator = any("Generator" in parameter.type for parameter in node.parameters)
    return has_generator or node.name.startswith("aten::rand")


def is_elementwise(node: Node) -> bool:
    return _ELEMENTWISE.fullmatch(node.name) is not None
