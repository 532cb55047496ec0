"""A flow run's artifacts: its progress and summary, and tables of its winners, of what serves and of its forecasts."""

import re
import shlex
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, cast
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, create_table_artifact, update_progress_artifact

from sweepfleet.cache.store import StoreError
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.batches import STATES, BatchState, SubsetState
from sweepfleet.orchestrator.journal.cost import format_cost
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.models import Failure, SubsetOutcome
from sweepfleet.orchestrator.results.night import NightSummary, accuracy_lines
from sweepfleet.orchestrator.results.overview import (
    counts_in_words,
    forecast_counts,
    forecasts_of,
    is_predicting,
    reason_for,
    scored_on,
)

_PROGRESS_SECONDS = 5
_MAX_ROWS = 1_000
_LONGEST_ERROR = 300
_LONGEST_LINE = 2_000


class Artifacts:
    def __init__(self, records: FleetRecords) -> None:
        self._records = records
        self._key = re.sub(r"[^a-z0-9]+", "-", records.fleet.lower())
        self._progress: UUID | None = None
        self._shown: tuple[float, str] | None = None
        self._due = 0.0
        self._writing: threading.Thread | None = None

    def update(self, state: BatchState) -> None:
        """Return at once, since a silent server holds a request for minutes."""
        if time.monotonic() >= self._due and not (self._writing and self._writing.is_alive()):
            self._writing = threading.Thread(
                target=copy_context().run, args=(self._show_progress, state), name="sweepfleet-progress", daemon=True
            )
            self._writing.start()
            self._due = time.monotonic() + _PROGRESS_SECONDS

    def finish(self, state: BatchState) -> None:
        """Prefect lists the newest artifact of each key, so a batch that only predicts leaves the winners in sight."""
        if self._writing:
            self._writing.join()
        self._show_progress(state)
        report = f"sweepfleet report {state.fleet} --store {shlex.quote(self._records.store.url)}"
        get_run_logger().info("For the trials, the timeline and the failures, run: %s", report)
        night = NightSummary.of(state)
        if state.trains:
            self._show_winners(state, f"For the trials, the timeline and the failures, run {_as_code(report)}.")
            self._show_serving(state, night)
        if state.to:
            self._show_forecasts(state, night)
        # Prefect shows the newest artifact first.
        lines = [*(("Problem", each) for each in night.problems), *night.facts, *accuracy_lines(night.accuracy)]
        rows = [{"what": label, "how it went": words[:_LONGEST_LINE]} for label, words in lines]
        self._show_table("summary", rows, len(rows), _as_code(night.headline))

    def _show_winners(self, state: BatchState, advice: str) -> None:
        def has_failed(each: SubsetState) -> bool:
            return each.state == "failed" or bool(each.forecast and each.forecast.has_failed)

        rows = [
            {
                "subset": each.label,
                "status": each.state + ", held back" * bool(each.held_back) + ", deferred" * each.deferred,
                **({"forecast": each.forecast.state if each.forecast else "not_run"} if state.to else {}),
                "score": each.score,
                "trials": each.trials,
                **({"cost": format_cost(each.cost, state.cost_unit)} if state.cost_unit else {}),
                # The table does not wrap, so a column of errors beside the configurations would be out of sight.
                "winner or error": _spec(each.config) if each.config else _brief(each.error) or each.reason,
            }
            for each in sorted(state.subsets, key=lambda each: (not has_failed(each), not each.held_back))[:_MAX_ROWS]
        ]
        self._show_table("winners", rows, len(state.subsets), f"Winners by {_as_code(state.metric)}. {advice}")

    def _show_serving(self, state: BatchState, night: NightSummary) -> None:
        """Since when a model serves is in the store alone, which a batch that was stopped does not wait for."""
        if state.cancelled or state.error:
            return
        served = sorted((each for each in state.subsets if each.serving), key=lambda each: not each.held_back)
        labels = {Subset(each.subset).id: each.label for each in served[:_MAX_ROWS]}
        outcomes: Mapping[str, SubsetOutcome] = {}
        with suppress(StoreError):
            outcomes = replace(self._records, store=replace(self._records.store, patience=0)).outcomes(labels)
        description = f"What serves. Models: {dict(night.facts)['Models']}."
        if rows := [{"subset": labels[key], **_serving_facts(outcomes[key])} for key in labels if key in outcomes]:
            self._show_table("serving", rows, len(served), description)

    def _show_forecasts(self, state: BatchState, night: NightSummary) -> None:
        forecasts = forecasts_of(state)
        failed_first = sorted(
            zip(state.subsets, forecasts, strict=True),
            key=lambda pair: (pair[1].error is None, pair[1].error.cause if pair[1].error else pair[1].state == "done"),
        )
        rows = [
            {
                "subset": each.label,
                "status": made.state,
                "reason": made.reason,
                "rows": made.rows,
                "model": made.model,
                "error": _brief(made.error),
                "log": self._records.store.locate(made.error.log) if made.error and made.error.log else None,
            }
            for each, made in failed_first[:_MAX_ROWS]
        ]
        self._show_table("forecasts", rows, len(forecasts), "Forecasts: " + _as_code(dict(night.facts)["Forecasts"]))

    def _show_table(self, name: str, rows: list[dict[str, Any]], total: int, description: str) -> None:
        part = f" These are {len(rows):,} of {total:,} subsets." if len(rows) < total else ""
        with _tolerated():
            create_table_artifact(rows, key=f"{self._key}-{name}", description=description + part)

    def _show_progress(self, state: BatchState) -> None:
        if (shown := progress_of_batch(state)) != self._shown:
            with _tolerated():
                if self._progress is None:
                    self._progress = cast(UUID, create_progress_artifact(shown[0], f"{self._key}-progress", shown[1]))
                else:
                    update_progress_artifact(self._progress, *shown)
                self._shown = shown


def progress_of_batch(state: BatchState) -> tuple[float, str]:
    """Give a percentage and words. A batch that trains and predicts is half done when its training is."""
    training, forecasts = state.counts() if state.trains else {}, forecast_counts(forecasts_of(state))
    steps = [*training.items(), *forecasts.items()]
    ended = sum(count for name, count in steps if name not in (*STATES[:4], "not_run"))
    parts = [counts_in_words(training)] if state.trains else []
    if state.to and (state.ended or is_predicting(state)):
        parts.append(f"forecasts: {counts_in_words(forecasts)}")
    why = f" ({state.waiting_for})" if state.waiting_for else ""
    return 100 * ended / (sum(count for _, count in steps) or 1), "; ".join(parts) + why


def _serving_facts(outcome: SubsetOutcome) -> dict[str, Any]:
    """Beside a model that is held back, the serving model has the score with which it was compared."""
    serving, held = outcome.serving, outcome.held_back
    return {
        "serves": serving and serving.model.id,
        "since": serving and f"{datetime.fromtimestamp(serving.since, UTC):%Y-%m-%d %H:%M} UTC",
        "pinned": "pinned" if serving and serving.pinned else None,
        "score": held.rival_score if held else serving and serving.model.score,
        "held back": held and held.model,
        "its score": held and held.score,
        "scored on": held and scored_on(held),
        "why": reason_for(held)[:_LONGEST_ERROR] if held else serving and serving.verdict.why,
    }


def _brief(error: Failure | None) -> str | None:
    return error.summary[:_LONGEST_ERROR] if error else None


def _as_code(text: str) -> str:
    """A description is Markdown, in which the user's text must stay text."""
    fence, padding = "`" * (1 + max(map(len, re.findall("`+", text)), default=0)), " " * ("`" in text)
    return f"{fence}{padding}{' '.join(text.splitlines())}{padding}{fence}"


def _spec(config: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value:{'.4g' if isinstance(value, float) else ''}}" for name, value in config.items())


@contextmanager
def _tolerated() -> Iterator[None]:
    """Artifacts only show what the store holds, so a Prefect server that is away must not end the batch."""
    try:
        yield
    except Exception as error:
        get_run_logger().warning("An artifact could not be written: %r", error)
