"""Winners and trials as Arrow tables, and those as files."""

import csv
import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.values import Value, escape_formula
from sweepfleet.cache.store import DamagedRecordError
from sweepfleet.orchestrator.fleet.subsets import Subset, conform
from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.journal.damage import lost
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.models import FleetSummary, SubsetOutcome, Trial, WinnerRecord

_SWEEPS_AT_ONCE = 64
_WINNER_FACTS = {
    "metric": pa.string(),
    "score": pa.float64(),
    "trial": pa.int64(),
    "trials": pa.int64(),
    "snapshot": pa.string(),
    "code": pa.string(),
    "batch": pa.string(),
    "time": pa.timestamp("us", "UTC"),
}
# The types are stated, so that a night without failures gives the same schema as one with some.
_WINNER_COLUMNS = {"status": pa.string(), "stale": pa.bool_(), **_WINNER_FACTS, "error": pa.string()}
# Programs may know a key by one of these names, so here it is the column that gives way.
_YIELDING_COLUMNS = {
    "reason": pa.string(),
    "listed": pa.bool_(),
    "work": pa.string(),
    "rows": pa.int64(),
    "model": pa.string(),
    "serves": pa.bool_(),
}
_TRIAL_COLUMNS = {
    "trial": pa.int64(),
    "score": pa.float64(),
    "origin": pa.string(),
    "reports": pa.int64(),
    "seconds": pa.float64(),
    **dict.fromkeys(("node", "batch", "error", "log"), pa.string()),
}


def winners_table(outcomes: Sequence[SubsetOutcome], summary: FleetSummary) -> pa.Table:
    rows, more = [], []
    for each in outcomes:
        facts = winner_facts(each.winner)
        config = _flat(each.winner.config, "config") if each.winner else {}
        error = each.error.summary if each.error else None
        rows.append((key_values(each), {"status": each.status, "stale": each.stale, **facts, "error": error, **config}))
        night = night_facts(each, summary)
        more.append(_flat(night.pop("metrics") or {}, "metrics") | _flat(night.pop("params") or {}, "params") | night)
    table = _table(rows, _WINNER_COLUMNS)
    for name, column in _columns(more, _YIELDING_COLUMNS).items():
        table = table.append_column(f"winner.{name}" if name in table.column_names else name, column)
    return table


def night_facts(outcome: SubsetOutcome, summary: FleetSummary) -> dict[str, Any]:
    facts = {name: outcome.winner and getattr(outcome.winner, name) for name in ("work", "rows", "metrics", "params")}
    facts |= {"model": outcome.winner and outcome.winner.id, "serves": serves(outcome)}
    return {"reason": skip_reason(outcome), "listed": summary.lists(Subset(outcome.subset).id), **facts}


def serves(outcome: SubsetOutcome) -> bool:
    """Say whether the model that is shown as the winner serves."""
    return bool(outcome.winner and outcome.serving and outcome.winner.id == outcome.serving.model.id)


def skip_reason(outcome: SubsetOutcome) -> str | None:
    return outcome.skipped.reason if outcome.skipped else None


def trials_table(
    records: FleetRecords, outcomes: Sequence[SubsetOutcome], damaged: list[DamagedRecordError]
) -> pa.Table:
    won = [(key_values(each), each.winner) for each in outcomes if each.winner]
    sweeps = zip(won, trials_behind(records, [winner for _, winner in won], damaged), strict=True)
    return _table([(key, _trial_row(each, records)) for (key, _), trials in sweeps for each in trials], _TRIAL_COLUMNS)


def _trial_row(trial: Trial, records: FleetRecords) -> dict[str, Any]:
    row = trial.model_dump(include={"score", "origin", "reports", "node", "batch"}) | _flat(trial.config, "config")
    row |= _flat(trial.metrics, "metrics")
    # A refit in a block records neither.
    row |= {"node": trial.node or None, "reports": trial.reports if trial.node else None}
    error, log = trial.error and trial.error.summary, trial.log and records.store.locate(trial.log)
    return row | {"trial": trial.number, "seconds": trial.ended - trial.started, "error": error, "log": log}


def trials_behind(
    records: FleetRecords, winners: Sequence[WinnerRecord], damaged: list[DamagedRecordError]
) -> Iterator[list[Trial]]:
    """Give each winner's trials, or none if their record is damaged or missing. Only a few are held at a time."""
    for start in range(0, len(winners), _SWEEPS_AT_ONCE):
        some = winners[start : start + _SWEEPS_AT_ONCE]
        found = records.results([each for each in some if not _is_packed(each)])
        for each in some:
            if each.attempt in found:
                yield found[each.attempt].trials
            elif each.work == "refit":
                yield [_only_trial(each)]
            else:
                damaged.append(lost(records.store, Attempt(records.store, each.attempt).result_path(each.trials)))
                yield []


def _only_trial(refit: WinnerRecord) -> Trial:
    """A refit that ran in a block has no files but its model's."""
    facts = refit.model_dump(include={"config", "exact_config", "score", "metrics", "batch", "peak_memory"})
    facts |= {"started": refit.time - refit.trial_seconds, "ended": refit.time}
    point = refit.basis.point if refit.basis else {}
    return Trial(number=refit.trial, point=point, origin="refit", reports=0, node="", **facts)


def _is_packed(model: WinnerRecord) -> bool:
    """`WinnerRecord.sweep` keeps a refit's checkpoints, but stands for a sweep, whose trials have their own file."""
    if model.basis and model.attempt == model.basis.attempt:
        return False
    return any(blob.offset is not None for each in model.checkpoints for blob in each.files.values())


def export(table: pa.Table, file: Path) -> None:
    """Write a table as the file's ending says."""
    try:
        if file.suffix.lower() == ".parquet":
            pq.write_table(table, file)
        elif file.suffix.lower() == ".csv":
            # Without the byte-order mark, Excel misreads every accent.
            with file.open("w", newline="", encoding="utf-8-sig") as stream:
                rows = [table.column_names, *(row.values() for row in table.to_pylist())]
                csv.writer(stream).writerows(
                    [escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
                )
        else:
            raise SweepfleetError(f"{file} must end in .csv or .parquet. For JSON, use --json.")
    except OSError as error:
        raise SweepfleetError(f"{file} cannot be written: {error.strerror or error}. Choose another place.") from None


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _flat(config: Mapping[str, Any], under: str) -> dict[str, Any]:
    return dict(flatten(config, f"{under}."))


def winner_facts(record: WinnerRecord | None) -> dict[str, Any]:
    if record is None:
        return dict.fromkeys(_WINNER_FACTS)
    time = datetime.fromtimestamp(record.time, UTC)
    origins = (record.parts["rows"], record.code, record.batch, time)
    return dict(zip(_WINNER_FACTS, (record.metric, record.score, record.trial, record.trials, *origins), strict=True))


def key_values(outcome: SubsetOutcome) -> dict[str, Value]:
    return {name: conform(value, outcome.kinds[name], name) for name, value in outcome.subset.items()}


def _table(rows: Sequence[tuple[dict[str, Value], dict[str, Any]]], types: Mapping[str, pa.DataType]) -> pa.Table:
    """Put each subset's key before its fields. A key named like a field gets "subset." in front."""
    keys, fields = _columns([key for key, _ in rows], {}), _columns([row for _, row in rows], types)
    named = {f"subset.{name}" if name in fields else name: column for name, column in keys.items()}
    return pa.table(named | fields)


def _columns(rows: Sequence[Mapping[str, Any]], types: Mapping[str, pa.DataType]) -> dict[str, pa.Array]:
    names = dict.fromkeys([*types, *(name for row in rows for name in row)])
    return {name: _array([row.get(name) for row in rows], types.get(name)) for name in names}


def _array(values: Sequence[Any], kind: pa.DataType | None) -> pa.Array:
    """A column whose values have no common type, as a choice among a number and a word has, becomes text."""
    try:
        if not any(isinstance(value, list | dict) for value in values):
            return pa.array(values, kind)
    except (pa.ArrowException, OverflowError):
        pass
    return pa.array(
        [value if value is None or isinstance(value, str) else json.dumps(value, default=str) for value in values]
    )
