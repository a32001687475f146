"""What a page is given."""

from dataclasses import dataclass

from planner.core.trace import Trace
from planner.diagnosis.heap_state import Heap
from planner.diagnosis.sources import Sources
from planner.report.render.document import Block
from planner.report.series import Layout, Overheads


@dataclass(frozen=True, kw_only=True)
class TraceView:
    """One trace's part of a page."""

    label: str
    document: list[Block]
    trace: Trace
    sources: Sources
    layouts: list[Layout]  # the first is shown when the page opens
    moment: int | None = None  # of the recording, shown first in place of the peak
    budget: int | None = None
    budget_name: str = "budget"
    heap: Heap | None = None
    heap_caption: str = ""
    overheads: Overheads | None = None
