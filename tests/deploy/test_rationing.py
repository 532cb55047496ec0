"""Which subsets get a task run, in batches that are played against a made-up clock."""

from collections import Counter

import pytest
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogHandler
from prefect.settings import PREFECT_API_URL, temporary_settings

from sweepfleet.flows.flow import follow
from sweepfleet.flows.pace import Pace
from sweepfleet.flows.rationing import AT_ONCE, LIMITS, PER_SECOND, Rationing, SubsetStep
from sweepfleet.orchestrator.journal.batches import ForecastState
from sweepfleet.orchestrator.results.summary import SubsetsFailedError
from tests.support.finished_batch import FinishedBatch
from tests.support.history import History
from tests.support.waiting import wait_until

EVENTS_AND_LOGS, A_MINUTE_IN_CLOUD = {"done": 4, "failed": 6}, 2000


class Played:
    def __init__(self, folder, subsets):
        self.now, self.started = 0, []
        self.rationing = Rationing(Pace(AT_ONCE, PER_SECOND, clock=lambda: self.now))
        batch = FinishedBatch(folder, "demand", queued=subsets)
        batch.ended.set()
        self.state = batch.state()

    def second(self, positions, **changes):
        subsets = list(self.state.subsets)
        for position in positions:
            subsets[position] = subsets[position].model_copy(update=changes)
        self.now, self.state = self.now + 1, self.state.model_copy(update={"subsets": tuple(subsets)})
        due = self.rationing.due(self.state)
        self.started += [(self.now, step) for step in due]
        return due


@pytest.mark.parametrize("state", ["done", "failed"])
def test_no_minute_of_10000_subsets_has_more_events_and_logs_than_prefect_cloud_takes(tmp_path, state):
    batch = Played(tmp_path, 10_000)
    batch.now = 3600
    for first in range(0, 10_000, 100):
        batch.second(range(first, first + 50), state="done")
        batch.second(range(first + 50, first + 100), state=state)
    batch.second(range(10_000), forecast=ForecastState(state="done"))

    times, steps = zip(*batch.started, strict=True)
    sent = [(time, EVENTS_AND_LOGS[step.of(batch.state).state]) for time, step in batch.started]
    busiest = max(sum(count for time, count in sent if start <= time <= start + 60) for start in set(times))
    assert A_MINUTE_IN_CLOUD / 2 < busiest < 0.85 * A_MINUTE_IN_CLOUD
    assert len(set(steps)) == len(steps) <= sum(LIMITS.values())
    assert len(steps) + sum(batch.rationing.left_out().values()) == 20_000


def test_a_task_run_sends_a_real_server_no_more_than_is_counted(tmp_path, server):
    history = History(tmp_path, "counted")
    batch = history.batch(trains=False, to="/out").forecast("amer", "failed", error="'price'").forecast("apac").end()
    with temporary_settings({PREFECT_API_URL: server.url}), pytest.raises(SubsetsFailedError):
        follow(FinishedBatch.stored(history.records, batch.id))
    EventsWorker.drain_all(timeout=60)
    APILogHandler().flush()
    [run] = server.runs_named("counted-")
    server.task_states(run, 2)

    def sent(task_run):
        logs = server.ask("POST", "logs/filter", logs={"task_run_id": {"any_": [task_run["id"]]}})
        events = server.ask(
            "POST", "events/filter", filter={"resource": {"id": [f"prefect.task-run.{task_run['id']}"]}}
        )
        return len(logs) + events["total"]

    wait_until(lambda: sorted(map(sent, server.task_runs(run))) == list(EVENTS_AND_LOGS.values()), timeout=30)


def test_failure_gets_its_task_run_at_once_however_many_others_wait(tmp_path):
    batch = Played(tmp_path, 1000)
    assert len(batch.second(range(900), state="running")) < 100
    due = batch.second(range(960, 1000), state="failed")
    assert due == [SubsetStep(position, is_forecast=False) for position in range(960, 1000)]


def test_small_batch_gets_one_task_run_for_each_training_and_each_forecast(tmp_path):
    batch = Played(tmp_path, 10)
    for state in ("waiting", "running", "waiting", "running", "done"):
        batch.second(range(10), state=state)
    for state in ("queued", "running", "done"):
        batch.second(range(10), forecast=ForecastState(state=state))
    assert Counter((time, step.is_forecast) for time, step in batch.started) == {(2, False): 10, (7, True): 10}
