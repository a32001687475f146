"""Where a buffer's elements lie in its storage, for the passes that need to know."""

import re
from math import prod

from planner.core.builder import contiguous_strides
from planner.core.records import BufferRecord


def element_bytes(buffer: BufferRecord) -> int:
    bits = re.search(r"\d+", buffer.dtype or "")
    return max(int(bits[0]) // 8, 1) if bits else 1


def elements(buffer: BufferRecord) -> int:
    return prod(buffer.shape or ())


def strides_of(buffer: BufferRecord) -> tuple[int, ...]:
    return buffer.strides or contiguous_strides(buffer.shape or ())


def span_bytes(buffer: BufferRecord) -> int:
    """From its first element to the end of its last."""
    axes = zip(buffer.shape or (), strides_of(buffer), strict=True)
    last = sum((size - 1) * stride for size, stride in axes)
    return (last + 1) * element_bytes(buffer) if elements(buffer) else 0


def same_layout(one: BufferRecord, other: BufferRecord) -> bool:
    """Whether two buffers of equal bytes, which have shapes, hold each element at one place."""

    def axes(buffer: BufferRecord) -> list[tuple[int, int, int]]:
        from_last = enumerate(
            zip((buffer.shape or ())[::-1], strides_of(buffer)[::-1], strict=True)
        )
        return [(axis, size, stride) for axis, (size, stride) in from_last if size != 1]

    return axes(one) == axes(other)
