"""What Prefect is told of a batch."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogHandler
from prefect.settings import PREFECT_API_URL, temporary_settings

from sweepfleet.flows.flow import follow
from sweepfleet.flows.rationing import LIMITS
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.serving import promote
from sweepfleet.orchestrator.results.summary import SubsetsFailedError
from tests.support import finished_batch
from tests.support.finished_batch import FinishedBatch
from tests.support.history import History
from tests.support.waiting import wait_until
from tests.support.workspace import finish_command


@pytest.fixture
def flow_run_of(server):
    def followed(batch):
        with temporary_settings({PREFECT_API_URL: server.url}):
            with suppress(SubsetsFailedError):
                follow(batch)
            EventsWorker.drain_all(timeout=60)
            APILogHandler().flush()
        [run] = server.runs_named(f"{batch.records.fleet}-")
        return run

    return followed


def rows_of(artifact):
    return {row.pop("subset"): row for row in json.loads(artifact["data"])}


def test_of_10000_unchanged_subsets_only_the_first_get_a_task_run(tmp_path, server, flow_run_of, monkeypatch):
    monkeypatch.setitem(LIMITS, "without work", 3)
    batch = FinishedBatch(tmp_path, "quiet", unchanged=10_000, done=2)
    batch.ended.set()

    run = flow_run_of(batch)

    states, artifacts = [state["name"] for state in server.task_states(run, 5).values()], server.artifacts(run)
    assert sorted(states) == ["Completed"] * 2 + ["Unchanged"] * 3
    assert artifacts["progress"]["description"] == "2 done, 10,000 unchanged"
    assert "These are 1,000 of 10,002 subsets." in artifacts["winners"]["description"]
    wait_until(lambda: server.holds("9,997 task runs (9,997 without work)"))


def test_night_shows_what_serves_what_was_held_back_and_its_forecasts(tmp_path, server, flow_run_of):
    history, amer, apac = History(tmp_path, "guarded"), Subset({"region": "amer"}), Subset({"region": "apac"})
    history.batch(ago=9000).done(amer).done(apac).end()
    night = history.batch(ago=900, to="/o`ut").done(amer).done(apac, held=(1.5, 1.25))
    night.forecast(amer, "failed", error="'price'").forecast(apac).end()
    promote(history.records, amer.id, pin=True)
    held = history.records.latest(apac.id).held_back

    run = flow_run_of(FinishedBatch.stored(history.records, night.id))

    states, artifacts = server.task_states(run, 4), server.artifacts(run)
    assert run["state_type"] == "FAILED"
    assert {name: state["name"] for name, state in states.items()} == {
        "region=amer": "Completed",
        "region=apac": "HeldBack",
        "forecast region=amer": "Failed",
        "forecast region=apac": "Completed",
    }
    assert f"{held.model} (1.5) is held back for {held.rival} (1.25)" in states["region=apac"]["message"]
    serving, forecasts = rows_of(artifacts["serving"]), rows_of(artifacts["forecasts"])
    assert list(serving) == ["region=apac", "region=amer"]
    assert serving["region=amer"]["pinned"] == "pinned"
    assert serving["region=apac"].pop("since").endswith(" UTC")
    assert serving["region=apac"] == {
        "serves": held.rival,
        "pinned": None,
        "score": 1.25,
        "held back": held.model,
        "its score": 1.5,
        "scored on": "the same rows",
        "why": "it is over 10% worse on the same rows",
    }
    assert [(row["status"], row["rows"], row["error"]) for row in forecasts.values()] == [
        ("failed", 0, "KeyError: 'price'"),
        ("done", 7, None),
    ]
    assert artifacts["forecasts"]["description"] == "Forecasts: `` 1 written, 0 suspect, 1 failed; 7 rows to /o`ut ``"
    assert artifacts["summary"]["description"].endswith("went wrong: 1 subset failed.`")
    assert {
        "what": "Models",
        "how it went": "1 promoted, 1 held back; on the same rows, 0 beat the last model and 1 lost to it",
    } in json.loads(artifacts["summary"]["data"])


def test_batch_that_only_predicts_shows_only_forecasts(tmp_path, server, flow_run_of):
    history = History(tmp_path, "hourly")
    batch = history.batch(trains=False, to="/out").forecast("amer", "fallback").forecast("apac", "empty").end()

    run = flow_run_of(FinishedBatch.stored(history.records, batch.id))

    states, artifacts = server.task_states(run, 2), server.artifacts(run)
    assert run["state_type"] == "COMPLETED"
    assert {name: state["name"] for name, state in states.items()} == {
        "forecast region=amer": "Fallback",
        "forecast region=apac": "Empty",
    }
    assert sorted(artifacts) == ["forecasts", "progress", "summary"]
    assert (artifacts["progress"]["data"], artifacts["progress"]["description"]) == (
        100,
        "forecasts: 1 fallback, 1 empty",
    )


def test_a_run_whose_server_has_fallen_silent_exits_with_its_result_and_one_warning(tmp_path, server):
    command = [sys.executable, finished_batch.__file__, "unheard", "0"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen(command, cwd=tmp_path, env=os.environ | server.env, text=True, **pipes)
    wait_until(lambda: [run for run in server.runs_named("unheard-") if server.task_runs(run)])

    server.process.send_signal(signal.SIGSTOP)
    try:
        printed = finish_command(process)
    finally:
        server.process.send_signal(signal.SIGCONT)

    assert printed.out == "10\n"
    assert (
        printed.err == "Warning: Prefect's server could not be told that the batch has ended. The store has it all.\n"
    )
