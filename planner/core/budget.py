"""A memory budget as the user states it: bytes, or a share of a peak that is known later."""

from dataclasses import dataclass
from fractions import Fraction

from planner.core.units import parse_quantity, within_limit


@dataclass(frozen=True)
class Budget:
    amount: Fraction
    is_share: bool = False

    @classmethod
    def parse(cls, stated: "BudgetLike") -> "Budget":
        """Read `4096`, `6GiB` or `50%`."""
        if isinstance(stated, Budget):
            return stated
        return cls(*parse_quantity(stated, shares=True))

    def bytes_of(self, peak: int) -> int:
        """In bytes, where a share is of `peak`."""
        if not self.is_share:
            return int(self.amount)
        return within_limit(self.amount * peak, f"{float(self.amount):.0%}")


BudgetLike = Budget | int | str
