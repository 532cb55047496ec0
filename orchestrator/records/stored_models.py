"""A model's files in the store: keeping what `data.save` was given, and fetching a model for the user's code."""

from datetime import UTC, datetime
from pathlib import Path

from sweepfleet.cache.model import SAVED_FILE, Model
from sweepfleet.cache.store import Blob, Store
from sweepfleet.orchestrator.fleet.configs import decode
from sweepfleet.orchestrator.records.attempts import Attempt, download_checkpoint
from sweepfleet.orchestrator.records.models import Checkpoint, WinnerRecord


def keep_saved(attempt: Attempt, local: Path, blob: Blob) -> Checkpoint:
    """Copy saved values in among an attempt's checkpoints, since `gc` soon takes the prepared value that has them."""
    folder = f"{attempt.folder}/checkpoints/saved-{blob.checksum}"
    kept = blob.model_copy(update={"path": f"{folder}/{SAVED_FILE}"})
    if not attempt.store.exists(kept.path):
        attempt.store.replace(kept.path, local.read_bytes())
    return Checkpoint(folder=folder, files={SAVED_FILE: kept})


def fetch_model(store: Store, winner: WinnerRecord, folder: Path) -> Model:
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
