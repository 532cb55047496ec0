"""`sweepfleet promote` and `sweepfleet rollback`."""

from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from sweepfleet.base.errors import SUBSET_FAILED, SweepfleetError
from sweepfleet.cli.common import FleetOrName, Json, Output, StoreOption

_SUBSET = "The subset: k=v, k=v,k=v or a JSON object."


def promote(
    fleet: FleetOrName,
    /,
    *,
    subset: Annotated[str, Parameter(help=_SUBSET)],
    model: Annotated[str | None, Parameter(help="An id from `best --history`. By default, the newest.")] = None,
    pin: Annotated[bool, Parameter(help="Let no batch replace this model.")] = False,
    unpin: Annotated[
        bool, Parameter(help="Take the pin off. Without --model, the same model goes on serving.")
    ] = False,
    store: StoreOption = None,
    json: Json = False,
) -> None:
    """Make one of a subset's models serve."""
    from sweepfleet import api
    from sweepfleet.display.serving import print_change
    from sweepfleet.orchestrator.fleet.subsets import parse_subset

    if pin and unpin:
        raise SweepfleetError("Give --pin or --unpin, not both.")
    change = api.promote(
        fleet, subset=parse_subset(subset), model=model, pin=pin if pin or unpin else None, store=store
    )
    print_change(change)
    Output.json(asdict(change))


def rollback(
    fleet: FleetOrName,
    /,
    *,
    subset: Annotated[str | None, Parameter(help=_SUBSET)] = None,
    batch: Annotated[str | None, Parameter(help="Every subset whose serving model this batch promoted.")] = None,
    store: StoreOption = None,
    json: Json = False,
) -> int:
    """Go back to the model that served before."""
    from sweepfleet import api
    from sweepfleet.display.serving import print_rollback
    from sweepfleet.orchestrator.fleet.subsets import parse_subset

    done = api.rollback(fleet, subset=None if subset is None else parse_subset(subset), batch=batch, store=store)
    print_rollback(done, fleet)
    Output.json(asdict(done))
    return SUBSET_FAILED if done.left_alone else 0
