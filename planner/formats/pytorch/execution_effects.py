"""What the operator of an execution trace's node does besides making its outputs."""

from planner.core import aten
from planner.formats.pytorch.execution_nodes import Node, Tensor

_OWN = ("aten::", "prims::")


def written(node: Node) -> list[Tensor]:
    """The inputs that it changes, apart from running statistics."""
    if node.is_kernel or node.name.startswith("c10d::"):  # nothing says which, so any might be
        return node.inputs
    if node.name.removeprefix("aten::") in aten.RESHAPES_IN_PLACE:
        return []
    if not node.parameters and node.name.startswith("aten::") and node.name.endswith("_"):
        return node.arguments[0] if node.arguments else []
    pairs = zip(node.parameters or (), node.arguments, strict=False)
    return [tensor for parameter, tensors in pairs if "!" in parameter.type for tensor in tensors]


def running_statistics(node: Node) -> list[Tensor]:
    if not aten.is_batch_norm(node.name) or node.value("training") is False:
        return []
    pairs = zip(node.parameters or (), node.arguments, strict=False)
    return [t for parameter, tensors in pairs if "running_" in parameter.name for t in tensors]


def is_opaque(node: Node) -> bool:
    """It is not PyTorch's own, and so might do anything."""
    return node.is_kernel if node.parameters is None else not node.name.startswith(_OWN)


def is_random(node: Node) -> bool:
    if node.parameters is None or not node.name.startswith(_OWN):
        return False
    takes_seed = any("Generator" in parameter.type for parameter in node.parameters)
    return aten.draws_random(node.name.removeprefix("aten::"), takes_seed, node.value)
