"""A fleet's status, for people and as JSON."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from datetime import date, datetime
from operator import attrgetter
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from sweepfleet.base.units import counted, format_duration
from sweepfleet.cache.store import Store
from sweepfleet.display.night import labelled, night_view, verdict_view
from sweepfleet.display.words import (
    AGAINST_THE_LAST,
    against_the_last,
    harmless,
    held_back_view,
    number,
    state_counts,
    state_word,
    table,
)
from sweepfleet.orchestrator.fleet.subsets import Subset, label_of
from sweepfleet.orchestrator.journal.cost import cost_json, format_cost
from sweepfleet.orchestrator.journal.models import Failure, Night, SubsetOutcome, Verdict
from sweepfleet.orchestrator.results.failures import Cause
from sweepfleet.orchestrator.results.night import accuracy_lines, instant
from sweepfleet.orchestrator.results.overlay import BatchStatus, Phase
from sweepfleet.orchestrator.results.overview import some_of
from sweepfleet.orchestrator.results.status import (
    FleetStatus,
    LastForecast,
    Lazy,
    SubsetStatus,
    TargetStatus,
)

_CAUSES_SHOWN = 10
_LOGS_SHOWN = 5
_TRENDS_SHOWN = 10
_SERVING_SHOWN = 10
_LABEL = attrgetter("label")
_BARS = "▁▂▃▄▅▆▇█"
_SWEEP_MARK = "•"
_ROLLED_BACK_MARK = "x"
_STALE_BECAUSE = {"failed": "its last run failed", "empty": "it has no rows now", "skipped": "it was skipped"}
_FORECAST_BECAUSE = {"empty": "it has no rows to predict", "fallback": "no model serves it"}
_SERVED_BY = {
    "latest": "by the latest winner",
    "held_back": "by an earlier model",
    "none": "without a model",
}
_PHASE_STYLES: Mapping[Phase, str] = {
    "running": "cyan",
    "finished": "green",
    "cancelled": "yellow",
    "stopped": "red",
    "died": "red",
}


def status_view(status: FleetStatus, store: Store) -> Iterator[RenderableType]:
    """Last night, and then the rest, in which whatever is of another run date says so."""
    night = status.night
    yield from night_view(night, night.problems) if night else labelled(accuracy_lines(status.accuracy))
    yield from _warnings(night.warnings if night else [])
    if night and (switched := Lazy(status.switched_by_hand(night.started), _LABEL)):
        what = f"{counted(len(switched), 'subset')} got another model"
        yield Text(f"Since then, {what}, by `rollback` or `promote`: {some_of(switched)}.", "yellow")
    if status.last_training:
        yield Text("\nThe last night that trained:")
        yield from verdict_view(status.last_training, status.last_training.problems)
    yield Text("\n" if night else "") + fleet_line(status)
    for target in status.targets:
        if not night or target.to not in (each.to for each in night.targets):
            counts, written = state_counts(target.counts()), counted(target.rows, "row")
            yield Text.assemble(
                harmless(f"Forecasts to {target.to}, up to {target.batch.run_date}: "), counts, f"; {written}"
            )
    told = status.last_training.problems if status.last_training else []
    for problem in (*status.other_objections(), *(each.problem for each in status.other_batches())):
        if problem and not any(problem.endswith(each) for each in told):
            yield Text(harmless(problem), "red")
    yield from _warnings(status.other_warnings())
    if batches := status.current_batches():
        yield Text()
        yield table(
            ("batch", "run date", "state", "started", "time", "cost", "subsets"), map(_batch_row, batches), sparse=True
        )
    forecasts = (row for each in status.targets for row in _unsettled_forecasts(status, each))
    if rows := [*_unsettled_rows(status), *forecasts]:
        yield Text()
        yield table(("state", "subsets", "why", "which"), rows, right=("subsets",))
    yield from _serving_view(status)
    yield from held_back_view(
        Lazy(status.held_back(), lambda each: (_dated(status, each.label, each.outcome.run_date), each.held_back))
    )
    yield from _nights_view(status)
    for count, cause in status.trial_causes()[:_CAUSES_SHOWN]:
        labels = some_of([label_of(subset) for subset, _ in cause.subsets])
        yield Text(f"\n{counted(count, 'trial')} failed: {harmless(cause.headline)}\n  in {labels}", "yellow")
    for to, causes in _causes(status):
        names = _failed_names(status, to)
        for cause in causes[:_CAUSES_SHOWN]:
            yield from _cause_lines(cause, to, names, store)
        if len(causes) > _CAUSES_SHOWN:
            yield Text(f"\nand {counted(len(causes) - _CAUSES_SHOWN, 'more cause')}: --json lists them all.")


def fleet_line(status: FleetStatus) -> Text:
    counts, unlisted = status.counts(only_listed=True), len(status.unlisted())
    heading = Text.assemble((status.fleet, "bold"), f" has {counted(sum(counts.values()), 'subset')}")
    more = f"; and {unlisted:,} unlisted" if unlisted else ""
    return Text(": ").join(filter(None, (heading, state_counts(counts)))) + more


def status_document(status: FleetStatus, store: Store) -> dict[str, Any]:
    def log_of(failure: Failure | None) -> str | None:
        return store.locate(failure.log) if failure and failure.log else None

    def failure_facts(failure: Failure | None) -> dict[str, str | None]:
        return {"error": failure.summary if failure else None, "log": log_of(failure)}

    def batch_facts(batch: BatchStatus) -> dict[str, str]:
        return {"batch": batch.heading.id, "run_date": batch.run_date.isoformat()}

    def verdict_facts(verdict: Verdict) -> dict[str, Any]:
        facts = verdict.model_dump(include={"model", "score", "rival", "rival_score", "evaluated", "why"})
        return facts | failure_facts(verdict.error)

    def forecast_facts(last: LastForecast) -> dict[str, Any]:
        made, batch = last.made, last.batch.heading
        facts = {"to": last.to, "status": made.state, "reason": last.reason, "rows": made.rows, "model": made.model}
        return facts | {"batch": batch.id, "params": batch.params} | failure_facts(made.error)

    costs = status.night.cost_by_subset() if status.night else {}
    return {
        "fleet": status.fleet,
        "night": status.night.to_json() if status.night else None,
        **cost_json(status.night.cost if status.night else None),
        "deferred": status.night.counts["deferred"] if status.night else 0,
        "counts": status.counts(),
        "serving": status.serving_counts(),
        "accuracy": status.accuracy.to_json() if status.accuracy else None,
        "forecasts": [
            {"to": each.to, **batch_facts(each.batch), "counts": each.counts(), "rows": each.rows}
            for each in status.targets
        ],
        "batches": [
            {
                **batch_facts(batch),
                "state": batch.phase,
                "started": instant(batch.heading.started),
                "ended": batch.heading.ended and instant(batch.heading.ended),
                "seconds_left": batch.seconds_left,
                "counts": batch.counts(),
                "error": batch.error,
                "trains": batch.heading.trains,
                "to": batch.heading.to,
                "no_promote": batch.heading.no_promote,
                "accepted": batch.heading.accepted,
                "forecasts": batch.forecast_counts() if batch.heading.to else None,
                **cost_json(batch.heading.cost),
            }
            for batch in status.current_batches()
        ],
        "subsets": [
            {
                "subset": each.subset,
                "status": each.state,
                "reason": each.reason,
                "stale": each.stale,
                "trials": each.trials,
                "score": each.winner and each.winner.score,
                "batch": each.batch,
                "run_date": each.run_date.isoformat(),
                **failure_facts(each.error),
                "listed": each.listed,
                "failed_trials": each.failed_trials,
                "trial_error": each.winner and each.winner.trial_error,
                "nights": [{**asdict(night), "run_date": night.run_date.isoformat()} for night in each.nights],
                "next_sweep": each.next_sweep and each.next_sweep.isoformat(),
                "model": each.winner and each.winner.id,
                "serving": each.serving and each.serving.model.id,
                "serving_score": each.serving and each.serving.model.score,
                "serving_since": each.serving and instant(each.serving.since),
                "pinned": each.pinned,
                "promotion": each.serving and verdict_facts(each.serving.verdict),
                "held_back": each.held_back and verdict_facts(each.held_back),
                "backtest": each.backtest and {"model": each.backtest.id, "score": each.backtest.score},
                "forecasts": [forecast_facts(last) for last in each.forecasts],
                "deferred": bool(each.outcome and each.outcome.deferred),
                "cost": costs.get(Subset(each.subset).id),
            }
            for each in status.subsets
        ],
        "failures": [
            {
                "error": cause.example.summary,
                "traceback": cause.example.traceback,
                "subsets": [subset for subset, _ in cause.subsets],
                "to": to,
            }
            for to, causes in _causes(status)
            for cause in causes
        ],
        "objections": [each.model_dump() | batch_facts(batch) for batch, each in status.objections()],
        "warnings": status.warnings(),
    }


def _causes(status: FleetStatus) -> list[tuple[str | None, list[Cause]]]:
    """Those of training, which has no target, and then those of each target's forecasts."""
    return [(None, status.causes()), *((each.to, each.causes) for each in status.targets)]


def _warnings(warnings: Sequence[str]) -> Iterator[Text]:
    return (Text(harmless(f"Warning: {each}"), "yellow") for each in warnings)


def _dated(status: FleetStatus, label: str, day: date | None) -> str:
    return label if day is None or (status.night and status.night.run_date == day) else f"{label} ({day})"


def _failed_names(status: FleetStatus, to: str | None) -> dict[str, str]:
    """By label, what to call the subsets whose training, or whose forecast to a target, has failed."""
    if to is None:
        return {each.label: _dated(status, each.label, each.run_date) for each in status.failed()}
    failed = next(each for each in status.targets if each.to == to).failed()
    return {each.label: _dated(status, each.label, each.forecast_to(to).batch.run_date) for each in failed}


def _batch_row(batch: BatchStatus) -> tuple[str | Text, ...]:
    state, took = batch.heading, format_duration(batch.until - batch.heading.started)
    if (left := batch.seconds_left) is not None:
        took += f", about {format_duration(left)} left"
    counts = [state_counts(batch.counts())] if state.trains else []
    if forecasts := batch.forecast_counts():
        counts.append(Text("forecasts: ") + state_counts(forecasts))
    style = "yellow" if batch.phase == "finished" and batch.has_failures else _PHASE_STYLES[batch.phase]
    return (
        state.id,
        str(batch.run_date),
        Text(batch.phase + " (side run)" * state.no_promote, style),
        _local(state.started),
        took,
        format_cost(cost.total, cost.unit) if (cost := state.cost) else "",
        Text("; ").join(counts),
    )


def _unsettled_rows(status: FleetStatus) -> Iterator[tuple[str | Text, ...]]:
    def name(each: SubsetStatus) -> str:
        if each.state == "running" and not each.reason:
            return f"{each.label} ({each.trials} of {counted(each.trials_wanted, 'trial')})"
        return _dated(status, each.label, each.run_date)

    groups = list(status.unsettled().items())
    # Users often put a subset's own numbers into the reason for a Skip.
    rare = dict([group for group in groups if group[0][0] == "skipped"][_CAUSES_SHOWN:])
    for (state, reason), subsets in (group for group in groups if group[0] not in rare):
        yield _group_row(state_word(state), reason, subsets, name)
    if others := [(subsets, at) for subsets in rare.values() for at in range(len(subsets))]:
        skipped = Lazy(others, lambda place: place[0][place[1]])
        yield _group_row(state_word("skipped"), "other reasons: --json gives them", skipped)
    for why, subsets in status.stale().items():
        yield _group_row(state_word("stale"), f"{_STALE_BECAUSE[why]}, so its winner is an earlier one", subsets, name)
    if deferred := status.deferred():
        yield _group_row(Text("deferred", "yellow"), "the deadline left its sweep to the next batch", deferred, name)
    if unlisted := status.unlisted():
        yield _group_row(Text("unlisted", "dim"), "the last full batch did not list it", unlisted)


def _unsettled_forecasts(status: FleetStatus, target: TargetStatus) -> Iterator[tuple[str | Text, ...]]:
    def name(each: SubsetStatus) -> str:
        return _dated(status, each.label, each.forecast_to(target.to).batch.run_date)

    for (state, reason), subsets in target.unsettled().items():
        yield _group_row(Text("forecast ") + state_word(state), reason or _FORECAST_BECAUSE.get(state), subsets, name)


def _group_row(
    state: Text, reason: str | None, subsets: Sequence[SubsetStatus], name: Callable[[SubsetStatus], str] = _LABEL
) -> tuple[str | Text, ...]:
    return state, f"{len(subsets):,}", harmless(reason or ""), some_of(Lazy(subsets, name))


def _serving_view(status: FleetStatus) -> Iterator[RenderableType]:
    if not (served := status.served()):
        return
    counts = status.serving_counts()
    parts = (f"{counts[name]:,} {words}" for name, words in _SERVED_BY.items() if counts[name])
    pinned = f"; {counts['pinned']:,} pinned" if counts["pinned"] else ""
    yield Text(f"\nServing: {', '.join(parts)}{pinned}.")
    shown = [(each, each.serving) for each in served[:_SERVING_SHOWN] if each.serving]
    rows = (
        (
            each.label,
            it.model.id,
            number(it.model.score),
            _local(it.since),
            "pinned" * it.pinned,
            harmless(it.verdict.why),
        )
        for each, it in shown
    )
    yield table(("subset", "serves", "score", "since", "", "why"), rows, right=("score",))
    if len(shown) < len(served):
        yield Text(
            f"These {len(shown)} of {len(served):,} are pinned or have served longest. The report and --json have all."
        )
    if backtests := Lazy(status.with_backtest(), _LABEL):
        yield Text(f"A newer model from a side run or a backfill does not serve in {some_of(backtests)}.")


def _nights_view(status: FleetStatus) -> Iterator[RenderableType]:
    def row(each: SubsetStatus) -> tuple[str | Text, ...]:
        last, winner, verdict = each.nights[-1], each.winner, each.held_back or (each.serving and each.serving.verdict)
        compared = against_the_last(verdict, winner.mode) if winner and verdict and verdict.model == winner.id else ""
        label = _dated(status, each.label, last.run_date)
        return label, _trend(each.nights, each.outcome), number(last.score), compared, str(each.next_sweep or "")

    trends, due = status.trends(worst_first=False), status.sweeps_due()
    shown = status.trends(worst_first=True)[:_TRENDS_SHOWN] if len(trends) > _TRENDS_SHOWN else trends
    if shown:
        legend = f", {_ROLLED_BACK_MARK} rolled back" * any(
            each.outcome.withdrawn != () for each in shown if each.outcome
        )
        headings = ("subset", f"nights ({_SWEEP_MARK} before a sweep{legend})", "score", AGAINST_THE_LAST, "next sweep")
        yield Text()
        yield table(headings, map(row, shown), right=("score",), sparse=True)
    if len(shown) < len(trends):
        yield Text(f"These {len(shown)} of {len(trends):,} subsets fared worst lately. The report and --json have all.")
    if due:
        yield Text(f"\nThe next sweeps are due on {min(due)}, for {counted(due[min(due)], 'subset')}.")


def _trend(nights: Sequence[Night], outcome: SubsetOutcome | None) -> Text:
    """A night that was rolled back is marked, and is left out of the scale, which its score might flatten."""
    withdrawn = {each.night for each in outcome.withdrawn} if outcome else set()
    scores = [night.score for night in nights if night not in withdrawn] or [0]
    trend, low, high = Text(), min(scores), max(scores)
    for night in nights:
        if night in withdrawn:
            trend.append(_ROLLED_BACK_MARK, "red")
            continue
        bar = _BARS[round((night.score - low) / ((high - low) or 1) * (len(_BARS) - 1))]
        trend.append(*((_SWEEP_MARK + bar, "cyan") if night.work == "sweep" else (bar, "")))
    return trend


def _cause_lines(cause: Cause, to: str | None, names: Mapping[str, str], store: Store) -> Iterator[Text]:
    what = f"{counted(len(cause.subsets), 'forecast')} to {to}" if to else f"{len(cause.subsets):,}"
    yield Text(harmless(f"\n{what} failed: {cause.headline}"), "red bold")
    for line in cause.example.summary.splitlines()[1:_LOGS_SHOWN]:
        yield Text(f"  {harmless(line)}", "red")
    logs = [(subset, failure.log) for subset, failure in cause.subsets if failure.log][:_LOGS_SHOWN]
    for subset, log in logs:
        yield Text(f"  {names[label_of(subset)]}  {store.locate(log)}")
    named = [subset for subset, _ in logs]
    if rest := [(subset, failure) for subset, failure in cause.subsets if subset not in named]:
        where = " (--json gives each one's log)" if any(failure.log for _, failure in rest) else ""
        yield Text(f"  {some_of([names[label_of(subset)] for subset, _ in rest])}{where}")


def _local(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"
