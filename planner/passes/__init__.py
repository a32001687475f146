"""Functions from one trace to another."""

from planner.passes.backward import derive_backward
from planner.passes.baseline import as_recorded
from planner.passes.batch_size import BatchModel
from planner.passes.inference import drop_parameter_gradients, forward_only
from planner.passes.overwriting import in_place
from planner.passes.registry import PASSES, apply_passes
from planner.passes.scratch import share_scratch
from planner.passes.splitting import split

__all__ = [
    "PASSES",
    "BatchModel",
    "apply_passes",
    "as_recorded",
    "derive_backward",
    "drop_parameter_gradients",
    "forward_only",
    "in_place",
    "share_scratch",
    "split",
]
