"""Finds the waits that a program leaves out, which the stand-in's synchronous streams would hide.

    with ordering.checked() as entries:
        step()

fails if two streams touch the same bytes, one of them writes, and nothing orders the two. That
covers a buffer which is read before its fetch has been awaited, and one which is written, or freed
and used again, before its send has. What host code does to pinned memory is not seen.
"""

from collections import Counter, defaultdict
from contextlib import contextmanager

from tests.stand_in import aten, log, runtime
from tests.stand_in.log import Kind


class RaceError(AssertionError):
    pass


@contextmanager
def checked():
    """Gives the log's entries, once the block has ended. A real GPU has no log, so none there."""
    if not runtime.is_loaded():
        yield []
        return
    with aten.every_kernel_logged(), log.kept() as entries:
        yield entries
    if found := [_describe(*race) for race in races(entries)]:
        raise RaceError("\n".join([f"{len(found)} accesses are not ordered:", *found[:10]]))


def races(entries):
    """Pairs of an earlier and a later access. A clock counts the accesses known done, by stream."""
    accesses = defaultdict(list)
    streams, events, host = defaultdict(Counter), defaultdict(Counter), Counter()
    for entry in entries:
        clock = streams[entry.stream]
        clock |= host
        match entry.kind:
            case Kind.read | Kind.write:
                for stream, earlier in accesses.items():
                    yield from ((e, entry) for e in earlier[clock[stream] :] if _clash(e, entry))
                accesses[entry.stream].append(entry)
                clock[entry.stream] += 1
            case Kind.record:
                events[entry.subject] = clock.copy()
            case Kind.wait:
                clock |= events[entry.subject]
            case Kind.sync_event:
                host |= events[entry.subject]
            case Kind.sync_stream:
                host |= clock
            case Kind.sync_device:
                host = Counter({stream: len(done) for stream, done in accesses.items()})


def _clash(a, b):
    overlap = a.subject < b.subject + b.size and b.subject < a.subject + a.size
    return overlap and Kind.write in (a.kind, b.kind)


def _describe(earlier, later):
    return (
        f"{later.label} on stream {later.stream} {later.kind.name}s {later.size} bytes at "
        f"{later.subject:#x} without waiting for {earlier.label} on stream {earlier.stream}, "
        f"which {earlier.kind.name}s them"
    )
