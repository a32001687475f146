"""Plain statements of the packers' rules, and an exhaustive packer, to check the compiled ones."""

from bisect import insort
from itertools import permutations
from typing import NamedTuple

from hypothesis import strategies as st

from planner.strategies.registry import choose
from planner.strategies.solving import attempt, make_request
from tests.support.problems import from_columns

TIGHT = [f"lifetimes/{letter}.1048576.csv" for letter in "ABCEFGH"]
LOOSE = "lifetimes/D.1048576.csv"
MODELS = [f"lifetimes/{name}.csv" for name in ("G_1", "resnet50", "pangu_2.6B", "Y_1")]


def packed(trace, strategy="pack", **request):
    """The strategy's answer, once the verifier has passed it."""
    result = attempt(make_request(trace, **request), choose(strategy))
    assert result.figures, result.reason
    return result.answer


class Box(NamedTuple):
    start: int
    end: int
    size: int
    fixed: int = -1
    alignment: int = 1

    def meets(self, other):
        return self.start < other.end and other.start < self.end


def boxes_of(trace):
    columns = (getattr(trace.buffers, name) for name in ("start", "end", "size"))
    return list(map(Box, *(values.tolist() for values in columns)))


def trace_of_boxes(boxes):
    start, end, size, offset, alignment = zip(*boxes, strict=True)
    return from_columns(start, end, size, offset=offset, alignment=alignment)


def fixed_offsets_clash(boxes):
    fixed = [box for box in boxes if box.fixed >= 0 and box.size]
    return any(
        one.meets(other) and one.fixed <= other.fixed < one.fixed + one.size
        for one, other in permutations(fixed, 2)
    )


@st.composite
def box_lists(draw, most, ruled=False):
    boxes = []
    for _ in range(draw(st.integers(1, most))):
        start, length = draw(st.integers(0, most)), draw(st.integers(1, 5))
        box = Box(start, start + length, draw(st.integers(1, 6)))
        if ruled:
            alignment = draw(st.sampled_from([1, 1, 2, 3, 4]))
            fixed = draw(st.integers(0, 8)) * alignment if draw(st.integers(0, 3)) == 3 else -1
            box = box._replace(fixed=fixed, alignment=alignment)
        boxes.append(box)
    return boxes


def arena_of(boxes, offsets):
    return max(offset + box.size for box, offset in zip(boxes, offsets, strict=True))


def first_fit(boxes, order):
    offsets = [box.fixed for box in boxes]
    placed = sorted((box.fixed, box.size, box.start, box.end) for box in boxes if box.fixed >= 0)
    for row in order:
        start, end, size, fixed, alignment = boxes[row]
        if fixed >= 0:
            continue
        offset = 0
        for at, taken in [(at, taken) for at, taken, a, b in placed if a < end and start < b]:
            if offset + size <= at:
                break
            offset = max(offset, -(-(at + taken) // alignment) * alignment)
        offsets[row] = offset
        insort(placed, (offset, size, start, end))
    return offsets


def greedy_by_size(boxes):
    def key(row):
        return -boxes[row].size, boxes[row].start

    return first_fit(boxes, sorted(range(len(boxes)), key=key))


def skyline(boxes):
    """One pass: the lowest stretch takes the box of greatest area that lies inside it, or rises."""
    waiting = sorted(
        (box.size * (box.start - box.end), *box[:2], row) for row, box in enumerate(boxes)
    )
    outline = [(0, min(box.start for box in boxes), max(box.end for box in boxes))]
    offsets = [0] * len(boxes)
    while waiting:
        at = outline.index(min(outline))
        height, start, end = outline[at]
        inside = (item for item in waiting if start <= item[1] and item[2] <= end)
        if found := next(inside, None):
            waiting.remove(found)
            row = found[-1]
            box = boxes[row]
            offsets[row] = height
            pieces = [(height, start, box.start), (height + box.size, box.start, box.end)]
            pieces.append((height, box.end, end))
            outline[at : at + 1] = [piece for piece in pieces if piece[1] < piece[2]]
        else:
            sides = [side for side in (at - 1, at + 1) if 0 <= side < len(outline)]
            side = min(sides, key=outline.__getitem__)
            level, side_start, side_end = outline[side]
            outline[side] = level, min(start, side_start), max(end, side_end)
            del outline[at]
    return offsets


def smallest_arena(boxes):
    """First fit in the order of an optimal layout's offsets is optimal too."""
    free = [row for row, box in enumerate(boxes) if box.fixed < 0]
    return min(arena_of(boxes, first_fit(boxes, order)) for order in permutations(free))


def fits(boxes, arena):
    """Tries every offset for each box in order of birth, remembering the layouts of live boxes."""
    layouts = {frozenset()}
    for box in sorted(boxes):
        allowed = range(0, arena - box.size + 1, box.alignment)
        live = {frozenset(held for held in layout if held[2] > box.start) for layout in layouts}
        layouts = {
            layout | {(offset, offset + box.size, box.end)}
            for layout in live
            for offset in allowed
            if box.fixed in (-1, offset)
            and all(top <= offset or offset + box.size <= bottom for bottom, top, _ in layout)
        }
    return bool(layouts)
