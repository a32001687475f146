"""The default rules of both allocators in plain Python, as a second opinion and a yardstick."""

from tests.support.traces import MiB


def round_up(count, unit):
    return -(-count // unit) * unit


def torch_rule(size):
    """Its pool, the segment for a miss, and the least remainder that is split off."""
    if size <= MiB:
        return "small", 2 * MiB, 512
    return "large", 20 * MiB if size < 10 * MiB else round_up(size, 2 * MiB), MiB + 1


def cupy_rule(size):
    return "one", size, 512


def peak_reserved(trace, rule, newest_first, capacity=float("inf")):
    """None if a request fails. Equal blocks go by their segment's age, then by offset."""
    b = trace.buffers
    rows = enumerate(zip(*(c.tolist() for c in (b.size, b.start, b.end, b.stream)), strict=True))
    events = []
    for row, (size, start, end, stream) in rows:
        events += [(start, 1, row, round_up(size, 512), stream), (end, 0, row, 0, 0)] * (size > 0)
    free, held, segments, reserved, peak = {}, {}, {}, 0, 0
    for number, (_, is_birth, row, size, stream) in enumerate(sorted(events)):
        if not is_birth:
            blocks, (size, segment, offset) = held.pop(row)
            for other in [each for each in blocks if each[1] == segment]:
                if other[2] + other[0] == offset or other[2] == offset + size:
                    blocks.remove(other)
                    size, offset = size + other[0], min(offset, other[2])
            blocks.add((size, segment, offset))
            continue
        pool, segment_size, least_remainder = rule(size)
        blocks = free.setdefault((stream, pool), set())
        block = min((each for each in blocks if each[0] >= size), default=None)
        if block is None:
            if reserved + segment_size > capacity:
                for cached in free.values():
                    whole = {each for each in cached if each[0] == segments[each[1]]}
                    cached -= whole
                    reserved -= sum(each[0] for each in whole)
            if reserved + segment_size > capacity:
                return None
            block = (segment_size, -number if newest_first else number, 0)
            segments[block[1]] = segment_size
            reserved += segment_size
            peak = max(peak, reserved)
        blocks.discard(block)
        if block[0] - size >= least_remainder:
            blocks.add((block[0] - size, block[1], block[2] + size))
            block = (size, *block[1:])
        held[row] = blocks, block
    return peak
