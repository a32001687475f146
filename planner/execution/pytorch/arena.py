"""Where a planned step's tensors are: in the arena or, above its cut, in memory of their own."""

import torch

from planner.execution.pytorch.layout import Layout, Step
from planner.execution.pytorch.operands import allocate, window
from planner.execution.pytorch.stand_ins import Void
from planner.recording.pytorch.call_log import Operand, Storage


class Arena:
    """The memory of one layout, and what every call in it shares."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        memory = allocate(layout.height, layout.flow.device)
        inside, offsets = layout.in_arena().tolist(), layout.plan.offset.tolist()
        self.slots: dict[int, torch.UntypedStorage] = {
            copy: memory[offsets[copy] : offsets[copy] + storage.size]
            for step in layout.steps
            for storage, copy in step.makes.items()
            if inside[copy]
        }
        self.windows: dict[tuple[int, Operand], torch.Tensor] = {}  # on the slots, kept for speed
        self.uses_plan = [bool(s.reads or s.makes) for s in layout.steps if not s.is_repeat]
        self.stood_for = [  # by action and input; None where the step passes a real tensor
            [o.storage if o.storage in layout.flow.planned else None for o in action.call.inputs]
            for action in layout.flow.actions
        ]
        self.last_repeat = {s.action: at for at, s in enumerate(layout.steps) if s.is_repeat}
        self.void = Void(max((storage.size for storage in layout.flow.planned), default=0))


class Copies:
    """The memory of each copy that one call holds."""

    def __init__(self, arena: Arena) -> None:
        self._slots, self._windows = arena.slots, arena.windows
        self._held: dict[int, torch.UntypedStorage] = {}

    def make_room(self, step: Step, writes_directly: bool) -> None:
        """For the step's outputs, except those that will keep the memory their kernel gives."""
        for storage, copy in step.makes.items():
            if storage in step.reads:  # an in-place operator's new version starts as the old
                old, new = self._held[step.reads[storage]], self._memory_for(storage, step)
                if new.data_ptr() != old.data_ptr():
                    new.copy_(old)
                self._held[copy] = new
            elif writes_directly or copy in self._slots:
                self._held[copy] = self._memory_for(storage, step)

    def window(self, copy: int, operand: Operand, offset: int) -> torch.Tensor:
        if offset != operand.offset or copy not in self._slots:
            return window(self._held[copy], operand, offset)
        known = self._windows.get((copy, operand))
        if known is None:
            known = self._windows[copy, operand] = window(self._held[copy], operand, offset)
        return known

    def take(self, copy: int, operand: Operand, output: torch.Tensor) -> None:
        """Hold an output that a kernel allocated for itself."""
        if copy not in self._held:
            self._held[copy] = output.untyped_storage()
        elif output.nbytes == operand.storage.size:  # a third of the cost of a storage's copy
            self.window(copy, operand, operand.offset).copy_(output)
        else:
            self._held[copy].copy_(output.untyped_storage())

    def release(self, step: Step) -> None:
        for copy in step.releases:
            del self._held[copy]

    def close(self) -> None:
        """Let go of all memory, since a traceback may hold on to this object."""
        self._slots, self._windows, self._held = {}, {}, {}

    def _memory_for(self, storage: Storage, step: Step) -> torch.UntypedStorage:
        copy = step.makes[storage]
        if copy in self._slots:
            return self._slots[copy]
        spent = step.takes_over.get(copy)
        if spent is not None and spent not in self._slots:
            return self._held[spent]
        return allocate(storage.size, storage.device)
