from planner.core.columns import Column
from planner.core.lifetimes import Blocks

def place(blocks: Blocks) -> Column: ...
