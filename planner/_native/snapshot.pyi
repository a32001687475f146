from collections.abc import Iterable
from typing import TypedDict, type_check_only

from planner.core.columns import Column

@type_check_only
class Recording(TypedDict):
    buffers: dict[str, Column]
    blocks: tuple[Column, ...]
    events: tuple[Column, ...]
    initial_segments: tuple[Column, ...]
    finish: int
    unfreed_blocks: int
    unfreed_bytes: int
    other_contradictions: int

class Snapshot:
    devices: list[int]
    frames: list[tuple[str, int, str]]
    stacks: tuple[Column, Column]
    pool_ids: tuple[Column, Column]
    settings: dict[str, str]
    def __init__(self, chunks: Iterable[bytes], memory_limit: int) -> None: ...
    def rebuild(self, device: int, use_entries: bool) -> Recording: ...

def segments_held(
    initial: tuple[Column, ...], events: tuple[Column, ...]
) -> tuple[Column, ...]: ...
