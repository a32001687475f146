"""Until when each computed value could be made again from what is certain to be there."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable

from planner.training.eager.capture.recording import Recording

NEVER = -1


def recompute_deadlines(
    recording: Recording,
    planned: set[int],
    repeatable: list[bool],
    held_until: Callable[[int], int],
) -> dict[int, int]:
    """For each planned storage, the last action before which its last value can be recomputed.

    That is so until any source that it was computed from is changed or freed.
    """
    changes: dict[int, list[int]] = defaultdict(list)
    for time, action in enumerate(recording.actions):
        for number in action.written:
            changes[number].append(time)
    for time, number in recording.exposures:
        changes[number] = sorted([*changes[number], time - 1])

    def source_deadline(number: int, time: int) -> int:
        later = changes[number][bisect_left(changes[number], time) :][:1]
        return min([held_until(number), *later])

    deadlines: dict[int, int] = {}
    for time, action in enumerate(recording.actions):
        statistics = action.written if action.operator.is_batch_norm else ()
        deadline = len(recording.actions) if repeatable[time] else NEVER
        for number in (use.storage for use in action.inputs if use.storage not in statistics):
            own = deadlines[number] if number in planned else source_deadline(number, time)
            deadline = min(deadline, own)
        deadlines.update((n, deadline) for n in (*action.created, *action.written) if n in planned)
    return deadlines
