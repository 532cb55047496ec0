"""What a run takes from its deployment: its date, its `accept`, and whether it is skipped. None of it needs Ray."""

from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from uuid import UUID

import pytest
from prefect import flow, get_client, task
from prefect.flow_engine import run_flow
from prefect.settings import PREFECT_API_URL, temporary_settings

import sweepfleet as sf
from sweepfleet.cache.store import Store
from sweepfleet.flows import deployed
from sweepfleet.flows.overlap import unless_covered
from sweepfleet.orchestrator import launch
from sweepfleet.orchestrator.batch.spec import Request
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from tests.support.workspace import Workspace

LONDON = {"cron": "30 0 * * *", "timezone": "Europe/London"}


class Launches:
    """Runs a deployment's flow runs in this process, as far as the request that they would launch."""

    def __init__(self, server, workspace):
        self.server, self.workspace, self.requests = server, workspace, []

    def launched(self, project, request, batch_id=None):
        self.requests.append(request)
        raise sf.SweepfleetError("Not launched.")

    def deploy(self, *schedules, **parameters):
        flow_id = self.server.ask("POST", "flows/", name="sweepfleet")["id"]
        fields = {"name": self.workspace.folder.name, "parameters": parameters, "enforce_parameter_schema": False}
        made = self.server.ask("POST", "deployments/", flow_id=flow_id, **fields)
        for each in schedules:
            self.server.ask("POST", f"deployments/{made['id']}/schedules", [each])
        self._path, self._name = f"deployments/{made['id']}", made["name"]

    def scheduled(self, start, end):
        """Have Prefect's scheduler make the runs of those days."""
        self.server.ask("POST", f"{self._path}/schedule", start_time=start, end_time=end, max_runs=9, min_runs=9)
        return [run for run in self.server.runs_of(self._name) if start <= run["expected_start_time"] < end]

    def by_hand(self, at="2025-06-01T23:30:00Z", **parameters):
        state = {"type": "SCHEDULED", "state_details": {"scheduled_time": at}}
        return self.server.ask("POST", f"{self._path}/create_flow_run", state=state, parameters=parameters)

    def request_of(self, run, function=deployed.run_fleet):
        self.server.ask("POST", f"flow_runs/{run['id']}/set_state", state={"type": "PENDING"}, force=True)
        with get_client(sync_client=True) as client:
            found = client.read_flow_run(UUID(run["id"]))
        self.ending = run_flow(function, flow_run=found, return_type="state")
        return self.requests.pop() if self.requests else None


@pytest.fixture
def launches(server, tmp_path, monkeypatch):
    made = Launches(server, Workspace(tmp_path))
    monkeypatch.setenv(deployed.FLEET_VARIABLE, str(made.workspace.write_fleet(name="dated")))
    for module in (deployed, launch):
        monkeypatch.setattr(module, "launched", made.launched)
    with temporary_settings({PREFECT_API_URL: server.url}):
        yield made


def test_run_date_is_the_date_in_the_zone_of_the_runs_own_schedule(launches):
    launches.deploy({"schedule": LONDON}, {"schedule": {"cron": "0 22 29 3 *", "timezone": "America/Los_Angeles"}})

    runs = launches.scheduled("2037-03-29T00:00:00Z", "2037-03-30T12:00:00Z")

    assert [(run["expected_start_time"][5:16], launches.request_of(run).scheduled_for) for run in runs] == [
        ("03-29T00:30", "2037-03-29"),
        ("03-29T23:30", "2037-03-30"),
        ("03-30T05:00", "2037-03-29"),
    ]


def test_a_batch_deep_in_the_users_flow_has_the_date_of_the_deployed_run(launches):
    @task
    def train():
        sf.run(launches.workspace.folder / "fleet.py")

    inner = flow(lambda: train(), name="inner")
    outer = flow(lambda: inner(), name="outer")
    launches.deploy({"schedule": LONDON, "active": False})

    assert launches.request_of(launches.by_hand(), outer).scheduled_for == "2025-06-02"
    outer(return_state=True)
    assert launches.requests.pop().scheduled_for is None


@pytest.mark.parametrize(("finish_by", "meant"), [("06:00", "2037-03-29T05:00Z"), ("90m", "2037-03-29T02:00Z")])
def test_the_deadline_follows_from_the_scheduled_time_in_a_late_start_and_in_a_retry(launches, finish_by, meant):
    launches.deploy({"schedule": LONDON}, finish_by=finish_by)
    [night] = launches.scheduled("2037-03-29T00:00:00Z", "2037-03-29T12:00:00Z")

    assert [launches.request_of(night).finish_by for _ in range(2)] == [datetime.fromisoformat(meant).timestamp()] * 2


def test_accept_counts_only_in_a_run_that_someone_started_with_it(launches):
    launches.deploy({"schedule": LONDON, "parameters": {"accept": True}})
    [night] = launches.scheduled("2037-01-01T00:00:00Z", "2037-01-02T00:00:00Z")
    assert night["parameters"] == {"accept": True}
    assert not launches.request_of(night).accept
    assert launches.request_of(launches.by_hand(accept=True)).accept

    launches.deploy(accept=True)
    assert not launches.request_of(launches.by_hand()).accept


def test_a_scheduled_run_ends_as_skipped_where_one_that_someone_started_goes_on(launches):
    launches.deploy({"schedule": {"cron": "0 1,2 * * *"}})
    first, second = launches.scheduled("2037-01-01T00:00:00Z", "2037-01-02T00:00:00Z")
    request = launches.request_of(first)

    with unless_covered(FleetRecords(launches.workspace.store, "dated"), request, "first"):
        assert (launches.request_of(second), launches.ending.name) == (None, "Skipped")
        assert launches.request_of(launches.by_hand("2037-01-01T02:00:00Z")) == request


def test_a_scheduled_run_is_skipped_only_for_a_batch_that_does_its_work(tmp_path):
    records, night = FleetRecords(Store(str(tmp_path)), "demand"), Request(scheduled_for="2026-01-02", predict_to="out")
    with ExitStack() as running:

        def start(batch, **changes):
            return running.enter_context(unless_covered(records, replace(night, **changes), batch))

        assert start("first") is None
        assert start("again") == "first"
        assert start("late", scheduled_for="2026-01-01") == "first"
        assert start("hourly", trains=False) is None
        assert start("next", scheduled_for="2026-01-03") is None
        assert start("next again", scheduled_for="2026-01-03") == "next"
    with unless_covered(records, night, "afterwards") as covering:
        assert covering is None
