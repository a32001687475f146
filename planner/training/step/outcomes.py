"""A step that has run, with the plan for the next one like it."""

from dataclasses import dataclass
from functools import cached_property

from planner.training.step.host_sources import with_host_sources
from planner.training.step.plans import Plans, Solution
from planner.training.step.record import Residents

_AFFORDABLE = 1.2  # times the step; a margin is worth some repeats, but near a floor it costs any


@dataclass(frozen=True)
class Outcome:
    """The plan is made on demand."""

    plans: Plans
    residents: Residents
    budget: int
    margin: int
    plain: tuple[int, int]  # the peak and the nanoseconds
    is_measured: bool = False  # its backward pass has run too

    @cached_property
    def solution(self) -> Solution:
        free = self.budget - self.residents.total
        for margin in (self.margin, self.margin // 2, self.margin // 8):
            found = self.plans.best(self.residents, free - margin)
            if found.needed <= free - margin and (
                found.cost <= _AFFORDABLE * self.plain[1]
                or found.cost <= _AFFORDABLE * self.plans.best(self.residents, free).cost
            ):
                return found
        return self.plans.best(self.residents, free)

    @cached_property
    def shown(self) -> Solution:
        """The same, with the copies of the weights that live on the host."""
        if not (self.residents.hosted and self.plans.link):
            return self.solution
        free = self.budget - self.residents.total
        return with_host_sources(self.solution, self.plans.link.speed, free)

    @property
    def peak_bytes(self) -> int:
        return self.residents.total + self.solution.needed
