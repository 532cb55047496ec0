"""`sweepfleet check`."""

import sys
from typing import Annotated

from cyclopts import Parameter

from sweepfleet.base.errors import BAD_INPUT, INTERRUPTED
from sweepfleet.cli.common import BatchFlags, FleetFile, Json, Output, Params


def check(
    fleet: FleetFile,
    /,
    *,
    nodes: Annotated[
        bool, Parameter(help="Also try the fleet on one node of each type. This starts nodes, which cost money.")
    ] = False,
    pool: Annotated[str | None, Parameter(help="The Prefect work pool. By default, the deployment's.")] = None,
    subset: Annotated[str | None, Parameter(help="The subset whose query is tried. By default, the first.")] = None,
    param: Params = None,
    json: Json = False,
) -> int:
    """Try the store, the source, the cluster and Prefect, and say how to mend what would stop a batch."""
    from sweepfleet.display.findings import print_findings, showing_progress, summary
    from sweepfleet.orchestrator.checks.checklist import Checklist
    from sweepfleet.orchestrator.checks.fleet import check_fleet
    from sweepfleet.orchestrator.checks.lines import SERVER, in_order

    request = BatchFlags(subset=[subset] if subset else None, param=param).request()
    checklist = Checklist()
    try:
        with showing_progress() as checklist.on_start:
            name = check_fleet(checklist, fleet, request, nodes=nodes)
            checklist.on_start(SERVER)

            from sweepfleet.flows.checks import check_prefect

            check_prefect(checklist, name, pool)
    except KeyboardInterrupt:
        print_findings(in_order(checklist.findings.values()))
        print("Interrupted, so the other lines were not tried.", file=sys.stderr)
        Output.json({"error": "Interrupted."})
        return INTERRUPTED
    findings = in_order(checklist.findings.values())
    passed = all(finding.status != "fault" for finding in findings)
    if json:
        Output.json({"fleet": name, "ok": passed, "checks": [finding.model_dump() for finding in findings]})
    else:
        print_findings(findings)
        print(f"\n{summary(findings, nodes=nodes)}")
    return 0 if passed else BAD_INPUT
