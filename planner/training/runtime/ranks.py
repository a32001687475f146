"""One verdict for all the processes of a distributed step, so that none is left waiting."""

from typing import Any

import torch
import torch.distributed as distributed

from planner.core.errors import BudgetError


def are_several() -> bool:
    is_started = distributed.is_available() and distributed.is_initialized()
    return is_started and distributed.get_world_size() > 1


def agreed(error: BudgetError | None, group: Any, device: torch.device) -> BudgetError | None:
    """Every rank of the group must call this at the same point, whatever its batch."""
    verdict = torch.tensor(
        [error is not None, error.least_bytes or 0 if error else 0], device=device
    )
    distributed.all_reduce(verdict, distributed.ReduceOp.MAX, group)
    has_failed, least = verdict.tolist()
    if not has_failed:
        return None
    cause = str(error) if error else "another rank cannot keep to its budget"
    return BudgetError(
        f"{cause}. Every rank can do with {least} bytes" if least else cause, least or None
    )
