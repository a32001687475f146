"""For the packers that honour fixed offsets: whether those can be honoured at all."""

from planner._native import packing
from planner.core.errors import NotApplicableError, quote
from planner.core.lifetimes import Lifetimes
from planner.core.schedule import ScheduleLike
from planner.strategies.strategy import Request


def placeable_lifetimes(request: Request, schedule: ScheduleLike | None = None) -> Lifetimes:
    """The schedule's lifetimes, unless two buffers are fixed to the same bytes at the same time."""
    lifetimes = Lifetimes(request.trace, request.alignment, schedule)
    blocks = lifetimes.blocks
    if not blocks.constrained or not len(clash := packing.fixed_clash(blocks)):
        return lifetimes

    time = blocks.start[clash].max()

    def describe(block: int) -> str:
        copy = ((lifetimes.block == block) & (lifetimes.end > time)).argmax()
        name = quote(request.trace.buffers.ids[lifetimes.buffer[copy]])
        return f"{name} at [{blocks.offset[block]}, {blocks.offset[block] + blocks.size[block]})"

    first, second = map(describe, clash)
    raise NotApplicableError(
        f"fixed offsets contradict each other: {first} and {second} are both live at step {time}"
    )
