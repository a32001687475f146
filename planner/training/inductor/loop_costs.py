"""The memory and time of a loop over parts, from one run of its body on fake tensors."""

from typing import Any

import torch
from torch.fx import Interpreter, Node

from planner.core import aten
from planner.core.cards import Card
from planner.core.costs import LAUNCH_NS, fused_kernel_ns, moving_ns
from planner.pytorch_internals.dispatch import OpOverload
from planner.recording.pytorch.estimates import operator_costs
from planner.recording.pytorch.operators import describe, tensors_in
from planner.training.inductor.workspaces import PROBED_ROWS, Probe
from planner.training.rewrites import loops
from planner.training.step.program import LoopCosts
from planner.training.tensors import key_of

_WORTH_PROBING = 2**30  # bytes, with all the rows in one part
_REORDERED = 1.5  # times the metered peak; Inductor has been seen to take 1.34
_ONE_CHAIN = 3  # products, as a head has, whose order leaves a compiler no choice


def quantized_product(rows: torch.Tensor, result: torch.Tensor) -> tuple[int, int]:
    """Its FLOPs, and the bytes of the weight, which it may unpack whole."""
    return 2 * rows.numel() * result.shape[-1], rows.shape[-1] * result.shape[-1] * rows.itemsize


class _Meter(Interpreter):
    """Counts as if nothing were fused or reordered."""

    def __init__(self, body: loops.Body, card: Card) -> None:
        super().__init__(body.module)
        self._card, self._is_fused = card, body.backend is not None
        self.peak = self.cost = self.flops = self.kernels = self.products = self.unpacked = 0

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        if not isinstance(node.target, OpOverload) or describe(node.target).is_view:
            return result
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        name = describe(node.target).name
        cost, workspace = operator_costs(node.target, args, kwargs, result, self._card)
        shapes = [[t.shape for t in tensors_in(values)] for values in (args, [result])]
        flops = aten.flops(name, shapes[0], shapes[1], False)
        if flops or not self._is_fused:
            self.kernels += 1 + self._is_fused
            self.cost += cost
        if flops and self._is_fused:  # a fused kernel reads what it made, and writes the next
            self.cost += int(moving_ns(2 * sum(t.nbytes for t in tensors_in([result])), self._card))
        if name in aten.QUANTIZED_PRODUCTS:
            flops, unpacked = quantized_product(args[0], result)
            self.cost += fused_kernel_ns(2 * unpacked, flops, self._card)
            self.unpacked = max(self.unpacked, unpacked)
        if name.startswith("convolution"):  # which unfolds its input where it has no better way
            weight = args[1 if name == "convolution" else 2]
            image = args[0 if name == "convolution" else 1]
            workspace = max(workspace, image.nbytes * weight[0, 0].numel() * image.is_cpu)
        self.flops += flops
        self.products += flops > 0
        given = {
            key_of(t) for n in self.env if n.op == "placeholder" for t in tensors_in([self.env[n]])
        }
        held = {
            key_of(t): t.untyped_storage().nbytes()
            for t in tensors_in([*self.env.values(), result])
        }
        self.peak = max(self.peak, workspace + sum(s for k, s in held.items() if k not in given))
        return result


def loop_costs(
    card: Card, tensors: list[torch.Tensor], sizes: list[int], key: str
) -> tuple[LoopCosts, int, int]:
    """Also its nanoseconds and its FLOPs, in one part."""
    body = loops.bodies[key]
    meter = _Meter(body, card)
    values = body.paired(meter.run(*tensors, *sizes, sizes[0]))
    cut = sum(t.nbytes for t, rows in zip(tensors, body.inputs, strict=True) if rows)
    reread = sum(t.nbytes for t, rows in zip(tensors, body.inputs, strict=True) if not rows)
    sums = rounded = late = copies = widened = 0
    for result, value in values:
        if result.rows:
            meter.cost += int(moving_ns(2 * value.nbytes, card))
            continue
        count = len(value[0]) * value[1].shape[1] if result.is_product else value.numel()
        exact = loops.summing_type(result)
        sums += count * exact.itemsize
        if exact != result.dtype:  # until it is rounded, the sum is there beside the result
            rounded += count * exact.itemsize
            late += count * result.dtype.itemsize
        if not result.is_product:
            copies += value.nbytes
            continue
        operands = value[0], value[1]
        meter.cost += operator_costs(
            torch.ops.aten.mm.default, operands, {}, torch.mm(*operands), card
        )[0]
        meter.flops += 2 * count * value[0].shape[1]
        if exact != value[0].dtype and not loops.multiplies_into_float32(
            value[0].device, value[0].dtype
        ):
            widened = max(widened, (value[0].numel() + value[1].numel()) * exact.itemsize)
    each_part = (
        int(moving_ns(reread + 2 * (sums + meter.unpacked), card)) + LAUNCH_NS * meter.kernels
    )
    is_reordered = body.backend and meter.products > _ONE_CHAIN
    costs = LoopCosts(
        sizes[0],
        rounded + copies + meter.unpacked,
        int(meter.peak * (_REORDERED if is_reordered else 1)) + cut + widened,
        cut + widened,
        late,
        each_part,
    )
    return costs, meter.cost, meter.flops


def loop_probes(
    costs: LoopCosts, tensors: list[torch.Tensor], sizes: list[int], key: str
) -> list[Probe]:
    """Fusion may save most of what was counted. Where that is much, it is measured."""
    body = loops.bodies[key]
    if not body.backend or costs.rows < 2 * PROBED_ROWS or costs.whole_bytes < _WORTH_PROBING:
        return []
    estimate = costs.whole_bytes * PROBED_ROWS // costs.rows

    def run(arguments: list[Any]) -> None:
        given, count = arguments[: len(tensors)], arguments[-1]
        # After a second size, Dynamo compiles the code that serves all sizes, as later parts get.
        body.run(*body.part(given, count, 0, count // 2), *sizes, count // 2)
        body.run(*arguments)

    part = body.part(tensors, costs.rows, 0, PROBED_ROWS)
    return [Probe.of_function(run, key, {"arguments": [*part, *sizes, PROBED_ROWS]}, estimate)]
