"""What a promotion or a rollback changed, for people."""

import shlex
from collections import defaultdict

from sweepfleet.base.units import counted
from sweepfleet.display.words import harmless, some_of
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.records.serving import Change, Rollback, WithdrawnForecast


def print_change(change: Change) -> None:
    if change.before == change.serving:
        what = "goes on serving"
    else:
        what = f"now serves, in place of {change.before}" if change.before else "now serves"
    pin = "is pinned" if change.pinned else "is not pinned"
    print(harmless(f"{label_of(change.subset)}: the model {change.serving} {what}. It {pin}."))


def print_rollback(rollback: Rollback, fleet: str) -> None:
    for change in rollback.subsets:
        print_change(change)
    for each in rollback.left_alone:
        print(harmless(f"Left alone: {each.reason}"))
    if not rollback.subsets:
        print("Nothing was rolled back." if rollback.left_alone else "That batch promoted no model.")
    elif not rollback.forecasts:
        print("No forecast came from a withdrawn model.")
    else:
        print("\nThese forecasts came from a withdrawn model, and stay until you replace them:")
    by_command: dict[str, list[WithdrawnForecast]] = defaultdict(list)
    for forecast in rollback.forecasts:
        by_command[_command(forecast, fleet if fleet.endswith(".py") or ":" in fleet else "FLEET.py")].append(forecast)
    for command, forecasts in by_command.items():
        labels = some_of([label_of(each.subset) for each in forecasts])
        print(harmless(f"  {counted(len(forecasts), 'subset')} ({labels}):\n    {command}"))


def _command(forecast: WithdrawnForecast, fleet: str) -> str:
    params = (
        word for name, value in forecast.params.items() if value is not None for word in ("--param", f"{name}={value}")
    )
    return shlex.join(["sweepfleet", "predict", fleet, "--to", forecast.to, *params])
