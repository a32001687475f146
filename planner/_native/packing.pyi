from planner.core.columns import Column
from planner.core.lifetimes import Blocks

def pack(blocks: Blocks, target: int, effort: float, time_limit: float) -> tuple[Column, bool]: ...
