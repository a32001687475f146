"""CPU time, scaled to the machine that the docs' figures come from."""

import time
from functools import cache
from random import Random

DOCUMENTED_SECONDS = 0.04  # for the sort below


def cpu_seconds(function, rounds=1):
    """The least of some rounds. Other processes do not count, so it holds on a busy machine."""
    times = []
    for _ in range(rounds):
        began = time.process_time()
        function()
        times.append(time.process_time() - began)
    return min(times)


@cache
def slowness():
    """How many times as long as the documented machine this one takes for plain work."""
    rng = Random(0)
    numbers = [rng.random() for _ in range(200_000)]
    return cpu_seconds(lambda: sorted(numbers), rounds=7) / DOCUMENTED_SECONDS
