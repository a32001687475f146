"""Where a model's weights live: on the device, or on the host with their gradients and state.

A model that may not fit starts on the host, whole. Once a step has shown what its activations
need, as many weights as fit beside them move to the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from planner.core.errors import BudgetError
from planner.core.units import format_bytes
from planner.training.policy import Policy
from planner.training.runtime.residents import Inventory, host_bytes
from planner.training.runtime.weights import Streamer
from planner.training.step.outcomes import Outcome
from planner.training.step.plans import Plans
from planner.training.step.record import Hosted, Update

_BISECTIONS = 8


class Placement:
    def __init__(
        self, inventory: Inventory, streamer: Streamer, on_change: Callable[[], None]
    ) -> None:
        self._inventory, self._streamer, self._on_change = inventory, streamer, on_change
        self.started_on_device = False
        self._has_kept = self._is_decided = False
        self._largest_input = 0

    def start(self, policy: Policy, modules: Sequence[nn.Module], device: torch.device) -> bool:
        """Leaves the weights on the host, or moves them there, if the policy says so."""
        inventory, limit = self._inventory, policy.host_budget
        if not self._streamer.hosted and not self._has_kept:
            weights = [t for t in inventory.tensors if isinstance(t, nn.Parameter)]
            size = sum(inventory.training_bytes(weight, device) for weight in weights)
            self.started_on_device = all(weight.is_cuda for weight in weights)
            budget = None if policy.budget.is_share else policy.budget.bytes_of(0)
            if not policy.streams_weights(budget, size, self.started_on_device):
                return False
            if size > (room := host_bytes() if limit is None else limit):
                bound = "the host has" if limit is None else "host_budget is"
                raise BudgetError(
                    f"too little host memory: the weights, their gradients and the optimizer's "
                    f"state take {format_bytes(size)}, and {bound} {format_bytes(room)}"
                )
        self._stream_all(modules, device)
        return True

    def before_step(
        self, policy: Policy, modules: Sequence[nn.Module], input_size: int, last: Outcome | None
    ) -> None:
        is_larger, self._largest_input = (
            input_size > self._largest_input,
            max(self._largest_input, input_size),
        )
        if is_larger and self._has_kept:
            self._stream_all(modules, self._streamer.device)  # what it needs is yet to be seen
        elif is_larger:
            self._is_decided = False
        elif last and last.is_measured and last.residents.hosted and not self._is_decided:
            self._is_decided = True
            # Gradients that are still there are being accumulated, as they will be in later steps.
            waiting = frozenset(id(w) for w in self._inventory.trained if w.grad is not None)
            held = replace(last.residents, accumulating=last.residents.accumulating | waiting)
            for weight in _to_keep(policy, replace(last, residents=held)):
                self._keep(self._streamer.hosted[weight.identity])

    def _stream_all(self, modules: Sequence[nn.Module], device: torch.device) -> None:
        streamer = self._streamer
        streamer.take(modules, device)
        for weight in streamer.hosted.values():
            self._inventory.move_state(weight, lambda t: streamer.sent(t) if t.is_cuda else t)
        self._has_kept = self._is_decided = False
        self._on_change()

    def _keep(self, weight: Tensor) -> None:
        self._streamer.keep(weight)
        self._inventory.move_state(weight, lambda tensor: tensor.to(self._streamer.device))
        self._has_kept = True
        self._on_change()


def _to_keep(policy: Policy, last: Outcome) -> list[Hosted]:
    hosted = last.residents.hosted
    if policy.hides_fetches(sum(w.size for w in hosted if not w.trains), last.plain[1]):
        hosted = tuple(weight for weight in hosted if weight.trains)
    order = sorted(hosted, key=lambda weight: (not weight.trains, -weight.size))

    def within(room: int) -> list[Hosted]:
        chosen = []
        for weight in order:
            if weight.bytes <= room:
                chosen.append(weight)
                room -= weight.bytes
        return chosen

    low, high = 0, sum(weight.bytes for weight in order)
    if _fits(last, order):
        return order
    for _ in range(_BISECTIONS):
        middle = (low + high) // 2
        low, high = (middle, high) if _fits(last, within(middle)) else (low, middle)
    return within(low)


def _fits(last: Outcome, kept: list[Hosted]) -> bool:
    held, identities = last.residents, {weight.identity for weight in kept}
    # The trace counts a gradient that is yet to be made.
    added = sum(w.bytes - w.size * (w.trains and w.identity not in held.accumulating) for w in kept)
    rest = tuple(weight for weight in held.hosted if weight.identity not in identities)
    update = Update(max((w.bytes + w.size for w in rest if w.trains), default=0))
    free = last.budget - last.margin - held.total - added
    plans = Plans(last.plans.record.with_weights_kept(identities), last.plans.link)
    found = plans.lean(replace(held, hosted=rest, update=update), free)
    return found.needed <= free and not found.is_tight
