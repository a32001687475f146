"""What one planned model remembers from step to step."""

import gc
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from planner.core.budget import Budget
from planner.core.errors import BudgetError
from planner.core.units import format_bytes
from planner.pytorch_internals import eager
from planner.training.policy import Policy
from planner.training.runtime import ranks, residents
from planner.training.runtime.memory import Guard
from planner.training.runtime.optimizer_needs import OptimizerLike
from planner.training.runtime.pinned import PinnedPool, measured_link
from planner.training.runtime.placement import Placement
from planner.training.runtime.residents import Inventory, reachable
from planner.training.runtime.weights import Streamer
from planner.training.step.outcomes import Outcome
from planner.training.step.plans import Link, Plans
from planner.training.step.program import Program
from planner.training.step.record import Record, Residents, Weight
from planner.training.tensors import UNSPLIT_REMAINDER, allocated_bytes, block_bytes

_MOST_RECORDS = 64
_OVERSIZED_BLOCKS, _MARGIN = 6, 0.02  # a plan leaves room for that many, up to that share
_HOST_SPARE = residents.host_bytes() // 2  # pinned memory is lost to the rest of the machine
_steps = count(1)


class Session:
    def __init__(
        self,
        budget: Budget | None,
        optimizers: Sequence[OptimizerLike],
        link: int | str | None,
        host_budget: int | None,
        split: bool | None,
    ) -> None:
        self._budget, self._link = budget, link
        speed = None if link is None else link if isinstance(link, int) else 1
        self.policy = Policy(budget or Budget.parse(1), speed, host_budget, split)
        self.inventory, self.pool = Inventory(optimizers), PinnedPool(host_budget)
        self.streamer = Streamer(self.pool)
        self.device = torch.device("cpu")
        self.guard = Guard(self.device)
        self.roots: Any = ()  # from which the model's own tensors can be reached
        self.modules: list[nn.Module] = []
        self.is_sharded = self.has_trained = False
        self.is_module = self.is_split = False
        self.widest_input = 0  # of its linear layers
        self.last_step = 0  # of all sessions' steps
        self.plains: dict[
            Program, tuple[int, int]
        ] = {}  # of steps whose graph was cut, by their first
        self.outcome: Outcome | None = None
        self.expected: dict[Program, Plans] = {}  # by the first graph of a step
        self.choices: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
        self.shortfall = 0  # what plans have turned out to need beyond what they count
        self.gaps = 0  # what they leave unused so that a capped allocator succeeds
        self.highest_plain = 0
        self._plans: dict[Record, Plans] = {}
        self._is_settled = False
        # Plans count a weight as fetched or as resident, so none outlasts a move.
        self.placement = Placement(self.inventory, self.streamer, self.expected.clear)

    def survey(self) -> None:
        """Wrappers and adapters may be added at any time before a step."""
        found = reachable(self.roots)
        self.modules = [value for value in found if isinstance(value, nn.Module)]
        self.is_sharded = any(map(residents.is_sharded, self.modules))
        self.widest_input = max(
            (m.in_features for m in self.modules if isinstance(m, nn.Linear)), default=0
        )
        self.inventory.add(found)

    def begin(self, arguments: Any) -> Residents:
        """Settles the device and where the weights live, and counts what is held."""
        given = [value for value in reachable(arguments) if isinstance(value, Tensor)]
        self.last_step = next(_steps)
        self.inventory.drop_inputs()
        if not self._is_settled or self.device.type == "cpu":
            self.survey()
            self.use(residents.main_device([*given, *self.inventory.tensors]))
        if self.device.type == "cpu":
            self.inventory.add(given)
        else:
            if not self._is_settled:  # autograd's thread may have kept a failed try's model a while
                gc.collect()
            self._place_weights(sum(tensor.numel() for tensor in given))
            with eager.without_modes():
                residents.start_libraries(self.device, torch.cuda.current_stream(self.device))
        return self.residents()

    def use(self, device: torch.device) -> None:
        if device != self.device:
            self.device, self.guard = device, Guard(device)
        speed = measured_link(device) if self._link == "auto" else self._link
        budget = self._budget or Budget.parse(residents.capacity(device))
        self.policy = replace(self.policy, budget=budget, link=speed)  # type: ignore[arg-type]
        self.streamer.around = self.guard.retrying

    def residents(self) -> Residents:
        found = self.inventory.residents(self.device, self.guard.refresh(), self.streamer.hosted)
        return (
            replace(found, total=found.total + self._gathered_bytes()) if self.is_sharded else found
        )

    def _gathered_bytes(self) -> int:
        """Sharded gradients that are yet to come. FSDP makes them out of any plan's sight."""
        lacking = (weight for weight in self.inventory.trained if weight.grad is None)
        return sum(self.inventory.local_bytes(weight, self.device) for weight in lacking)

    def streams(self, device: torch.device) -> bool:
        """Leaves the weights on the host, or moves them there, if the policy says so."""
        # DDP and FSDP reduce gradients on the device.
        is_one_process = not (self.is_sharded or ranks.are_several())
        may_stream = self.policy.link is not None and is_one_process and device.type == "cuda"
        return may_stream and self.placement.start(self.policy, self.modules, device)

    def _place_weights(self, input_size: int) -> None:
        is_ours_to_place = self.policy.link is not None and not self.is_sharded
        if is_ours_to_place and not self._is_settled and not self.streams(self.device):
            for module in self.modules:
                nn.Module.to(module, self.device)
        self._is_settled = True
        self.placement.before_step(self.policy, self.modules, input_size, self.outcome)

    def weight_of(self, tensor: Tensor) -> tuple[Weight, bool]:
        """The weight that a tensor from before the step is, and whether it is only fetched."""
        if (hosted := self.streamer.weight_behind(tensor)) is not None:
            return Weight(id(hosted), block_bytes(hosted.nbytes, self.device), True), True
        base = eager.base_of(tensor)
        size = allocated_bytes(tensor, self.device)
        if self.is_sharded and isinstance(base, nn.Parameter) and base not in self.inventory:
            # It is gathered into one buffer and copied out, and its gradient is copied in likewise.
            return Weight(id(base), 2 * size, True), True
        is_lasting = isinstance(
            base, nn.Parameter
        )  # other tensors would make each record a new one
        return Weight(id(base) if is_lasting else size, size), False

    def is_resharded(self, weight: Tensor) -> bool:
        """Whether FSDP may free it before a deferred product reads it."""
        sharded = filter(residents.is_sharded, self.modules if self.is_sharded else ())
        base = eager.base_of(weight)
        return any(base is own for module in sharded for own in eager.resharded_weights(module))

    def compiles_by_block(self, depth: int, length: int) -> bool:
        """FSDP's hooks must stay outside the graphs."""
        return self.is_sharded or self.policy.compiles_by_block(depth, length)

    def is_near_cap(self, held: Residents) -> bool:
        """Whether the allocator's gaps could make the optimizer's step fail."""
        if not self.guard.is_active:
            return False
        to_come = held.total - self.guard.bound + held.update.whole
        return to_come > 0 and torch.cuda.memory_reserved(
            self.device
        ) + 2 * to_come > residents.capacity(self.device)

    def adopt_optimizer(self, optimizer: Optimizer) -> None:
        """One that was not foreseen is checked."""
        inventory, hosted = self.inventory, self.streamer.hosted
        if not self.outcome or optimizer in inventory.optimizers.stepping:
            return
        plans, held = self.outcome.plans, self.outcome.residents
        before = inventory.residents(self.device, 0, hosted)
        inventory.optimizers.adopt(optimizer)
        after = inventory.residents(self.device, 0, hosted)
        grown = after.total - before.total
        held = replace(
            held,
            total=held.total + grown,
            to_come=after.to_come,
            state=after.state,
            update=after.update,
            hosted=after.hosted,
        )
        programs = plans.record.programs
        was_measured = self.outcome.is_measured
        self.outcome = self.outcome_of(
            plans, held, self.plains.get(programs[0]) if programs else None
        )
        self.outcome = replace(self.outcome, is_measured=was_measured)
        free = self.outcome.budget - held.total
        if grown > 0 and plans.lean(held, free, "least").needed > free:
            raise self.error(self.outcome, 0)

    def plans_for(self, record: Record) -> Plans:
        link = self.policy.link and Link(self.policy.link, self.policy.host_budget, _HOST_SPARE)
        self._plans[record] = self._plans.pop(record, Plans(record, link or None))
        if len(self._plans) > _MOST_RECORDS:
            oldest = self._plans.pop(next(iter(self._plans)))
            for first in [first for first, plans in self.expected.items() if plans is oldest]:
                del self.expected[first]
        return self._plans[record]

    def budget_bytes(self, plain: int = 0) -> int:
        """A share is of the highest plain peak so far, so a short batch is not held to less."""
        return self.policy.budget.bytes_of(max(self.highest_plain, plain))

    def margin(self, programs: Iterable[Program], budget: int | None = None) -> int:
        """For blocks that are larger than was asked, and for small tensors that come and go."""
        if self.device.type == "cpu":
            return 0
        large = max((program.large_values for program in programs), default=0)
        small = 2**13 + 2**9 * len(self.inventory.names)
        oversized = min(large, _OVERSIZED_BLOCKS) * UNSPLIT_REMAINDER
        return small + (oversized if budget is None else min(oversized, int(_MARGIN * budget)))

    def learn_from_guard(self, free: int) -> None:
        """Room for gaps may take another form of a graph, which only an unplanned step chooses."""
        self.shortfall = min(self.shortfall + self.guard.shortfall, free // 4)
        if self.guard.gaps and self.gaps < free // 2:
            self.gaps = min(self.gaps + self.guard.gaps, free // 2)
            self.expected.clear()

    def outcome_of(self, plans: Plans, held: Residents, plain: tuple[int, int] | None) -> Outcome:
        """`plain` is of a graph as it was before it was cut."""
        size, cost = plain or plans.plain(held)
        size += held.total + held.host_bytes
        if plans.record.trains:
            self.highest_plain = max(self.highest_plain, size)
        budget = self.budget_bytes(size)
        margin = self.margin(plans.record.programs, budget) + self.shortfall + self.gaps
        return Outcome(plans, held, budget, margin, (size, cost))

    def error(self, outcome: Outcome, carried: int, measured: int = 0) -> BudgetError:
        """`carried` is what a loop may still hold of this step when the next one starts."""
        plans, held = outcome.plans, outcome.residents
        found = plans.lean(held, 0)
        need = held.total + found.needed
        if plans.record.trains:  # a later step may start with gradients
            sizes = {w.identity: w.size for w in plans.record.weights if not w.on_host}
            lacking = sum(
                size for identity, size in sizes.items() if identity not in held.accumulating
            )
            later = replace(held, accumulating=frozenset(sizes))
            need = max(need, held.total + lacking + plans.lean(later, 0).needed)
        least = max(need, measured) + carried + self.margin(plans.record.programs)
        least += least // 128
        if held.host_bytes and not self.policy.streams_weights(
            least, held.host_bytes, self.placement.started_on_device
        ):
            least += held.host_bytes
        parts = {
            "weights": sum(held.weights.values()),
            "gradients from before": sum(held.gradients.values()),
            "the optimizer's state": sum(held.state.values()),
            "other tensors from before": held.other,
            "the step's own tensors and gradients": max(need, measured) - held.total,
        }
        holders = ", ".join(
            f"{format_bytes(size)} for {what}" for what, size in parts.items() if size
        )
        return BudgetError(
            f"the step cannot keep to {format_bytes(outcome.budget)}: the least that it can is "
            f"{format_bytes(least)} ({least} bytes). That has {holders}. {self.advice()}",
            least,
        )

    def advice(self) -> str:
        if self.policy.split is False:
            return "Without split=False, rowwise work would run in parts"
        if self.policy.link is None:
            return "With link='auto', weights, state and checkpoints could live on the host"
        if self.device.type == "cuda" and not self.streamer.hosted and not self.is_sharded:
            return "If the model starts on the host, its weights and state can stay there"
        larger = "A larger host_budget or a" if self.policy.host_budget is not None else "A"
        return f"{larger} smaller batch would help"
