"""What a batch cost: the time for which it held parts of nodes, at the prices of that night."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

CostUnit = Literal["currency", "node-hours"]


@dataclass(frozen=True)
class BatchCost:
    """`overhead` is the part of `total` that is no subset's: lanes that start, wait or close."""

    total: float
    overhead: float
    unit: CostUnit


def cost_json(cost: BatchCost | None) -> dict[str, float | str | None]:
    return {
        "cost": cost.total if cost else None,
        "overhead_cost": cost.overhead if cost else None,
        "cost_unit": cost.unit if cost else None,
    }


def format_cost(amount: float, unit: CostUnit) -> str:
    """Give "12.40" or "0.0035 node-hours". The settings do not name the currency."""
    number = f"{amount:,.2f}" if amount >= 0.1 or not amount else f"{Decimal(f'{amount:.2g}'):f}"
    return number if unit == "currency" else f"{number} {unit}"
