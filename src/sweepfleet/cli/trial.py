"""`sweepfleet try`."""

import sys
from typing import Annotated

from cyclopts import Parameter

from sweepfleet.base.errors import SUBSET_FAILED
from sweepfleet.base.units import counted
from sweepfleet.cli.common import BatchFlags, FleetFile, Json, Output, Params, warn


def try_(
    fleet: FleetFile,
    /,
    *,
    subset: Annotated[str | None, Parameter(help="The subset to use. By default, the first that has rows.")] = None,
    param: Params = None,
    pdb: Annotated[bool, Parameter(help="Open the debugger where the trial raises.")] = False,
    json: Json = False,
) -> int:
    """Run one trial in this process, where a debugger works."""
    from sweepfleet.display.words import number, settings_line
    from sweepfleet.orchestrator.batch.spec import BatchSpec
    from sweepfleet.orchestrator.fleet.project import load_project
    from sweepfleet.orchestrator.lanes.faults import SKIP
    from sweepfleet.orchestrator.single_trial import TriedTrial, try_trial

    spec = BatchSpec(load_project(fleet), BatchFlags(subset=[subset] if subset else None, param=param).request())

    def begin(begun: TriedTrial) -> None:
        warn(begun.warnings)
        print(f"{begun.subset.label}, {counted(begun.rows, 'row')}: {settings_line(begun.config)}")

    tried = try_trial(spec, begin, on_report=lambda metrics: print(f"  {settings_line(metrics)}", flush=True))
    warn(tried.warnings[len(spec.warnings) :])
    skipped = tried.failure.message if tried.failure and tried.failure.kind == SKIP else None
    failure = None if skipped else tried.failure
    Output.json(
        {
            "fleet": spec.fleet.name,
            "subset": tried.subset.json,
            "config": tried.config,
            "reports": tried.reports,
            "score": None if failure else tried.scores.score,
            "error": failure and failure.summary,
            "skipped": skipped,
            "warnings": tried.warnings,
        }
    )
    if not failure:
        print(f"Skipped: {skipped}" if skipped else f"{spec.fleet.metric} {number(tried.scores.score)}")
        return 0
    traceback = failure.traceback or ""
    print(traceback + ("" if failure.message in traceback else failure.summary), file=sys.stderr)
    if pdb and tried.exception:
        from pdb import post_mortem

        post_mortem(tried.exception.__traceback__)
    return SUBSET_FAILED
