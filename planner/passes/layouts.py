"""Where a buffer's elements lie in its storage, for the passes that need to know."""

import re
from collections.abc import Sequence
from math import prod

from planner.core.records import BufferRecord


def element_bytes(buffer: BufferRecord) -> int:
    bits = re.search(r"\d+", buffer.dtype or "")
    return max(int(bits[0]) // 8, 1) if bits else 1


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def strides_of(buffer: BufferRecord) -> tuple[int, ...]:
    return buffer.strides or dense_strides(buffer.shape or ())


def same_layout(one: BufferRecord, other: BufferRecord) -> bool:
    """Whether each element of one is where the other's is. Buffers with no shape are trusted."""
    if one.shape is None or other.shape is None:
        return True

    def axes(buffer: BufferRecord) -> list[tuple[int, int]]:
        pairs = zip(buffer.shape or (), strides_of(buffer), strict=True)
        return [(size, stride) for size, stride in pairs if size != 1]

    same_rank = (1,) * len(other.shape) + one.shape, (1,) * len(one.shape) + other.shape
    return same_rank[0] == same_rank[1] and axes(one) == axes(other)
