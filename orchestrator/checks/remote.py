"""The check of a cluster behind a Jobs API. Its batches run on the head, so most lines run there too, as a Ray job."""

import json
import math
import threading
import time
from contextlib import ExitStack, suppress

from sweepfleet.base.errors import CancelledError, SweepfleetError
from sweepfleet.cache.store import StoreError
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.checks import on_head
from sweepfleet.orchestrator.checks.checklist import LINE_SECONDS, Checklist, Diagnosis, Finding, Line
from sweepfleet.orchestrator.checks.cluster import check_connection, check_lane_on_paper
from sweepfleet.orchestrator.checks.lines import (
    EXCLUSIVE,
    JOB,
    LANE,
    NODES,
    SHARED,
    SHIPS,
    SOURCE,
    TOKEN,
    TUNE,
    VERSIONS,
)
from sweepfleet.orchestrator.checks.store import impatient_store
from sweepfleet.orchestrator.fleet.settings import Settings
from sweepfleet.orchestrator.journal.batches import new_batch_id
from sweepfleet.orchestrator.remote import job
from sweepfleet.orchestrator.remote.job_request import place_request, remove_request
from sweepfleet.orchestrator.remote.jobs_api import JobExit, JobsApi
from sweepfleet.orchestrator.remote.stored_project import store_for_the_head

_LOG_LINES = 8


def check_from_head(
    checklist: Checklist, settings: Settings, spec: BatchSpec | None, witness: str, *, nodes: bool
) -> None:
    store, request_id = impatient_store(settings), f"check-{new_batch_id()}"
    from_head: list[Finding] = []

    def connect() -> str:
        JobsApi(settings.cluster)
        return f"The Jobs API at {settings.cluster.address} answers."

    def leave_request(_: threading.Event) -> str:
        assert spec is not None
        place_request(store, request_id, store_for_the_head(spec), spec.request)
        return "Its code can be sent to the head, and to a lane."

    def run_job(cancel: threading.Event) -> str:
        arguments = [json.dumps(job.versions()), store.url, request_id, witness, json.dumps(nodes)]
        from_head.extend(_findings_of_job(JobsApi(settings.cluster), f"sweepfleet-{request_id}", arguments, cancel))
        return "The head ran a Ray job."

    check_connection(checklist, connect)
    with ExitStack() as tidy:
        # Without a request, the job still compares the versions.
        if checklist.ready([SHARED], [TOKEN, SHIPS, EXCLUSIVE]):
            tidy.enter_context(suppress(StoreError))
            tidy.callback(remove_request, store, request_id)
            checklist.attempt(SHIPS, leave_request)
            checklist.ready([SHARED], [SHIPS])
        checklist.attempt(JOB, run_job, needs=[TOKEN], seconds=math.inf)

    for finding in from_head:
        if finding.line not in checklist.findings or (finding.status == "fault" and checklist.passed(finding.line)):
            checklist.record(finding.line, Diagnosis(finding.status, finding.message))
    checklist.ready([VERSIONS], [JOB])
    checklist.ready([SHARED], [VERSIONS, SHIPS])
    if LANE not in checklist.findings:
        lacking = SHARED if checklist.passed(VERSIONS) else VERSIONS
        untried: list[Line] = [*SOURCE, TUNE, NODES] if nodes else [*SOURCE, TUNE]
        checklist.ready(untried, [lacking])
        check_lane_on_paper(checklist, settings, spec, lacking)


def _findings_of_job(api: JobsApi, name: str, arguments: list[str], cancel: threading.Event) -> list[Finding]:
    api.submit(name, [on_head.__name__, *arguments])
    ending = _wait(api, name, cancel)
    lines = api.output(name, ending).strip().splitlines()
    for line in lines:
        if line.startswith(on_head.FINDINGS_MARK):
            return [Finding(**fields) for fields in json.loads(line.removeprefix(on_head.FINDINGS_MARK))]
    tail = "\n".join(lines[-_LOG_LINES:])
    ending.raise_if_it_could_not_start(tail)
    raise SweepfleetError(f"The Ray job {name} failed. `ray job logs {name}` has its output, which ends:\n{tail}")


def _wait(api: JobsApi, name: str, cancel: threading.Event) -> JobExit:
    """Each line of the job has a time limit of its own."""
    heard = time.monotonic()
    while not cancel.wait(0.25):
        reachable, ending = api.ending(name)
        if ending:
            return ending
        if reachable:
            heard = time.monotonic()
        elif time.monotonic() - heard > LINE_SECONDS:
            raise SweepfleetError(f"The Jobs API no longer answers for the job {name}. Is the head, or the tunnel, up?")
    api.stop(name)
    raise CancelledError
