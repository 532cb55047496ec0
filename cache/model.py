"""A stored model, as the user's functions are given it."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Model:
    id: str
    path: Path | None
    """Its checkpoint, as a folder on this node, if it has one."""
    config: dict[str, Any]
    score: float
    metrics: dict[str, float]
    """Every number in the report that gave its score."""
    rows: int
    params: dict[str, Any]
    trained_at: datetime
