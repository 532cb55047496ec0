"""The program of a check's Ray job. It prints its findings, since the store may be what is broken.

A caller of another release must get as far as the check of versions, so the first argument and the line that carries
the findings never change. Nothing that needs a library is imported before that check.
"""

import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.remote import job

FINDINGS_MARK = "sweepfleet-findings: "


def main(arguments: list[str]) -> None:
    try:
        job.check_versions(json.loads(arguments[0]))
    except SweepfleetError as error:
        findings = [{"part": "cluster", "check": "versions", "status": "fault", "message": str(error)}]
    else:
        findings = _check(*arguments[1:])
    print(f"\n{FINDINGS_MARK}{json.dumps(findings)}", flush=True)


def _check(url: str, request_id: str, witness: str, nodes: str) -> list[dict[str, Any]]:
    from sweepfleet.cache.store import Store, StoreError
    from sweepfleet.orchestrator.batch.spec import BatchSpec
    from sweepfleet.orchestrator.checks.checklist import Checklist, Diagnosis
    from sweepfleet.orchestrator.checks.cluster import check_from_here, same_versions
    from sweepfleet.orchestrator.checks.lines import LOADS, SHARED, SHIPS, VERSIONS, WRITE
    from sweepfleet.orchestrator.cluster.preflight import unshared
    from sweepfleet.orchestrator.remote.job_request import read_request
    from sweepfleet.orchestrator.remote.stored_project import stored_project

    checklist, head, spec = Checklist(), "the cluster's head", None
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sweepfleet-job-")))
        try:
            if (stored := read_request(Store(url, patience=5), request_id, folder)) is None:
                checklist.record(SHARED, Diagnosis("fault", str(unshared(url, head, None))))
            else:
                spec = BatchSpec(stack.enter_context(stored_project(stored[0], overrides=False)), stored[1])
        except StoreError as error:
            checklist.record(SHARED, Diagnosis("fault", str(unshared(url, head, str(error)))))
        except SweepfleetError as error:
            fix = "Install what it needs there, or list it in cluster.runtime_env."
            checklist.record(SHIPS, Diagnosis("fault", f"The fleet fails on {head}. {fix}\n{error}"))
        if spec:
            for line in (LOADS, SHIPS, WRITE):
                checklist.record(line, Diagnosis("ok", "The caller has checked it."))
            check_from_here(checklist, spec.settings, spec, witness, nodes=json.loads(nodes))
        else:
            checklist.record(VERSIONS, Diagnosis("ok", same_versions(head)))
    return [finding.model_dump() for finding in checklist.findings.values()]


if __name__ == "__main__":
    main(sys.argv[1:])
