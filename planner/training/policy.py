"""What to split and what to move, from sizes alone. What to repeat is left to the planners.

Every choice is made before the work that it concerns has run, so no code runs twice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from planner.core.budget import Budget

# In float32 copies of the logits: what a loss in eager code holds at its worst, and a compiled one.
EAGER_LOSS_COPIES, COMPILED_LOSS_COPIES = 6, 3
# A split changes the rounding, so it has to earn its place.
_DEAR_OVERHEAD = 0.10
_LARGE_LOGITS, _LEAST_LOGITS = 0.10, 0.02  # of the plain peak: to save time, and to fit at all
_FEWEST_ROWS, _EFFICIENT_ROWS = 16, 1024  # of a part
_PART_SHARE = 0.25  # of the free memory, so that the rest can hold activations
_DEEP, _LONG = 4, 512  # blocks in one list, and tokens
_HIDDEN = 0.5  # of the compute time
_SURELY_RESIDENT, _BARELY_RESIDENT = 1 / 8, 0.8  # of the budget


class Outlook(NamedTuple):
    """Bytes that will be held beside some work, when that work is at its peak."""

    budget: int
    lean: int  # if every other graph keeps only its checkpoints
    plain: int  # if nothing is repeated
    sent: int = 0  # the checkpoints that `lean` leaves out, since they could wait on the host

    @property
    def free(self) -> int:
        return self.budget - self.lean


@dataclass(frozen=True)
class Policy:
    budget: Budget
    link: int | None = None  # bytes a second
    host_budget: int | None = None
    split: bool | None = None

    def compiles_by_block(self, depth: int, length: int) -> bool:
        """One graph has the bits of `torch.compile(model)`. Blocks compile once for any depth,
        leave a long text's mask to eager code, and are the units in which weights are fetched."""
        return depth > _DEEP or length > _LONG or self.link is not None

    def defers_logits(self, outlook: Outlook, held_bytes: int) -> bool:
        """For logits whose readers are unknown, and may hold that many bytes."""
        if self.split is not None:
            return self.split
        whole = outlook.plain + held_bytes
        is_large = (
            held_bytes >= (_LEAST_LOGITS if held_bytes > outlook.free else _LARGE_LOGITS) * whole
        )
        return is_large and whole > outlook.budget

    def splits_head(
        self,
        outlook: Outlook,
        logits_bytes: int,
        plain_bytes: int,
        fits: bool,
        overhead: Callable[[], float],
    ) -> bool:
        """For a graph with a head and its loss. The other figures are of that graph unsplit."""
        if self.split is not None:
            return self.split
        whole = outlook.plain + plain_bytes
        if not fits:
            return logits_bytes >= _LEAST_LOGITS * whole
        is_large = logits_bytes >= _LARGE_LOGITS * whole
        return is_large and whole > outlook.budget and overhead() > _DEAR_OVERHEAD

    def splits_loss(self, outlook: Outlook, held_bytes: int, sums_bytes: int = 0) -> bool:
        """For a loss that is one number, whose gradients come with it at no further cost.

        Its parts need sums in float32, which may be larger than the logits that they save.
        """
        pays = held_bytes > sums_bytes and outlook.plain + held_bytes > outlook.budget
        return bool(self.split) or pays

    @property
    def may_split(self) -> bool:
        return self.split is not False

    def parts(
        self, rows: int, spare: int, part_bytes: Callable[[int], int], fits: Callable[[int], bool]
    ) -> int:
        """The fewest parts that fit, and leave room for activations while they are efficient."""
        count = 1
        while rows // (2 * count) >= _FEWEST_ROWS or 2 * count <= min(rows, 8):
            is_greedy = part_bytes(count) > _PART_SHARE * spare and rows // count > _EFFICIENT_ROWS
            if count > 1 and not is_greedy and fits(count):
                break
            count *= 2
        return count

    def streams_weights(self, budget: int | None, resident_bytes: int, on_device: bool) -> bool:
        """`resident_bytes` are the weights, their gradients and the optimizer's state.

        Once a first step has shown what the activations need, those that fit move to the device.
        """
        if self.link is None:
            return False
        if budget is None:  # a share of a peak that is yet to be seen
            return not on_device
        return resident_bytes > budget * (_BARELY_RESIDENT if on_device else _SURELY_RESIDENT)

    def hides_fetches(self, frozen_bytes: int, compute_ns: float) -> bool:
        """Whether frozen weights travel unnoticed, which leaves their room to activations."""
        return 2 * frozen_bytes * 10**9 <= (self.link or 0) * compute_ns * _HIDDEN
