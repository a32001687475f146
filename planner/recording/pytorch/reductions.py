"""The buffer in which CUDA's blocks pool their partial sums, as when a bias's gradient is made."""

from math import ceil, gcd, prod

from planner.core.cards import Card
from planner.recording.pytorch.call_log import Call

_WARP, _MOST_THREADS = 32, 512
_LEAST_PER_THREAD, _MOST_PER_THREAD = 16, 256
_THREADS_PER_MULTIPROCESSOR = {(7, 5): 1024, (8, 6): 1536, (8, 9): 1536, (12, 0): 1536}


def partial_sums_bytes(call: Call, card: Card) -> int:
    """It is large only for sums down columns. The launch is shaped as in ATen's Reduce.cuh."""
    operand, summed = call.inputs[0], call.arguments.get("dim")
    if not summed or not operand.shape or not prod(operand.shape):
        return 0
    if any(operand.strides[dim] == 1 and operand.shape[dim] > 1 for dim in summed):
        return 0
    columns = prod(call.outputs[0].shape)
    rows = prod(operand.shape) // columns
    vector = gcd(4, columns, *(operand.strides[dim] for dim in summed))
    across, threads = _power_of_two_below(columns // vector), _MOST_THREADS // vector
    height = min(_power_of_two_below(rows), threads // min(across, _WARP))
    width = min(across, threads // height)

    resident = _THREADS_PER_MULTIPROCESSOR.get(card.capability, 2048) // (width * height)
    room, blocks = card.multiprocessors * resident, ceil(columns / vector / width)
    per_thread = ceil(rows / height)
    if per_thread < _MOST_PER_THREAD or blocks > room:
        return 0
    parts = min(ceil(room / blocks), ceil(per_thread / _LEAST_PER_THREAD))
    parts = max(parts, ceil(per_thread / _MOST_PER_THREAD))
    return max(operand.dtype.itemsize, 4) * columns * parts * width * vector if parts > 1 else 0


def _power_of_two_below(count: int) -> int:
    return 1 << (count.bit_length() - 1)
