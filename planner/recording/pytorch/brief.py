"""A quick recording of a step on a fake GPU: when each block lives, and the total cost."""

from collections import Counter
from typing import Any

import torch

from planner.core.cards import Card
from planner.pytorch_internals import autograd, dispatch
from planner.recording.pytorch import estimates
from planner.recording.pytorch.call_log import Call, Storage
from planner.recording.pytorch.finishing import cublas_workspaces
from planner.recording.pytorch.operators import Arguments, Keywords, Operator, tensors_in
from planner.recording.pytorch.recorder import Recorder
from planner.recording.pytorch.restating import gradient_summed_into
from planner.recording.pytorch.sites import Site


class BriefRecorder(Recorder):  # type: ignore[no-untyped-call]
    """It leaves out views, sites and what autograd saves, which take most of a tape's time."""

    def intercept(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        if operator.is_view or dispatch.faking():
            return operator.function(*args, **kwargs)
        kernels: Any = dispatch.next_mode()  # called directly, which saves a second dispatch
        result = kernels.intercept(operator, args, kwargs)
        tensors = operator.tensors(args, kwargs)
        inputs = [self._operand(tensor, "input") for tensor in tensors]
        given = operator.given(args, kwargs) if estimates.reads_arguments(operator) else {}
        plain = {name: value for name, value in given.items() if not torch.is_tensor(value)}
        written, results = operator.written(args, kwargs), tensors_in([result])
        node = autograd.running_node()
        self._log_call(operator, inputs, written, results, node, Site(), plain, random=False)
        return result

    def after_module(self, module: torch.nn.Module, *_: Any) -> None:
        """Its parameters may be ones that FSDP has just gathered."""
        self._label(
            [*module.parameters(recurse=False), *module.buffers(recurse=False)], "parameter"
        )

    def offloaded(self) -> list[int]:
        """The sizes of the blocks on the host that a GPU's tensors were copied into."""
        return [call.written[0].storage.size for call in self.log.calls if is_offloading(call)]

    def blocks_and_costs(self, card: Card) -> tuple[list[Storage], Counter[str]]:
        """The first GPU's storages with its workspaces, and the nanoseconds of each phase.

        It also gives each call its cost and its workspace.
        """
        device = torch.device("cuda", 0)
        blocks = [storage for storage in self.log.storages if storage.device == device]
        blocks += cublas_workspaces(self.log.calls, device, card)
        costs, known = Counter[str](), dict[Any, tuple[int, int]]()
        for time, call in enumerate(self.log.calls):
            if not any(o.storage.device == device for o in call.outputs or call.inputs):
                continue
            if (look := _look(call)) not in known:
                known[look] = estimates.nanoseconds(call, card), estimates.workspace(call, card)
            call.cost, call.workspace = known[look]
            costs[call.phase] += call.cost
            if call.workspace:
                blocks.append(Storage(call.workspace, device, "workspace", time, time + 1))
            if (spent := gradient_summed_into(call, time)) and spent.storage.born is not None:
                spent.storage.freed = time
        return [block for block in blocks if block.size], costs


def is_offloading(call: Call) -> bool:
    is_copy = call.operator.name == "copy_"
    return is_copy and [operand.storage.device.type for operand in call.inputs] == ["cpu", "cuda"]


def _look(call: Call) -> Any:
    layouts = tuple(operand[1:4] for operand in (*call.inputs, *call.outputs))
    return call.operator, layouts, repr(call.arguments)
