"""Recording the operators of PyTorch code as a trace."""

import platform
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from planner.core.errors import InputError, import_extra, quote
from planner.core.records import tabulate
from planner.core.trace import Trace

if TYPE_CHECKING:
    import torch

    from planner.recording.pytorch.call_log import CallLog


class Tape:
    """Records the PyTorch operators that run inside its `with` block; `trace` is the result.

    A trace covers one device: `device`, or else the accelerator that was used most, or else the
    CPU. Entering a tape again starts a new recording.
    """

    def __init__(self, name: str = "step", *, device: "str | torch.device | None" = None) -> None:
        pytorch = import_extra("torch", "torch")
        try:
            self._device = None if device is None else pytorch.device(device)
        except RuntimeError:
            raise InputError(f"{quote(device)} is not a device: try cpu or cuda:0") from None
        self._name = name
        self._running: ExitStack | None = None
        self._log: CallLog | None = None
        self._trace: Trace | None = None

    def __enter__(self) -> Self:
        from planner.recording.pytorch.recorder import Recorder

        if self._running:
            raise InputError("this tape is already recording")
        recorder, self._running = Recorder(), ExitStack()
        self._log, self._trace = recorder.log, None
        self._running.enter_context(recorder.recording())
        return self

    def __exit__(self, *_: object) -> None:
        running, self._running = self._running, None
        if running:
            running.close()  # after an error too: the trace up to an out-of-memory is worth having

    @property
    def trace(self) -> Trace:
        if self._running or self._log is None:
            raise InputError("a tape has a trace only after its `with` block has ended")
        if self._trace is None:
            self._trace = self._restate(self._log)
        return self._trace

    def _restate(self, log: "CallLog") -> Trace:
        from planner.recording.pytorch.versions import ALIGNMENT, restate

        if not log.storages:
            raise InputError("no PyTorch operator ran while the tape was recording")
        device = log.busiest_device() if self._device is None else _find(self._device, log)
        return Trace(
            *tabulate(*restate(log, device)),
            name=self._name,
            alignment=ALIGNMENT,
            device=str(device),
            source=describe_source(device, log.estimated),
        )


def _find(wanted: "torch.device", log: "CallLog") -> "torch.device":
    used = list(log.bytes_by_device())
    for device in used:
        if device.type == wanted.type and wanted.index in (None, device.index or 0):
            return device
    raise InputError(f"nothing ran on {wanted}; the tape saw {', '.join(map(str, used))}")


def describe_source(device: "torch.device", estimated: bool) -> dict[str, Any]:
    import torch

    source = {"recorder": "planner.Tape", "torch": str(torch.__version__)}
    if estimated:
        tensors = "meta tensors" if device.type == "meta" else f"fake tensors ({device.type})"
        return source | {"device": tensors, "costs": "estimated"}
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        return source | {"device": name, "cuda": str(torch.version.cuda), "costs": "measured"}
    return source | {"device": f"{device.type} ({platform.machine()})", "costs": "measured"}
