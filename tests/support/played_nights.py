"""Plays a real fleet's nights with the product's own decisions, and made-up rows and trials in place of Ray."""

import json
import os
import random
import time
import uuid
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from sweepfleet.base.overrides import attributes_set
from sweepfleet.base.processes import Process
from sweepfleet.base.values import key_of
from sweepfleet.cache import prepared
from sweepfleet.cache.rows.index import Pull, Snapshot
from sweepfleet.cache.store.backends import Folder
from sweepfleet.orchestrator.batch.executors.subset_reader import SubsetReader
from sweepfleet.orchestrator.batch.spec import BatchSpec, Request
from sweepfleet.orchestrator.fleet.project import load_project
from sweepfleet.orchestrator.journal.attempts import Attempt, AttemptWriter
from sweepfleet.orchestrator.journal.batches import BatchState, SubsetState
from sweepfleet.orchestrator.journal.models import AttemptResult, AttemptStart, Trial
from sweepfleet.orchestrator.journal.outcomes import SubsetUpdate
from sweepfleet.orchestrator.policy.stored import ChosenRows
from sweepfleet.orchestrator.policy.training import Finish, decide, first_attempt

FLEET_FILE = """
import sweepfleet as sf
from ray import tune

def prepare(data):
    return data.table()

def train(config, data):
    return {{"loss": config["x"]}}

fleet = sf.Fleet(
    "demand",
    query="select units from sales where store = :store{dated}",
    subsets=[{{"store": number}} for number in range({subsets})],
    prepare=prepare,
    train=train,
    space={{"x": tune.uniform(0, 1)}},
    metric="loss",
    search="random",
    **{options!r},
)
"""


class PlayedNights:
    """The first of `nights` lies so far back that the last was two hours ago. Its files bear those times."""

    def __init__(self, folder, nights, *, subsets=1, dated=False, **options):
        self.folder, self.played = Path(folder), 0
        (self.folder / "data").mkdir(parents=True)
        (self.folder / "data" / "sales.csv").write_text("store,day,units\n0,2020-01-01,1\n")
        (self.folder / "model").mkdir()
        self.time = time.time() - 7200 - nights * 86400
        self._shape = {"subsets": subsets, "dated": " and day < :run_date" * dated}
        self._noise = random.Random(0)
        self.edit(**options)

    def edit(self, **options):
        self.file = self.folder / "fleet.py"
        self.file.write_text(FLEET_FILE.format(**self._shape, options={"trials": 3, **options}))
        self.project = load_project(self.file)
        self.store = self.project.settings.open_store()
        self.store.initialise()

    @property
    def run_date(self):
        return datetime.fromtimestamp(self.time, UTC).date()

    def play(self, rows=None, *, publish=True, among_worst=False, no_promote=False):
        """Give the tasks that ran. `rows` names the night's rows, which are new by default."""
        self.played, self.time = self.played + 1, self.time + 86400
        spec = self.spec = BatchSpec(
            self.project, Request(scheduled_for=self.run_date.isoformat(), no_promote=no_promote)
        )
        self.records, self._batch, self._rows = spec.records, f"{self.run_date:%Y%m%d}-batch", rows or self.played
        subsets, tasks, states = spec.list_subsets(None), [], []
        with self._backdated():
            spec.describe_fleet(subsets)
            reader = SubsetReader(spec, spec.snapshots_here(), subsets)
            reader.rows.own(subsets[0]).index.fold({})
            for subset in subsets:
                finish = self._subset(reader, subset, tasks, among_worst)
                if publish:
                    spec.records.publish(
                        SubsetUpdate(
                            subset,
                            finish.status,
                            self._batch,
                            finish.winner,
                            verdict=finish.verdict,
                            no_promote=no_promote,
                        )
                    )
                states.append(SubsetState(subset=subset.json, state=finish.status, trials=finish.winner.trials))
            times = {"started": self.time, "ended": self.time + 60, "subsets": tuple(states)}
            spec.records.save_batch(
                BatchState.new(spec.fleet, self._batch, no_promote=no_promote).model_copy(update=times)
            )
        return tasks

    def _subset(self, reader, subset, tasks, among_worst):
        rows, policy = ChosenRows(self._pull(reader, subset), self.time), self.spec.policy
        stored = reader.read(subset, rows)
        first = first_attempt(policy, stored)
        while not isinstance(run := decide(policy, stored, first, among_worst and "refit" in tasks), Finish):
            self._leave(reader.lease(stored))
            self._train(subset, stored, run)
            tasks.append(run.task)
            stored = reader.read(subset, rows, among_worst=among_worst and "refit" in tasks)
        return run

    def _pull(self, reader, subset):
        rows, store, digest = reader.rows.own(subset), self.store, key_of(subset.id, self._rows)
        file = store.upload(self.folder / "data" / "sales.csv", f"{rows.index.folder}/{uuid.uuid4().hex}.parquet")
        snapshot = Snapshot(digest=digest, rows=100 + self.played, memory=1000, file=file)
        key = rows.key(subset)
        rows.index.add({key: Pull(snapshot, self.time, rows._stamps[key], zone=rows._access.declared_zone)})
        self._leave(prepared.prepared_lease(store, digest))
        manifest = prepared.Prepared(snapshot=digest, file=prepared.write(store, digest, 1).value)
        store.replace(f"prepared/{digest}/manifest.json", manifest)
        return snapshot

    def _train(self, subset, stored, run):
        """The last trial of a sweep is its best. A checkpoint says which rows and task made it."""
        attempt, fleet, when = Attempt(self.store, run.attempt), self.spec.fleet, {"batch": self._batch}
        goal = {"metric": fleet.metric, "mode": fleet.mode, "space": self.spec.space.describe()}
        attempt.open(
            AttemptStart(subset=subset.json, parts=dict(stored.parts), starts=[], time=self.time, **goal, **when)
        )
        (self.folder / "model" / "saved").write_text(f"{self._rows} {run.task}")
        writer, count, level = AttemptWriter(attempt), fleet.trials if run.task == "sweep" else 1, self._noise.random()
        trials = []
        for number in range(count):
            point, score = {"x": 0.5 / (count - number)}, (1 + level) * (count - number)
            trial = Trial(
                **{"number": number, "point": point, "config": point, "origin": run.task, "reports": 1, **when},
                node="node",
                started=self.time,
                # A quicker refit would run in a block, and leave no attempt.
                ended=self.time + 600,
                peak_memory=10**8,
                score=score,
                metrics={"loss": score, "bias": 0.25},
                checkpoint=attempt.save_checkpoint(self.folder / "model") if number == count - 1 else None,
            )
            writer.record(trial)
            trials.append(trial)
        facts = {"params": {"run_date": self.run_date.isoformat()}, "run_date": self.run_date, "time": self.time}
        attempt.finish(AttemptResult(trials=trials, ending="trials", patience=None, **facts, **when))

    def _leave(self, lease):
        """Leave what a holder leaves. Holding it would take a thread, and most of a night's time."""
        claim = {"token": uuid.uuid4().hex, "holder": Process.current().model_dump(), "stall": 30, "released": True}
        earlier = max(self.store.numbers(lease.folder), default=0)
        self.store.replace(f"{lease.folder}/{earlier + 1}.json", json.dumps(claim).encode())
        if earlier:
            self.store.delete(f"{lease.folder}/{earlier}.json")

    def _backdated(self):
        real = Folder.writer

        @contextmanager
        def writer(folder, path, *, exclusive=False, durable=True):
            with real(folder, path, exclusive=exclusive, durable=False) as file:
                yield file
            os.utime(self.store.locate(path), (self.time, self.time))

        return attributes_set(Folder, writer=writer)
