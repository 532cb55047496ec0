"""`sweepfleet try`."""

import sys
from json import JSONDecodeError, loads
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from sweepfleet.base.errors import SUBSET_FAILED, SweepfleetError
from sweepfleet.cli.common import BatchFlags, FleetFile, Json, Output, Params, warn

if TYPE_CHECKING:
    from sweepfleet.orchestrator.single_trial import Call


def try_(
    fleet: FleetFile,
    /,
    *,
    subset: Annotated[str | None, Parameter(help="The subset to use. By default, the first that has rows.")] = None,
    param: Params = None,
    config: Annotated[str | None, Parameter(help='Values in place of sampled ones, such as {"lr": 0.1}.')] = None,
    best: Annotated[bool, Parameter(help="Use the serving model's config.")] = False,
    final: Annotated[bool, Parameter(help="Run the final fit of the serving model.")] = False,
    evaluate: Annotated[bool, Parameter(help="Call `evaluate` on the serving model.")] = False,
    predict: Annotated[bool, Parameter(help="Call `predict` on the serving model, or else `fallback`.")] = False,
    pdb: Annotated[bool, Parameter(help="Open the debugger where your code raises.")] = False,
    json: Json = False,
) -> int:
    """Run one trial, or another of the fleet's functions, in this process, where a debugger works."""
    from sweepfleet.display import tried as display
    from sweepfleet.orchestrator.batch.spec import BatchSpec
    from sweepfleet.orchestrator.fleet.project import load_project
    from sweepfleet.orchestrator.lanes.faults import SKIP
    from sweepfleet.orchestrator.single_trial import TriedTrial, try_once

    call = _call(config, best, final=final, evaluate=evaluate, predict=predict)
    spec = BatchSpec(load_project(fleet), BatchFlags(subset=[subset] if subset else None, param=param).request())

    def begin(begun: TriedTrial) -> None:
        warn(begun.warnings)
        display.print_start(begun)

    with display.report_line() as show:
        tried = try_once(spec, call, begin, show)
    warn(tried.warnings[len(spec.warnings) :])
    skipped = tried.failure.message if tried.failure and tried.failure.kind == SKIP else None
    failure, forecast = None if skipped else tried.failure, tried.forecast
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
            "model": tried.model,
            "forecast": None if forecast is None else {"rows": forecast.num_rows, "columns": forecast.column_names},
        }
    )
    if not failure:
        print(f"Skipped: {skipped}") if skipped else display.print_result(tried, spec.fleet.metric, is_final=final)
        return 0
    traceback = failure.traceback or ""
    print(traceback + ("" if failure.message in traceback else failure.summary), file=sys.stderr)
    if pdb and tried.exception:
        from pdb import post_mortem

        post_mortem(tried.exception.__traceback__)
    return SUBSET_FAILED


def _call(config: str | None, best: bool, **kinds: bool) -> "Call":
    from sweepfleet.orchestrator.single_trial import Call

    chosen: list[Any] = [kind for kind, is_given in kinds.items() if is_given]
    if len(chosen) > 1:
        raise SweepfleetError(f"`try` runs one function. Give --{chosen[0]} or --{chosen[1]}, not both.")
    if config is not None and chosen and chosen != ["final"]:
        raise SweepfleetError(f"--{chosen[0]} trains nothing, so leave out --config.")
    try:
        values = {} if config is None else loads(config)
    except JSONDecodeError:
        values = None
    if not isinstance(values, dict):
        raise SweepfleetError(f"--config {config!r:.80} is no JSON object. Write it like --config '{{\"lr\": 0.1}}'.")
    return Call(chosen[0] if chosen else "trial", values, best)
