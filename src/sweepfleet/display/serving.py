"""What a promotion or a rollback changed, for people."""

import shlex
from collections import defaultdict

from sweepfleet.base.units import counted
from sweepfleet.display.words import harmless
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.journal.serving import Change, Rollback, WithdrawnForecast

_SUBSETS_IN_A_COMMAND = 20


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
    by_batch: dict[str, list[WithdrawnForecast]] = defaultdict(list)
    # Only --accept replaces the rows of a date before the latest. It waives other guards too, so the latest lacks it.
    latest: dict[str, str] = defaultdict(str)
    for forecast in rollback.forecasts:
        latest[forecast.to] = max(latest[forecast.to], _run_date(forecast))
        by_batch[forecast.batch].append(forecast)
    for batch, forecasts in by_batch.items():
        labels = [label_of(each.subset) for each in forecasts]
        words = ["sweepfleet", "predict", fleet if fleet.endswith(".py") or ":" in fleet else "FLEET.py"]
        words += ["--to", forecasts[0].to]
        words += [f"--param={name}={value}" for name, value in forecasts[0].params.items() if value is not None]
        is_past = _run_date(forecasts[0]) < latest[forecasts[0].to]
        words += ["--accept"] * is_past
        if len(labels) <= _SUBSETS_IN_A_COMMAND:
            words += [f"--subset={label}" for label in labels]
            what = "To replace them:"
        else:
            what = "--json lists them. To predict every subset again:"
        whose = f"{counted(len(labels), 'subset')} of the batch {batch}{', for an earlier run date' * is_past}"
        print(harmless(f"  {whose}. {what}\n    {shlex.join(words)}"))


def _run_date(forecast: WithdrawnForecast) -> str:
    return str(forecast.params.get("run_date", ""))
