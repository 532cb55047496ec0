"""Reads a fleet's winners and trials from the store alone."""

import difflib
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.values import Kind, Scalar, Value, spell
from sweepfleet.cache.store import DamagedRecordError, MissingFileError, Store, is_url
from sweepfleet.orchestrator.fleet.configs import decode
from sweepfleet.orchestrator.fleet.definition import check_name
from sweepfleet.orchestrator.fleet.settings import load_settings
from sweepfleet.orchestrator.fleet.subsets import Subset, check_shape, label_of, make_subset
from sweepfleet.orchestrator.records.attempts import download_checkpoint
from sweepfleet.orchestrator.records.damage import damage_warning
from sweepfleet.orchestrator.records.export import key_values, skip_reason, trials_table, winner_facts, winners_table
from sweepfleet.orchestrator.records.fleet_records import FleetRecords
from sweepfleet.orchestrator.records.models import Checkpoint, FleetSummary, SubsetOutcome, WinnerRecord, WorkKind


@dataclass(frozen=True)
class Winner:
    """A subset's best trial. `stale` means that the subset has since failed, or been empty or skipped."""

    subset: dict[str, Scalar]
    config: dict[str, Any]
    metric: str
    score: float
    stale: bool
    trial: int
    trials: int
    snapshot: str
    code: str
    batch: str
    time: datetime
    metrics: dict[str, int | float]
    params: dict[str, Scalar] | None
    rows: int
    work: WorkKind
    listed: bool
    _records: FleetRecords = field(repr=False, compare=False)
    _checkpoint: Checkpoint | None = field(repr=False, compare=False)

    def download(self, folder: str | os.PathLike[str]) -> Path:
        """Copy the winning checkpoint's files into a folder, and return that folder."""
        if self._checkpoint is None:
            raise SweepfleetError(
                f"The winner of {label_of(self.subset)} has no checkpoint. "
                "Send one with its score: tune.report(metrics, checkpoint=...)."
            )
        try:
            download_checkpoint(self._records.store, self._checkpoint, Path(folder))
        except MissingFileError:
            if not self._records.is_removed(self._checkpoint.folder):
                raise
            raise SweepfleetError(
                f"`sweepfleet gc` has removed this model of {label_of(self.subset)}, since the fleet's `keep` "
                "holds only newer ones. Its score and config are kept. To hold more models, raise `keep`."
            ) from None
        except OSError as error:
            why = error.strerror or error
            raise SweepfleetError(f"{folder} cannot be written: {why}. Choose another folder.") from None
        return Path(folder)


class Results:
    """A fleet's results. Each call reads the store as it is then."""

    def __init__(self, records: FleetRecords) -> None:
        self._records = records

    def best(self, subset: Mapping[str, Any]) -> Winner:
        """Give one subset's current winner."""
        damaged: list[DamagedRecordError] = []
        outcome, summary = find_outcome(self._records, subset, damaged)[1], self._records.summary(damaged)
        self._warn(damaged)
        if outcome.winner is None:
            why = f"it failed: {outcome.error.summary}" if outcome.error else "it has no rows"
            why = f"it was skipped: {skip_reason(outcome)}" if outcome.skipped else why
            raise SweepfleetError(f"{label_of(outcome.subset)} has no winner, since {why}")
        return self._winner(outcome, outcome.winner, summary)

    def history(self, subset: Mapping[str, Any]) -> list[Winner]:
        """Give each winner that a subset has had, oldest first."""
        damaged: list[DamagedRecordError] = []
        outcomes = winning_outcomes(self._records, find_outcome(self._records, subset, damaged)[0], damaged)
        summary = self._records.summary(damaged)
        self._warn(damaged)
        return [self._winner(each, each.winner, summary) for each in outcomes if each.winner]

    def table(self) -> pa.Table:
        """One row per subset: its key, its status and its winner, with a column per parameter."""
        damaged: list[DamagedRecordError] = []
        table = winners_table(sorted_outcomes(self._records, damaged), self._records.summary(damaged))
        self._warn(damaged)
        return table

    def trials(self) -> pa.Table:
        """One row per trial of the sweeps and refits that gave the current winners."""
        damaged: list[DamagedRecordError] = []
        table = trials_table(self._records, sorted_outcomes(self._records, damaged), damaged)
        self._warn(damaged)
        return table

    def _warn(self, damaged: list[DamagedRecordError]) -> None:
        for error in damaged:
            warnings.warn(damage_warning(self._records.store, error), stacklevel=3)

    def _winner(self, outcome: SubsetOutcome, record: WinnerRecord, summary: FleetSummary) -> Winner:
        return Winner(
            subset=outcome.subset,
            config=record.config if record.exact_config is None else decode(record.exact_config),
            stale=outcome.stale,
            **winner_facts(record),
            **record.model_dump(include={"metrics", "params", "rows", "work"}),
            listed=summary.lists(Subset(outcome.subset).id),
            _records=self._records,
            _checkpoint=record.checkpoint,
        )


def results(name: str, *, store: str | os.PathLike[str] | None = None) -> Results:
    """Open a fleet's results. By default the store is the one that the settings for the current folder name."""
    return Results(open_records(name, store))


def open_store(location: str | os.PathLike[str] | None) -> Store:
    """Open a store that must exist already."""
    url = load_settings(Path.cwd()).store if location is None else os.fspath(location)
    store = Store(url if is_url(url) else str(Path(url).expanduser().absolute()), patience=10)
    if not store.check_format():
        raise SweepfleetError(f"There is no store at {store.url}. Run a fleet first, or name the store that it used.")
    return store


def open_records(name: str, location: str | os.PathLike[str] | None) -> FleetRecords:
    check_name(name)
    store = open_store(location)
    if name not in (fleets := store.names("fleets")):
        hint = did_you_mean(name, fleets) or f" Run it first. So far it has: {', '.join(fleets) or 'none'}."
        raise SweepfleetError(f'The store {store.url} has no fleet "{name}".{hint}')
    return FleetRecords(store, name)


def sorted_outcomes(records: FleetRecords, damaged: list[DamagedRecordError]) -> list[SubsetOutcome]:
    return sorted(records.outcomes(damaged).values(), key=lambda outcome: key_order(key_values(outcome)))


def key_order(subset: Mapping[str, Value]) -> list[tuple[str, str, Any]]:
    """Sort store 9 before store 10, and compare no values of unlike types."""
    return [
        (name, type(value).__name__, spell(value) if isinstance(value, datetime) else value)
        for name, value in subset.items()
    ]


def winning_outcomes(records: FleetRecords, subset: str, damaged: list[DamagedRecordError]) -> list[SubsetOutcome]:
    """The outcomes that gave a subset a new winner, oldest first. One that outlasts a failure is still one winner."""
    history = records.history(subset, damaged)
    before = [None, *(each.winner for each in history)]
    return [each for each, earlier in zip(history, before, strict=False) if each.winner != earlier]


def find_outcome(
    records: FleetRecords, given: Mapping[str, Any], damaged: list[DamagedRecordError]
) -> tuple[str, SubsetOutcome]:
    """Find a subset, typed or not, and give its id too."""
    check_shape([given])
    subset = make_subset(given, dict.fromkeys(given))
    if outcome := records.outcome(subset.id):
        return subset.id, outcome
    outcomes = records.outcomes(damaged)
    if not outcomes:
        raise SweepfleetError(f'No subset of "{records.fleet}" has finished yet. See `sweepfleet status`.')
    kinds: dict[str, Kind | None] = {}
    for each in sorted(outcomes.values(), key=lambda each: each.time):
        same_keys = kinds.keys() == each.kinds.keys()
        kinds = {name: kind or (kinds[name] if same_keys else None) for name, kind in each.kinds.items()}
    subset = make_subset(given, kinds)
    if subset.id in outcomes:
        return subset.id, outcomes[subset.id]
    labels = [label_of(each.subset) for each in outcomes.values()]
    nearest = difflib.get_close_matches(subset.label, labels, n=3, cutoff=0)
    raise SweepfleetError(f'"{records.fleet}" has no subset {subset.label}. The nearest: {"; ".join(nearest)}.')
