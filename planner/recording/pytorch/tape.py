"""Recording the operators of PyTorch code as a trace."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

from planner.core.cards import DEFAULT_CARD, find_card
from planner.core.errors import InputError, import_extra, quote
from planner.core.trace import Trace

if TYPE_CHECKING:
    import torch

    from planner.recording.pytorch.recorder import Recorder


class Tape:
    """Records the PyTorch operators that run inside its `with` block; `trace` is the result.

    A trace covers one device: `device`, or else the accelerator that was used most, or else the
    CPU. Where the tensors are fake, costs are estimated for the card that `gpu` names, by default
    an H100. Entering a tape again starts a new recording.
    """

    def __init__(
        self,
        name: str = "step",
        *,
        device: "str | torch.device | None" = None,
        gpu: str | None = None,
    ) -> None:
        pytorch = import_extra("torch", "torch")
        try:
            self._device = None if device is None else pytorch.device(device)
        except RuntimeError:
            raise InputError(f"{quote(device)} is not a device: try cpu or cuda:0") from None
        self._name = name
        self._card = find_card(gpu) if gpu else DEFAULT_CARD
        self._running: ExitStack | None = None
        self._recorder: Recorder | None = None
        self._trace: Trace | None = None

    def __enter__(self) -> Self:
        if self._running:
            raise InputError("this tape is already recording")
        self._recorder, self._trace, self._running = self._new_recorder(), None, ExitStack()
        self._running.enter_context(self._recorder.recording())
        return self

    def __exit__(self, *_: object) -> None:
        running, self._running = self._running, None
        if running:
            running.close()  # after an error too: the trace up to an out-of-memory is worth having

    @property
    def trace(self) -> Trace:
        from planner.recording.pytorch.finishing import finish

        if self._running or self._recorder is None:
            raise InputError("a tape has a trace only after its `with` block has ended")
        if self._trace is None:
            self._trace = finish(self._recorder.log, self._name, self._device, self._card)
        return self._trace

    def _new_recorder(self) -> "Recorder":
        from planner.recording.pytorch.recorder import Recorder

        return Recorder(host_workspaces=True)
