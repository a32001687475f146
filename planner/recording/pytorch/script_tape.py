"""The tape for a program that has the process to itself."""

import gc
import weakref

import torch

from planner.pytorch_internals import dispatch
from planner.recording.pytorch.recorder import Recorder
from planner.recording.pytorch.tape import Tape


def _all_tensors() -> list[torch.Tensor]:
    gc.collect()
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    return [tensor for tensor in tensors if not dispatch.has_no_data(tensor)]


class ScriptTape(Tape):
    """It also counts each tensor made since it was, whether or not an operator touches that."""

    def __init__(self, name: str, device: str | None = None, gpu: str | None = None) -> None:
        super().__init__(name, device=device, gpu=gpu)
        self._earlier = weakref.WeakValueDictionary({id(t): t for t in _all_tensors()})

    def _new_recorder(self) -> Recorder:
        recorder = Recorder(host_workspaces=True)
        recorder.count(tensor for tensor in _all_tensors() if id(tensor) not in self._earlier)
        return recorder
