"""Fetches a stored model for the user's code."""

from datetime import UTC, datetime
from pathlib import Path

from sweepfleet.cache.model import SAVED_FILE, Model
from sweepfleet.orchestrator.fleet.configs import decode
from sweepfleet.orchestrator.journal.attempts import Files, download_checkpoint
from sweepfleet.orchestrator.journal.models import WinnerRecord


def fetch_model(store: Files, winner: WinnerRecord, folder: Path) -> Model:
    if winner.checkpoint:
        download_checkpoint(store, winner.checkpoint, folder / "checkpoint")
    if winner.saved:
        download_checkpoint(store, winner.saved, folder)
    return Model(
        id=winner.id,
        path=folder / "checkpoint" if winner.checkpoint else None,
        config=winner.config if winner.exact_config is None else decode(winner.exact_config),
        score=winner.score,
        metrics=winner.metrics,
        rows=winner.rows,
        params=winner.params or {},
        trained_at=datetime.fromtimestamp(winner.time, UTC),
        _saved=folder / SAVED_FILE if winner.saved else None,
    )
