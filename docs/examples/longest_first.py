"""planner compare traces/alexnet-train.json -s pack -s docs/examples/longest_first.py:place"""

import numpy as np

from planner import Blocks, Trace


def place(trace: Trace, blocks: Blocks) -> np.ndarray:
    """The longest-lived block first, each at the lowest address where it fits."""
    offsets = np.zeros(len(blocks), np.int64)
    placed = np.zeros(len(blocks), bool)
    for block in np.argsort(blocks.start - blocks.end, kind="stable"):
        together = (blocks.start < blocks.end[block]) & (blocks.start[block] < blocks.end)
        others = np.flatnonzero(placed & together)
        for other in others[np.argsort(offsets[others])]:
            if offsets[block] + blocks.size[block] <= offsets[other]:
                break
            offsets[block] = max(offsets[block], offsets[other] + blocks.size[other])
        placed[block] = True
    return offsets
