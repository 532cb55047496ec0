"""What is printed once a batch has ended: its winners, its forecasts, its failures by cause, and its summary."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

from rich.console import Console
from rich.text import Text

from sweepfleet.base.units import counted
from sweepfleet.cache.store import Store
from sweepfleet.display.night import night_view
from sweepfleet.display.words import (
    AGAINST_THE_LAST,
    against_the_last,
    harmless,
    held_back_view,
    number,
    settings_line,
    state_word,
    table,
)
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.journal.batches import BatchState, ForecastState, SubsetState
from sweepfleet.orchestrator.journal.cost import format_cost
from sweepfleet.orchestrator.journal.models import Failure
from sweepfleet.orchestrator.results.failures import Cause
from sweepfleet.orchestrator.results.night import NightSummary
from sweepfleet.orchestrator.results.overview import (
    forecast_causes,
    forecasts_of,
    some_of,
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
    out.print()
    night = NightSummary.of(state)
    # The command itself ends with an error, or with the word that it was interrupted.
    problems = night.problems[: len(night.objections)] if state.error or state.cancelled else night.problems
    for line in night_view(night, problems):
        out.print(line, soft_wrap=True)


def _print_training(out: Console, state: BatchState, store: Store) -> None:
    def row(each: SubsetState) -> tuple[str | Text, ...]:
        forecast = [state_word(each.forecast.state if each.forecast else "not_run")] if state.to else []
        status = state_word(each.state).append(", deferred" * each.deferred, "yellow")
        facts = each.label, status, each.work or "", _trials(each), number(each.score)
        compared = against_the_last(each.verdict if each.state == "done" else None, state.mode)
        cost = format_cost(each.cost, "currency") if state.cost_unit == "currency" else ""
        return *facts, compared, *forecast, cost, settings_line(each.config), harmless(each.reason or "")

    shown = [subset for subset in state.subsets if subset.state != "not_run"]
    if shown:
        headings = ["subset", "status", "work", "trials", state.metric, AGAINST_THE_LAST]
        headings += [*["forecast"] * bool(state.to), "cost", "winning configuration", "why"]
        out.print(table(headings, map(row, shown[:_ROWS_SHOWN]), right=("trials", state.metric, "cost"), sparse=True))
    if len(shown) > _ROWS_SHOWN:
        out.print(f"and {len(shown) - _ROWS_SHOWN:,} more: `sweepfleet best` lists them all.")
    if replaced := sum(bool(each.promoted and each.verdict and each.verdict.rival) for each in shown):
        undo = f"`sweepfleet rollback {state.fleet} --batch {state.id}` undoes that"
        out.print(f"\nPromoted: {counted(replaced, 'model')}, in place of what served. {undo}.", soft_wrap=True)
    for part in held_back_view([(each.label, each.held_back) for each in shown if each.held_back]):
        out.print(part)
    _print_causes(out, "Failed", training_causes(state), store)
    with_lost_trials = ((each.label, each.failed_trials, each.trial_error) for each in shown if each.failed_trials)
    for error, subsets in islice(failed_trials(with_lost_trials), _CAUSES_SHOWN):
        out.print(Text(f"\n{harmless(error)}\n  in {subsets}", "yellow"), soft_wrap=True)


def _print_forecasts(out: Console, state: BatchState, forecasts: list[ForecastState]) -> None:
    def why(made: ForecastState) -> str:
        return harmless(made.reason or "")

    shown = [(each, made) for each, made in zip(state.subsets, forecasts, strict=True) if made.state != "not_run"]
    rows = (
        (each.label, state_word(made.state), f"{made.rows:,}" if made.rows else "", made.model or "", why(made))
        for each, made in shown[:_ROWS_SHOWN]
    )
    if shown:
        out.print(table(("subset", "forecast", "rows", "model", "why"), rows, right=("rows",), sparse=True))
    if len(shown) > _ROWS_SHOWN:
        out.print(f"and {len(shown) - _ROWS_SHOWN:,} more: `sweepfleet status --json` lists them all.")


def _trials(subset: SubsetState) -> str:
    return f"{subset.trials} ({subset.failed_trials} failed)" if subset.failed_trials else str(subset.trials or "")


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
