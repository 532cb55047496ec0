"""What is printed once a batch has ended: its winners, its forecasts, and its failures by cause."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

from rich.console import Console
from rich.text import Text

from sweepfleet.base.units import counted, format_duration
from sweepfleet.cache.store import Store
from sweepfleet.display.accuracy import standing_view
from sweepfleet.display.words import (
    forecasts_line,
    harmless,
    held_back_view,
    number,
    settings_line,
    some_of,
    state_counts,
    state_word,
    table,
)
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.journal.batches import BatchState, ForecastState, SubsetState
from sweepfleet.orchestrator.journal.models import Failure
from sweepfleet.orchestrator.results.failures import Cause
from sweepfleet.orchestrator.results.overview import (
    forecast_causes,
    forecast_counts,
    forecasts_of,
    held_back,
    rows_written,
    training_causes,
)

_ROWS_SHOWN = 200
_CAUSES_SHOWN = 20
_TRACEBACK_LINES = 12


def failed_trials(subsets: Iterable[tuple[str, int, str | None]]) -> Iterator[tuple[str, str]]:
    """From each subset's label, count of failed trials and their error, give a headline and the labels per cause."""
    groups = defaultdict(list)
    for label, count, error in subsets:
        if count and error:
            groups[Failure.of("", error).cause].append((label, count, error))
    for group in groups.values():
        total, error = sum(count for _, count, _ in group), group[0][2].partition("\n")[0]
        yield f"{counted(total, 'trial')} failed: {error}", some_of([label for label, _, _ in group])


def print_ending(out: Console, state: BatchState, store: Store) -> None:
    forecasts = forecasts_of(state)
    _print_training(out, state, store) if state.trains else _print_forecasts(out, state, forecasts)
    _print_causes(out, "Forecast failed", forecast_causes(state), store)
    pulls = counted(sum(subset.pulled for subset in state.subsets), "pull")
    took = format_duration((state.ended or state.updated) - state.started)
    counts = (state_counts(state.counts()), "; ") if state.trains else ()
    out.print(Text.assemble(f"\n{state.fleet}: ", *counts, f"{pulls}; {took}."))
    if state.to:
        out.print(forecasts_line(state.to, forecast_counts(forecasts), rows_written(forecasts)) + ".", soft_wrap=True)
    for line in standing_view(state.accuracy):
        out.print(line, soft_wrap=True)
    if state.stopped_early and not state.error:
        out.print(f"{state.stopped_early} Mend that, and run again.")
    for objection in state.objections:
        out.print(Text(harmless(f"\n{objection.headline(state.fleet)}"), "red bold"), soft_wrap=True)


def _print_training(out: Console, state: BatchState, store: Store) -> None:
    def row(each: SubsetState) -> tuple[str | Text, ...]:
        forecast = [state_word(each.forecast.state if each.forecast else "not_run")] if state.to else []
        facts = each.label, state_word(each.state), each.work or "", _trials(each), number(each.score)
        return *facts, *forecast, _result(each)

    shown = [subset for subset in state.subsets if subset.state != "not_run"]
    if shown:
        headings = ["subset", "status", "work", "trials", state.metric, *["forecast"] * bool(state.to)]
        rows = map(row, shown[:_ROWS_SHOWN])
        out.print(table([*headings, "winning configuration"], rows, right=("trials", state.metric)))
    if len(shown) > _ROWS_SHOWN:
        out.print(f"and {len(shown) - _ROWS_SHOWN:,} more: `sweepfleet best` lists them all.")
    if replaced := sum(bool(each.promoted and each.verdict and each.verdict.rival) for each in shown):
        undo = f"`sweepfleet rollback {state.fleet} --batch {state.id}` undoes that"
        out.print(f"\nPromoted: {counted(replaced, 'model')}, in place of what served. {undo}.", soft_wrap=True)
    for part in held_back_view([(each.label, verdict) for each in shown if (verdict := held_back(each))]):
        out.print(part)
    _print_causes(out, "Failed", training_causes(state), store)
    with_lost_trials = ((each.label, each.failed_trials, each.trial_error) for each in shown if each.failed_trials)
    for error, subsets in islice(failed_trials(with_lost_trials), _CAUSES_SHOWN):
        out.print(Text(f"\n{harmless(error)}\n  in {subsets}", "yellow"), soft_wrap=True)


def _print_forecasts(out: Console, state: BatchState, forecasts: list[ForecastState]) -> None:
    shown = [(each, made) for each, made in zip(state.subsets, forecasts, strict=True) if made.state != "not_run"]
    rows = (
        (each.label, state_word(made.state), f"{made.rows:,}" if made.rows else "", made.model or "")
        for each, made in shown[:_ROWS_SHOWN]
    )
    if shown:
        out.print(table(("subset", "forecast", "rows", "model"), rows, right=("rows",)))
    if len(shown) > _ROWS_SHOWN:
        out.print(f"and {len(shown) - _ROWS_SHOWN:,} more: `sweepfleet status --json` lists them all.")


def _trials(subset: SubsetState) -> str:
    return f"{subset.trials} ({subset.failed_trials} failed)" if subset.failed_trials else str(subset.trials or "")


def _result(subset: SubsetState) -> str:
    return harmless(subset.reason or "") if subset.state in ("skipped", "suspect") else settings_line(subset.config)


def _print_causes(out: Console, heading: str, causes: list[Cause], store: Store) -> None:
    for cause in causes[:_CAUSES_SHOWN]:
        _print_cause(out, heading, cause, store)
    if len(causes) > _CAUSES_SHOWN:
        more = counted(len(causes) - _CAUSES_SHOWN, "more cause")
        out.print(Text(f"\nand {more}: `sweepfleet status --json` lists them all.", "red"))


def _print_cause(out: Console, heading: str, cause: Cause, store: Store) -> None:
    """Print the subsets that failed so, and the first one's traceback and log."""
    failure, labels = cause.example, [label_of(subset) for subset, _ in cause.subsets]
    out.print(Text(f"\n{heading}: {some_of(labels)}", "red bold"), soft_wrap=True)
    lines = (failure.traceback or "").rstrip().splitlines()
    if len(lines) > _TRACEBACK_LINES:
        # The first frame is the user's own, and the last ones say what went wrong.
        lines[3 : 4 - _TRACEBACK_LINES] = ["  ..."]
    if cause.headline not in "\n".join(lines):
        lines = failure.summary.splitlines()
    if failure.log:
        lines.append(f"Its output: {store.locate(failure.log)}")
    out.print(harmless("\n".join(f"  {line}" for line in lines)), soft_wrap=True)
