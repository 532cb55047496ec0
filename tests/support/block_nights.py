"""Writes what a night of small refits leaves in the store, with made-up models and no batch."""

import random
import time
import uuid
from datetime import date, timedelta

from sweepfleet.base.processes import Process
from sweepfleet.base.values import key_of
from sweepfleet.cache.store.packs import Packer
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.batches import BatchState, ForecastState, SubsetState, new_batch_id
from sweepfleet.orchestrator.journal.models import Checkpoint, RefitBasis, WinnerRecord
from sweepfleet.orchestrator.journal.outcomes import SubsetUpdate, unasked

FIRST_NIGHT = date(2026, 1, 1)
PARTS = {name: key_of(name) for name in ("prepare", "train", "space", "metric", "mode", "search", "stop", "seed")}


def stores(count):
    return [Subset({"store": number}) for number in range(count)]


def refits(records, subsets, night, batch):
    """Pack a model for each subset. Its one file holds its attempt's name."""
    packer, day, models = Packer(records.store, records.models_folder), FIRST_NIGHT + timedelta(night), []
    for subset in subsets:
        sweep, rows = f"{records.sweep_folder(subset.id, key_of(subset.id))}/1", uuid.uuid4().hex
        attempt, config = f"{records.sweep_folder(subset.id, rows)}-refit-00000000/1", {"x": int(subset.id[:6], 16)}
        score, files = 1 + random.Random(f"{subset.id}{night}").random(), {"model": packer.add(attempt.encode())}
        basis = RefitBasis(point=config, attempt=sweep, swept_on=FIRST_NIGHT, trials=9, ending="trials", patience=None)
        model = WinnerRecord(
            config=config,
            score=score,
            metrics={"loss": score},
            metric="loss",
            mode="min",
            attempt=attempt,
            trial=0,
            trials=1,
            work="refit",
            basis=basis,
            batch=batch,
            rows=400,
            data_bytes=10**4,
            peak_memory=10**8,
            trial_seconds=0.1,
            time=time.time(),
            checkpoint=Checkpoint(folder=f"{records.models_folder}/{uuid.uuid4().hex}", files=files),
            parts={"rows": rows, **PARTS},
            code=PARTS["train"],
            params={"run_date": str(day)},
            run_date=day,
        )
        models.append(model)
    packer.flush()
    return models


def publish(records, subsets, models):
    """As a batch does under promote="always"."""
    lasts = (records.latest(subset.id) for subset in subsets)
    return records.publish_all(
        [
            SubsetUpdate(subset, "done", model.batch, model, verdict=unasked(last and last.serving, model))
            for subset, model, last in zip(subsets, models, lasts, strict=True)
        ]
    )


def begun(records):
    times = {"started": time.time(), "updated": time.time(), "process": Process.current()}
    return BatchState(id=new_batch_id(), fleet=records.fleet, metric="loss", mode="min", trials=9, to="out", **times)


def shown(subset, model):
    facts = {"trials": 1, "score": model.score, "config": model.config, "model": model.id, "serving": model.id}
    forecast = ForecastState(state="done", rows=28, model=model.id)
    return SubsetState(subset=subset.json, state="done", work="refit", promoted=True, forecast=forecast, **facts)


def ended(batch, subsets):
    return batch.model_copy(update={"subsets": tuple(subsets), "ended": time.time()})


def play_night(records, subsets, night, block=100):
    batch, states = begun(records), []
    records.save_batch(batch)
    for some in (subsets[start : start + block] for start in range(0, len(subsets), block)):
        publish(records, some, models := refits(records, some, night, batch.id))
        states += map(shown, some, models)
    records.save_batch(ended(batch, states))
    return batch.id
