"""Changes by hand of what serves: promotions, pins and rollbacks. They are safe beside a batch and beside `gc`."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.values import Scalar, key_of
from sweepfleet.cache.store import DamagedRecordError
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.journal.batches import BatchState
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords, RemovedModelError, UnchangeableError, raised
from sweepfleet.orchestrator.journal.models import Serving, SubsetOutcome, WinnerRecord
from sweepfleet.orchestrator.journal.outcomes import after_promotion, after_rollback


@dataclass(frozen=True)
class Change:
    """`before` and `serving` are model ids, and are the same if only the pin has changed, or nothing."""

    subset: dict[str, Scalar]
    before: str | None
    serving: str
    pinned: bool


@dataclass(frozen=True)
class LeftAlone:
    subset: dict[str, Scalar]
    reason: str


@dataclass(frozen=True)
class WithdrawnForecast:
    """Rows in a target that came from a model which no longer serves. `rows` is None if their batch did not say."""

    to: str
    params: dict[str, Scalar]
    subset: dict[str, Scalar]
    model: str
    batch: str
    rows: int | None


@dataclass(frozen=True)
class Rollback:
    fleet: str
    subsets: list[Change]
    left_alone: list[LeftAlone] = field(default_factory=list)
    forecasts: list[WithdrawnForecast] = field(default_factory=list)


# A change and the model that served before it, or why there was none.
_Answer = tuple[Change, WinnerRecord | None] | Exception


def promote(records: FleetRecords, subset: str, model: str | None = None, *, pin: bool | None = None) -> Change:
    """Make a model serve, by default the newest. With `pin=False` and no model, only take the pin off."""
    found = _existing(records.outcomes([subset]).get(subset))
    chosen = None if pin is False and model is None and found.serving else _find_model(records, subset, found, model)

    def forward(subset: str, last: SubsetOutcome) -> SubsetOutcome:
        serving = last.serving
        wanted = chosen or (serving.model if serving else None)
        assert wanted is not None
        is_pinned = serving is not None and serving.pinned
        if serving and is_pinned and pin is None and wanted.id != serving.model.id:
            raise _is_pinned(last, "Add --pin to move the pin, or --unpin to take it off.")
        return after_promotion(last, wanted, time.time(), pinned=is_pinned if pin is None else pin)

    return raised(*_switch(records, [subset], forward))[0]


def rollback_subset(records: FleetRecords, subset: str) -> Rollback:
    change, withdrawn = raised(*_roll_back(records, records.outcomes([subset]) or {subset: None}, None))
    return Rollback(records.fleet, [change], forecasts=_forecasts_from(records, [withdrawn] if withdrawn else []))


def rollback_batch(records: FleetRecords, batch: str) -> Rollback:
    """Withdraw every model that this batch promoted and that still serves, all in one commit."""
    batches = records.batch_ids()
    if batch not in batches:
        hint = did_you_mean(batch, batches) or f" The latest are: {', '.join(batches[-3:]) or 'none'}."
        raise SweepfleetError(f'"{records.fleet}" has no batch {batch!r}.{hint}')
    state = records.batch(batch)
    if state and state.is_running:
        raise SweepfleetError(f"The batch {batch} is still running, and may promote more. Cancel it or wait for it.")
    promoted = {each.label for each in state.subsets if each.promoted} if state else set()
    affected = {
        subset: outcome
        for subset, outcome in sorted(records.outcomes().items())
        if label_of(outcome.subset) in promoted or (outcome.serving and outcome.serving.batch == batch)
    }
    changes, left_alone, withdrawn = [], [], list[WinnerRecord]()
    for outcome, answer in zip(affected.values(), _roll_back(records, affected, batch), strict=True):
        if isinstance(answer, Exception):
            left_alone.append(LeftAlone(outcome.subset, str(answer)))
        else:
            changes.append(answer[0])
            withdrawn += filter(None, answer[1:])
    return Rollback(records.fleet, changes, left_alone, _forecasts_from(records, withdrawn))


def _find_model(records: FleetRecords, subset: str, last: SubsetOutcome, model: str | None) -> WinnerRecord:
    """Find one of a subset's models by its id, or else the newest."""
    if last.newest is None:
        raise UnchangeableError(f"{label_of(last.subset)} has no model yet. `sweepfleet status` says why.")
    if model in (None, last.newest.id):
        return last.newest
    models = {each.newest.id: each.newest for each in records.history(subset) if each.newest}
    if model not in models:
        hint = did_you_mean(str(model), models) or f" Its latest are: {', '.join(list(models)[-5:])}."
        raise UnchangeableError(f"{label_of(last.subset)} has no model {model!r}.{hint}")
    return models[str(model)]


def _roll_back(records: FleetRecords, subsets: Mapping[str, SubsetOutcome | None], batch: str | None) -> list[_Answer]:
    wanted = {subset: sequence for subset, each in subsets.items() if each and (sequence := _sequence_before(each))}
    known = records.entries(wanted)

    def back(subset: str, last: SubsetOutcome) -> SubsetOutcome:
        label, serving, sequence = label_of(last.subset), last.serving, _sequence_before(last)
        if serving and batch and serving.batch != batch:
            raise UnchangeableError(
                f"{label} is served by {serving.model.id} by now, which that batch did not promote."
            )
        if serving and serving.pinned:
            raise _is_pinned(last, "Take the pin off first, with `promote --unpin`.")
        # What serves may have changed since those entries were read.
        entries = known if sequence == wanted.get(subset, 0) else records.entries({subset: sequence})
        if subset not in entries or (earlier := entries[subset].serving) is None:
            raise UnchangeableError(f"{label} has no earlier model to go back to.")
        return after_rollback(last, earlier, time.time())

    return _switch(records, list(subsets), back)


def _sequence_before(outcome: SubsetOutcome) -> int:
    return outcome.serving.before.sequence if outcome.serving and outcome.serving.before else 0


def _switch(
    records: FleetRecords, subsets: Sequence[str], plan: Callable[[str, SubsetOutcome], SubsetOutcome]
) -> list[_Answer]:
    """Commit the outcomes that `plan` gives."""
    before: dict[str, Serving | None] = {}

    def next_outcome(subset: str, last: SubsetOutcome | None) -> SubsetOutcome:
        before[subset] = _existing(last).serving
        return plan(subset, _existing(last))

    def described(subset: str, answer: SubsetOutcome | Exception) -> _Answer:
        if isinstance(answer, RemovedModelError):
            return UnchangeableError(
                f"`sweepfleet gc` has removed the model {answer.model} of {answer.label}. "
                "Choose another with `promote --model`. To hold more models, raise `keep`."
            )
        if isinstance(answer, Exception):
            return answer
        assert answer.serving is not None
        model = earlier.model if (earlier := before[subset]) else None
        return Change(answer.subset, model.id if model else None, answer.serving.model.id, answer.serving.pinned), model

    return list(map(described, subsets, records.update_all([(each, partial(next_outcome, each)) for each in subsets])))


def _forecasts_from(records: FleetRecords, models: Sequence[WinnerRecord]) -> list[WithdrawnForecast]:
    """Go through the batches since those models were made. A later forecast takes the place of an earlier one."""
    ids, oldest = {model.id for model in models}, min((model.batch for model in models), default=None)
    found: dict[tuple[str, str, str], WithdrawnForecast] = {}
    for state in _batches_since(records, oldest) if oldest else ():
        for each in state.subsets:
            place, made = (str(state.to), key_of(state.params), each.label), each.forecast
            if made and made.state in ("done", "fallback"):
                found.pop(place, None)
            # A batch that was killed may have written a forecast that it had no time to record.
            if made and made.model in ids and (made.state == "done" or not (state.ended or made.has_ended)):
                rows = made.rows if made.state == "done" else None
                found[place] = WithdrawnForecast(place[0], state.params, each.subset, made.model, state.id, rows)
    return list(found.values())


def _batches_since(records: FleetRecords, oldest: str) -> Iterator[BatchState]:
    """Give those that had a target. The rollback has been made by now, so a damaged one must not fail it."""
    for batch in (each for each in records.batch_ids() if each >= oldest):
        with suppress(DamagedRecordError):
            if (saved := records.saved_batch(batch)) and saved.heading.to:
                yield saved.state


def _is_pinned(last: SubsetOutcome, fix: str) -> UnchangeableError:
    assert last.serving is not None
    return UnchangeableError(f"{label_of(last.subset)} is pinned to the model {last.serving.model.id}. {fix}")


def _existing(outcome: SubsetOutcome | None) -> SubsetOutcome:
    if outcome is None:
        raise UnchangeableError("The store has no result for that subset. Run it first.")
    return outcome
