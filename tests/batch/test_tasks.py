"""A lane by itself, with a task that is no sweep."""

import os
from dataclasses import dataclass

from sweepfleet.cache.data import Data
from sweepfleet.orchestrator.batch.lane_tasks import lane_config
from sweepfleet.orchestrator.batch.rows import RowsFinder
from sweepfleet.orchestrator.capacity import LanePermit
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.lanes.lane import Lane
from sweepfleet.orchestrator.lanes.messages import StoredRows
from sweepfleet.orchestrator.lanes.tasks import Task
from sweepfleet.orchestrator.records.attempts import Attempt
from tests.capacity.helpers import shape


def test_any_task_runs_on_the_same_warm_host_with_its_data_prepared(make_workspace, cluster):
    @dataclass(frozen=True)
    class Divide(Task):
        by: int

        def run(self, context, staged):
            return context.call("divide", lambda code: (os.getpid(), Data(staged).prepared / self.by))

    workspace = make_workspace()
    workspace.write_fleet("def train(config, data): ...", prepare="lambda data: data.table().num_rows")
    spec = workspace.spec()
    spec.store.initialise()
    snapshot = RowsFinder(spec, spec.snapshots_here()).obtain(Subset({"region": "emea"}))[0].snapshot
    rows, attempt = StoredRows({"region": "emea"}, snapshot, "key"), Attempt(spec.store, "attempt/1")
    lane = Lane(LanePermit("lane", shape(), cluster.ids()[0]))
    try:
        lane.place()
        lane.start(lane_config(spec, "batch", same_machine=True))
        first, failed, last = (lane.run(Divide(rows, attempt, frozenset(), by)) for by in (1, 0, 2))
    finally:
        lane.close()

    assert (first.value[1], last.value) == (3, (first.value[0], 1.5))
    assert failed.failure.summary == "ZeroDivisionError: division by zero"
    assert b"ZeroDivisionError" in spec.store.read_bytes(failed.failure.log)
