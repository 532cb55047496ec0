"""Gives a fleet's subsets serving models without training them."""

import itertools
import time
from collections.abc import Sequence
from datetime import date
from pathlib import Path

from sweepfleet.orchestrator.batch.spec import BatchSpec, Request
from sweepfleet.orchestrator.fleet.project import load_project
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.models import WinnerRecord
from sweepfleet.orchestrator.journal.outcomes import SubsetUpdate, unasked


def seed_models(file: Path, checkpoints: Sequence[Path]) -> list[tuple[str, Path]]:
    """Each listed subset gets a copy of the next checkpoint. Gives the models' ids and their folders in the store."""
    project = load_project(file)
    fleet, store = project.fleet, project.settings.open_store()
    store.initialise()
    code = BatchSpec(project, Request()).policy.code
    records, models = FleetRecords(store, fleet.name), []
    for subset, local in zip(map(Subset, fleet.subsets), itertools.cycle(checkpoints)):
        attempt = Attempt(store, f"{records.sweep_folder(subset.id, 'seeded')}/1")
        checkpoint = attempt.save_checkpoint(local)
        winner = WinnerRecord(
            config={},
            score=1,
            metric=fleet.metric,
            mode=fleet.mode,
            trial=0,
            trials=1,
            rows=3000,
            data_bytes=10**6,
            peak_memory=3 * 10**8,
            trial_seconds=1,
            time=time.time(),
            checkpoint=checkpoint,
            attempt=attempt.folder,
            parts={},
            code=code,
            batch="seeded",
            # No model forecasts for a date before its own.
            run_date=date(2026, 1, 1),
        )
        records.publish(SubsetUpdate(subset, "done", winner.batch, winner, verdict=unasked(None, winner)))
        models.append((winner.id, Path(store.locate(checkpoint.folder))))
    return models
