"""From a finished `CallLog` to a trace: estimates, unseen memory, and a word on its origin."""

import platform
from typing import Any

import torch

from planner.core import aten
from planner.core.cards import Card
from planner.core.errors import InputError
from planner.core.trace import Trace
from planner.recording.pytorch import estimates
from planner.recording.pytorch.call_log import Call, CallLog, Storage
from planner.recording.pytorch.restating import ALIGNMENT, restate


def finish(log: CallLog, name: str, wanted: torch.device | None, card: Card) -> Trace:
    if not any(call.inputs or call.outputs for call in log.calls):
        raise InputError("no PyTorch operator ran while the tape was recording")
    device = log.busiest_device() if wanted is None else _find(wanted, log)
    source = describe_source(device, log.estimated)
    if log.modules:
        source["modules"] = {m.name: {"type": m.type, "calls": m.calls} for m in log.modules}
    calls = [call for call in log.calls if _runs_on(call, device)]
    if log.estimated:
        source["cost_model"] = card.name
        for call in calls:
            call.cost = estimates.nanoseconds(call, card)
    if device.type == "cuda" and log.estimated:
        for call in calls:
            call.workspace = estimates.workspace(call, card)
        log.storages += cublas_workspaces(calls, device, card)
    elif device.type == "cpu" and log.estimated:
        for call in calls:
            call.workspace = estimates.host_workspace(call)
    elif device.type == "cuda" and calls:
        log.storages += _unseen_memory(log, calls, device)
    return Trace(
        *restate(log, device),
        name=name,
        alignment=ALIGNMENT,
        device=str(device),
        source=source,
        notes=tuple(log.notes) if device.type == "cpu" else (),
    )


def _runs_on(call: Call, device: torch.device) -> bool:
    return any(operand.storage.device == device for operand in (*call.outputs, *call.inputs))


def _find(wanted: torch.device, log: CallLog) -> torch.device:
    used = list(log.bytes_by_device())
    for device in used:
        if device.type == wanted.type and wanted.index in (None, device.index or 0):
            return device
    raise InputError(f"nothing ran on {wanted}; the tape saw {', '.join(map(str, used))}")


def cublas_workspaces(calls: list[Call], device: torch.device, card: Card) -> list[Storage]:
    """The backward pass has a thread of its own, and so a second workspace."""
    threads = {c.phase == "backward" for c in calls if c.operator.name in aten.MATRIX_PRODUCTS}
    return [Storage(card.cublas_workspace_bytes, device, "workspace", None) for _ in threads]


def _unseen_memory(log: CallLog, calls: list[Call], device: torch.device) -> list[Storage]:
    """What the allocator held at its fullest, besides the storages that the tape has seen."""
    fullest = max(calls, key=lambda call: call.allocated + call.workspace)
    time = log.calls.index(fullest)
    seen = sum(
        storage.size
        for storage in log.storages
        if storage.device == device
        and (storage.born or 0) <= time
        and (storage.freed is None or time < storage.freed)
    )
    unseen = fullest.allocated - seen
    return [Storage(unseen, device, "unknown", None)] if unseen > 0 else []


def describe_source(device: torch.device, estimated: bool) -> dict[str, Any]:
    source = {"recorder": "planner.Tape", "torch": str(torch.__version__)}
    if estimated:
        tensors = "meta tensors" if device.type == "meta" else f"fake tensors ({device.type})"
        return source | {"device": tensors, "costs": "estimated"}
    if device.type == "cuda":
        gpu = {"device": torch.cuda.get_device_name(device), "cuda": str(torch.version.cuda)}
        return source | gpu | {"costs": "measured", "timing": "kernels"}
    return source | {"device": f"{device.type} ({platform.machine()})", "costs": "measured"}
