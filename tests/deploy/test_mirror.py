"""What Prefect is told of a batch."""

import os
import signal
import subprocess
import sys

from prefect.settings import PREFECT_API_URL, temporary_settings

from sweepfleet.flows import mirror
from sweepfleet.flows.flow import follow
from sweepfleet.flows.pace import Pace
from sweepfleet.flows.prefect_internals import send_queued
from tests.support import finished_batch
from tests.support.waiting import wait_until
from tests.support.workspace import finish_command


def test_of_300_unchanged_subsets_only_the_first_get_a_task_run(tmp_path, server, monkeypatch):
    monkeypatch.setattr(mirror, "_MAX_WITHOUT_WORK", 10)
    batch = finished_batch.FinishedBatch(tmp_path, "quiet", unchanged=300, done=2)
    batch.ended.set()

    with temporary_settings({PREFECT_API_URL: server.url}):
        result = follow(batch)
        send_queued(60)

    [run] = server.runs_named("quiet-")
    states = [state["name"] for state in server.task_states(run, 12).values()]
    assert (len(result.subsets), states.count("Unchanged"), states.count("Completed")) == (302, 10, 2)
    assert server.artifacts(run)["progress"]["description"] == "2 done, 300 unchanged"


def test_no_minute_has_more_events_than_prefect_cloud_takes_even_after_a_lull():
    now = 0
    pace = Pace(mirror._AT_ONCE, mirror._PER_SECOND, clock=lambda: now)

    for now in (0, 3600):  # noqa: B007
        delays = [pace.delay() for _ in range(1000)]

        assert delays.count(0) == 100
        assert 1500 < 3 * sum(delay <= 60 for delay in delays) < 2000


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
