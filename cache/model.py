"""A stored model, as the user's functions are given it."""

import pickle
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

SAVED_FILE = "sweepfleet-saved.pickle"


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
    _saved: Path | None = field(default=None, repr=False, compare=False)

    @cached_property
    def saved(self) -> dict[str, Any]:
        """What `prepare` gave to `data.save` for the rows that this model was trained on."""
        return read_saved(self._saved.read_bytes()) if self._saved else {}


def read_saved(content: bytes) -> dict[str, Any]:
    return dict(pickle.loads(content))
