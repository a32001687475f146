"""Which modules to put under PyTorch's own checkpointing, to keep a step within a budget."""

from dataclasses import dataclass
from typing import Any

import msgspec

from planner.core.budget import Budget, BudgetLike
from planner.core.trace import Trace
from planner.diagnosis.advice_search import Search
from planner.formats.files import StrPath
from planner.formats.loading import as_trace
from planner.passes.baseline import as_recorded
from planner.passes.checkpointing import Checkpointing, Prediction
from planner.passes.module_calls import ancestry
from planner.strategies.registry import choose
from planner.strategies.solving import attempt, make_request

_MARGIN = 0.003  # of the budget, kept free where it can be: a real run differs a little
_CACHE_FILE = "cache_utils.py:"  # where `transformers` appends to its cache of keys and values

_CODE = """\
from functools import partial
from torch.utils.checkpoint import checkpoint

for name in [
{names}]:
    module = model.get_submodule(name){root}
    module.forward = partial(checkpoint, module.forward, use_reentrant=False)
"""


@dataclass(frozen=True)
class Alternative:
    peak_bytes: int
    recompute_overhead: float
    fits: bool


@dataclass(frozen=True)
class Advice:
    """Peaks are live bytes. Where nothing fits, `modules` are those that give the least peak."""

    name: str
    live_bytes: int
    budget_bytes: int
    fits: bool
    modules: tuple[str, ...]
    peak_bytes: int
    recompute_overhead: float
    code: str
    every_block: Alternative | None
    joint: Alternative | None
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = msgspec.to_builtins(self)
        return document


def advise(trace: Trace | StrPath, budget: BudgetLike) -> Advice:
    """The cheapest modules to checkpoint that were found to fit, at no more than every block."""
    trace = as_trace(trace)
    recorded = as_recorded(trace)
    limit = Budget.parse(budget).bytes_of(recorded.live_bytes)
    model, notes = Checkpointing(trace), list[str]()
    blocks = model.predict(model.blocks()) if model.blocks() else None
    found = model.predict([])
    if found.peak_bytes > limit:
        found = _choose(model, limit, blocks, notes)
    if _repeats_batch_norm(model, found):
        notes.append(
            "Checkpointing runs batch norm twice in each step, so its running statistics move "
            "faster. The gradients are the same."
        )
    return Advice(
        trace.name,
        recorded.live_bytes,
        limit,
        found.peak_bytes <= limit,
        found.modules,
        found.peak_bytes,
        found.recompute_overhead,
        _code(trace, found.modules),
        blocks
        and Alternative(blocks.peak_bytes, blocks.recompute_overhead, blocks.peak_bytes <= limit),
        _joint(trace, limit),
        tuple(notes),
    )


def _choose(
    model: Checkpointing, limit: int, blocks: Prediction | None, notes: list[str]
) -> Prediction:
    ops = model.trace.ops
    writers = (op for op, line in ops.line.items() if line.startswith(_CACHE_FILE))
    caching = {name for op in writers for name in ancestry(ops.module.get(op, ""))}
    if caching:
        notes.append(
            "Modules that add to the cache of keys and values cannot run twice, and are left out. "
            "Training needs no cache: record the step with use_cache=False for better advice."
        )
    search = Search(model, [name for name in model.calls.forward if name not in caching])
    most_cost = blocks.recompute_cost if blocks and blocks.recompute_cost else None
    starts = [blocks] if blocks and caching.isdisjoint(blocks.modules) else []

    def cheapest(target: int) -> Prediction | None:
        found = [search.cheapest(target, most_cost), *starts]
        fitting = (search.pruned(f, target) for f in found if f and f.peak_bytes <= target)
        return min(fitting, key=search.rank, default=None)

    if found := cheapest(int(limit * (1 - _MARGIN))) or cheapest(limit):
        return found
    leanest = min([search.leanest(most_cost), *starts], key=lambda found: found.peak_bytes)
    if leanest.peak_bytes > limit and most_cost and (dear := search.cheapest(limit, None)):
        notes.append(
            f"Checkpointing {', '.join(dear.modules)} would fit, but its overhead of "
            f"{dear.recompute_overhead:.1%} is above that of checkpointing every block."
        )
    return leanest


def _repeats_batch_norm(model: Checkpointing, found: Prediction) -> bool:
    moves_statistics = model.trace.ops.repeat_skips_updates
    return any(moves_statistics[segment.repeated].any() for segment in model.chosen(found.modules))


def _joint(trace: Trace, limit: int) -> Alternative | None:
    result = attempt(make_request(trace, limit, budget_on="live"), choose("joint"))
    if result.figures is None:
        return None
    overhead = result.figures.recompute_cost / max(as_recorded(trace).cost, 1)
    return Alternative(result.figures.live_bytes, overhead, result.status == "ok")


def _code(trace: Trace, modules: tuple[str, ...]) -> str:
    if not modules:
        return ""
    match trace.source.get("modules"):
        case {"": {"type": str(kind)}} if kind.isidentifier():
            root = f"  # model is the {kind}"
        case _:
            root = ""
    return _CODE.format(names="".join(f"    {name!r},\n" for name in modules), root=root)
