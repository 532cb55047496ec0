"""Reads a fleet's winners and trials from the store alone."""

import difflib
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.values import Kind, Scalar, Value, spell
from sweepfleet.cache.store import DamagedRecordError, MissingFileError, Store, is_url
from sweepfleet.orchestrator.accuracy.ledger import Ledger
from sweepfleet.orchestrator.fleet.configs import decode
from sweepfleet.orchestrator.fleet.definition import Fleet, check_name
from sweepfleet.orchestrator.fleet.project import load_project
from sweepfleet.orchestrator.fleet.settings import load_settings
from sweepfleet.orchestrator.fleet.subsets import Subset, check_shape, label_of, make_subset
from sweepfleet.orchestrator.journal.attempts import download_checkpoint
from sweepfleet.orchestrator.journal.damage import damage_warning
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.models import SubsetOutcome, WinnerRecord, WorkKind
from sweepfleet.orchestrator.results.export import (
    key_values,
    serves,
    skip_reason,
    trials_table,
    winner_facts,
    winners_table,
)

if TYPE_CHECKING:
    from sweepfleet.orchestrator.accuracy.figures import Accuracy


@dataclass(frozen=True)
class Winner:
    """One of a subset's models. `stale` means that the subset has since failed, or been empty or skipped."""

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
    id: str
    serves: bool
    _records: FleetRecords = field(repr=False, compare=False)
    _model: WinnerRecord = field(repr=False, compare=False)

    def download(self, folder: str | os.PathLike[str]) -> Path:
        """Copy the checkpoint's files, and any values from `data.save`, into a folder. Return that folder."""
        if (checkpoint := self._model.checkpoint) is None:
            raise SweepfleetError(
                f"The winner of {label_of(self.subset)} has no checkpoint. "
                "Send one with its score: tune.report(metrics, checkpoint=...)."
            )
        try:
            for files in filter(None, (checkpoint, self._model.saved)):
                download_checkpoint(self._records.store, files, Path(folder))
        except MissingFileError:
            self._records.catch_up()
            if not self._records.is_removed(checkpoint) or self._is_current() or not self._records.summary().keep:
                raise
            raise SweepfleetError(
                f"`sweepfleet gc` has removed this model of {label_of(self.subset)}, since the fleet's `keep` "
                "holds only newer ones. Its score and config are kept. To hold more models, raise `keep`."
            ) from None
        except OSError as error:
            why = error.strerror or error
            raise SweepfleetError(f"{folder} cannot be written: {why}. Choose another folder.") from None
        return Path(folder)

    def _is_current(self) -> bool:
        outcome = self._records.latest(Subset(self.subset).id)
        return outcome is not None and any(model.id == self.id for model in outcome.models)


class Results:
    """A fleet's results. Each call reads the store as it is then."""

    def __init__(self, records: FleetRecords) -> None:
        self._records = records

    def best(self, subset: Mapping[str, Any]) -> Winner:
        """Give the model that serves one subset."""
        outcome = find_outcome(self._records, subset)[1]
        if outcome.serving is None:
            why = f"it failed: {outcome.error.summary}" if outcome.error else "it has no rows"
            why = f"it was skipped: {skip_reason(outcome)}" if outcome.skipped else why
            why = "its models are all from batches with --no-promote" if outcome.backtest else why
            raise SweepfleetError(f"{label_of(outcome.subset)} has no winner, since {why}")
        return winner_of(self._records, as_served(outcome))

    def history(self, subset: Mapping[str, Any]) -> list[Winner]:
        """Give each model that a subset has had, oldest first, whether or not it has served."""
        outcomes = winning_outcomes(self._records.history(find_outcome(self._records, subset)[0]))
        return [winner_of(self._records, each) for each in outcomes]

    def table(self) -> pa.Table:
        """One row per subset: its key, its status and its serving model, with a column per parameter."""
        return winners_table(served_outcomes(self._records), self._records.summary())

    def trials(self) -> pa.Table:
        """One row per trial of the sweeps and refits that gave the serving models."""
        damaged: list[DamagedRecordError] = []
        table = trials_table(self._records, served_outcomes(self._records), damaged)
        for error in damaged:
            warnings.warn(damage_warning(self._records.store, error), stacklevel=2)
        return table

    def accuracy(
        self, *, by: str = "subset", last: str | timedelta | None = None, against: str | Sequence[str] = ()
    ) -> "Accuracy":
        """Give the errors of the forecasts as they were issued, as of the fleet's last scoring.

        Args:
            by: What each group is: "subset", "horizon", "run_date" or "model".
            last: Only this long back from the newest scored run date, such as "28d".
            against: The names of other fleets in the store, to compare with.
        """
        from sweepfleet.orchestrator.accuracy.figures import accuracy_of

        store, names = self._records.store, [against] if isinstance(against, str) else against or ()
        rivals = [Ledger(store, open_records(name, store.url).fleet) for name in names]
        return accuracy_of(Ledger(store, self._records.fleet), by=by, last=last, against=rivals)


def winner_of(records: FleetRecords, outcome: SubsetOutcome) -> Winner:
    model = outcome.winner
    assert model is not None
    return Winner(
        subset=outcome.subset,
        config=model.config if model.exact_config is None else decode(model.exact_config),
        stale=outcome.stale,
        **winner_facts(model),
        **model.model_dump(include={"metrics", "params", "rows", "work"}),
        listed=records.summary().lists(Subset(outcome.subset).id),
        id=model.id,
        serves=serves(outcome),
        _records=records,
        _model=model,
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


def records_of(fleet: Fleet | str | os.PathLike[str], location: str | os.PathLike[str] | None) -> FleetRecords:
    """Open the records of a fleet that is given itself, by its file or by its name."""
    if isinstance(fleet, str) and not (fleet.endswith(".py") or ":" in fleet):
        return open_records(fleet, location)
    project = load_project(fleet)
    return open_records(project.fleet.name, location or project.settings.store)


def as_served(outcome: SubsetOutcome) -> SubsetOutcome:
    """For showing: the same outcome, with the model that serves as its winner."""
    return outcome.model_copy(update={"winner": outcome.serving.model}) if outcome.serving else outcome


def served_outcomes(records: FleetRecords) -> list[SubsetOutcome]:
    """Subsets that only side runs have trained are left out."""
    outcomes = (as_served(each) for each in records.outcomes().values() if each.status != "not_run")
    return sorted(outcomes, key=lambda outcome: key_order(key_values(outcome)))


def key_order(subset: Mapping[str, Value]) -> list[tuple[str, str, Any]]:
    """Sort store 9 before store 10, and compare no values of unlike types."""
    return [
        (name, type(value).__name__, spell(value) if isinstance(value, datetime) else value)
        for name, value in subset.items()
    ]


def winning_outcomes(history: Sequence[SubsetOutcome]) -> list[SubsetOutcome]:
    """For showing: an outcome for each of a subset's models, oldest first, with that model as its winner."""
    before, serving = [None, *(each.newest for each in history)], history[-1].serving if history else None
    new = (each for each, earlier in zip(history, before, strict=False) if each.newest and each.newest != earlier)
    return [
        each.model_copy(
            update={"winner": each.newest, "serving": serving, "status": "done", "error": None, "skipped": None}
        )
        for each in new
    ]


def outcome_with_model(records: FleetRecords, subset: str | None, model: str) -> SubsetOutcome:
    """Without a subset, this looks through the whole fleet's history."""
    records.catch_up()
    for entry in records.journal.backwards(None if subset is None else {subset}):
        if (newest := entry.outcome().newest) and newest.id == model:
            outcomes = winning_outcomes(records.history(entry.subset))
            return next(each for each in outcomes if each.winner and each.winner.id == model)
    raise SweepfleetError(f'There is no such model, "{model}". `best --subset S --history` lists a subset\'s models.')


def find_outcome(records: FleetRecords, given: Mapping[str, Any]) -> tuple[str, SubsetOutcome]:
    """Find a subset, typed or not, and give its id too."""
    check_shape([given])
    subset = make_subset(given, dict.fromkeys(given))
    if outcome := records.outcomes([subset.id]).get(subset.id):
        return subset.id, outcome
    outcomes = records.outcomes()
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
