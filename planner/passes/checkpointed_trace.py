"""A recorded step, rewritten as it would run with some of its modules checkpointed."""

from collections.abc import Iterable
from itertools import accumulate

from msgspec.structs import replace

from planner.core.records import BufferRecord, OpRecord
from planner.core.trace import Trace
from planner.passes.checkpointing import Checkpointing, Segment
from planner.passes.editing import Draft


class _Rewriter:
    def __init__(self, model: Checkpointing, segments: list[Segment]) -> None:
        self._model, self._segments, self.draft = model, segments, Draft(model.trace)
        self._allocation = dict(zip(model.trace.buffers.ids, model.allocation, strict=True))
        added = [0] * (len(model.trace.ops) + 1)
        for segment in segments:
            added[segment.backward[0]] += len(segment.repeated)
        self._position = [at + shift for at, shift in enumerate(accumulate(added))]

    def rewrite(self) -> None:
        self._move_lifetimes()
        repeats: dict[int, list[OpRecord]] = {}
        for segment in self._segments:
            repeats[segment.backward[0]] = self._repeat(segment)
            self._save_random_state(segment)
        ops = self.draft.ops
        self.draft.ops = [new for at, op in enumerate(ops) for new in (*repeats.get(at, ()), op)]

    def _save_random_state(self, segment: Segment) -> None:
        resumed = self._position[segment.backward[0]]
        for start, end in [
            (self._position[segment.forward.start], self._after(segment.backward[-1] + 1)),
            (resumed - len(segment.repeated), resumed),
        ]:
            if (size := self._model.random_state_bytes) and start < end:
                name = self.draft.unused_id(f"random-state-{start}")
                self.draft.add(BufferRecord(name, size, "workspace", start, end))

    def _after(self, end: int) -> int:
        """A recorded end of life, among the operators with their repeats."""
        return self._position[min(end, len(self._position) - 1) - 1] + 1 if end else 0

    def _move_lifetimes(self) -> None:
        recorded, ends = self._model.recorded.end, self._model.ends(self._segments)
        replaced = {buffer.overwrites for buffer in self.draft.buffers.values()}
        for name, buffer in self.draft.buffers.items():
            allocation = self._allocation[name]
            if not buffer.external and ends[allocation] != recorded[allocation]:
                is_last = buffer.view_of is None and name not in replaced
                buffer.end = int(ends[allocation]) if is_last else None
            if buffer.start:
                buffer.start = self._position[min(buffer.start, len(self._position) - 1)]
            if buffer.end is not None:
                buffer.end = self._after(buffer.end)

    def _repeat(self, segment: Segment) -> list[OpRecord]:
        """Adds the second copies, points the backward pass at them, and gives what makes them."""
        draft, second = self.draft, dict[str, str]()

        def again(name: str) -> str:
            storage = draft.storage(name).id
            if name not in second and storage in second:  # a view, which any copy can serve
                view = replace(draft.buffers[name], view_of=second[storage], end=None, keep=False)
                second[name] = draft.add(replace(view, id=draft.unused_id(f"{name}-again")))
            return second.get(name, name)

        repeats, latest = [], {}
        for op in map(draft.ops.__getitem__, segment.repeated):
            inputs, outputs = list(map(again, op.inputs)), []
            for name in op.outputs:
                buffer = draft.buffers[name]
                if buffer.view_of is None:
                    copy = replace(buffer, id=draft.unused_id(f"{name}-again"), keep=False)
                    copy.overwrites, copy.end = second.get(buffer.overwrites or ""), None
                    second[name] = draft.add(copy)
                    latest[self._allocation[name]] = copy
                    outputs.append(copy.id)
            repeats.append(replace(op, inputs=inputs, outputs=outputs, saves=[], phase="backward"))

        shift = self._position[segment.backward[0]] - segment.repeated.stop
        for allocation, copy in latest.items():
            if allocation in segment.remade:
                copy.end = self._after(segment.remade[allocation])
            else:
                end = int(self._model.recorded.end[allocation])
                copy.end = min(end, segment.repeated.stop) + shift
        for op in map(draft.ops.__getitem__, segment.backward):
            for view in map(draft.buffers.__getitem__, op.outputs):
                storage = draft.storage(view.id).id
                if view.view_of and storage in second:
                    view.view_of, second[view.id] = second[storage], view.id
            op.inputs = list(map(again, op.inputs))
        return repeats


def checkpointed(trace: Trace, modules: Iterable[str] | None = None) -> Trace:
    """The trace with each of `modules` under non-reentrant checkpointing. Default: every block."""
    model = Checkpointing(trace)
    rewriter = _Rewriter(model, model.chosen(model.blocks() if modules is None else modules))
    rewriter.rewrite()
    return rewriter.draft.finished()
