"""The one gate through which a reported value becomes a number."""

import math
import numbers
from decimal import Decimal
from typing import Any

import numpy as np


def as_number(value: Any) -> float | None:
    """Read a Python, NumPy, Arrow or torch number, or an array of one. It may be NaN. Anything else gives None."""
    if hasattr(value, "as_py"):
        value = value.as_py()
    if math.prod(getattr(value, "shape", (0,))) == 1 and hasattr(value, "item"):
        if getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M"):
            return None
        # A masked value has a number under its mask, which is usually 0.
        value = math.nan if np.ma.is_masked(value) else value.item()
    if not isinstance(value, numbers.Real | Decimal):
        return None
    try:
        return float(value)
    except (OverflowError, ValueError):
        return math.nan


def as_score(value: Any) -> float | None:
    """Only a finite number is a score."""
    number = as_number(value)
    return number if number is not None and math.isfinite(number) else None
