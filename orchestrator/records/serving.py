"""Changes by hand of what serves: promotions, pins and rollbacks. They are safe beside a batch and beside `gc`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.values import Scalar, key_of
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.records.batches import BatchState
from sweepfleet.orchestrator.records.fleet_records import FleetRecords
from sweepfleet.orchestrator.records.models import Serving, SubsetOutcome, WinnerRecord
from sweepfleet.orchestrator.records.outcomes import after_promotion, after_rollback, following


class UnchangeableError(SweepfleetError):
    """What serves one subset cannot be changed as was asked."""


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


def promote(records: FleetRecords, subset: str, model: str | None = None, *, pin: bool | None = None) -> Change:
    """Make a model serve, by default the newest. With `pin=False` and no model, only take the pin off."""
    found = _existing(records.latest(subset))
    chosen = None if pin is False and model is None and found.serving else find_model(records, subset, model)

    def forward(last: SubsetOutcome) -> tuple[WinnerRecord, SubsetOutcome]:
        serving = last.serving
        wanted = chosen or (serving.model if serving else None)
        assert wanted is not None
        is_pinned = serving is not None and serving.pinned
        if serving and is_pinned and pin is None and wanted.id != serving.model.id:
            raise _is_pinned(last, "Add --pin to move the pin, or --unpin to take it off.")
        return wanted, after_promotion(last, wanted, time.time(), pinned=is_pinned if pin is None else pin)

    return _switch(records, subset, forward)[0]


def rollback_subset(records: FleetRecords, subset: str) -> Rollback:
    change, withdrawn = _roll_back(records, subset, None)
    return Rollback(records.fleet, [change], forecasts=_forecasts_from(records, [withdrawn]))


def rollback_batch(records: FleetRecords, batch: str) -> Rollback:
    """Withdraw every model that this batch promoted and that still serves."""
    batches = [name.removesuffix(".json") for name in records.store.names(f"{records.folder}/batches")]
    if batch not in batches:
        hint = did_you_mean(batch, batches) or f" The latest are: {', '.join(batches[-3:]) or 'none'}."
        raise SweepfleetError(f'"{records.fleet}" has no batch {batch!r}.{hint}')
    state = records.batch(batch)
    if state and state.is_running:
        raise SweepfleetError(f"The batch {batch} is still running, and may promote more. Cancel it or wait for it.")
    promoted = {each.label for each in state.subsets if each.promoted} if state else set()
    changes, left_alone, withdrawn = [], [], []
    for subset in sorted(records.outcomes()):
        outcome = _existing(records.latest(subset))
        if label_of(outcome.subset) in promoted or (outcome.serving and outcome.serving.batch == batch):
            try:
                change, model = _roll_back(records, subset, batch)
            except UnchangeableError as error:
                left_alone.append(LeftAlone(outcome.subset, str(error)))
            else:
                changes.append(change)
                withdrawn.append(model)
    return Rollback(records.fleet, changes, left_alone, _forecasts_from(records, withdrawn))


def find_model(records: FleetRecords, subset: str, model: str | None) -> WinnerRecord:
    """Find one of a subset's models by its id, or else the newest."""
    last = _existing(records.latest(subset))
    if last.newest is None:
        raise UnchangeableError(f"{label_of(last.subset)} has no model yet. `sweepfleet status` says why.")
    if model in (None, last.newest.id):
        return last.newest
    models = {each.newest.id: each.newest for each in records.history(subset) if each.newest}
    if model not in models:
        hint = did_you_mean(str(model), models) or f" Its latest are: {', '.join(list(models)[-5:])}."
        raise UnchangeableError(f"{label_of(last.subset)} has no model {model!r}.{hint}")
    return models[str(model)]


def _roll_back(records: FleetRecords, subset: str, batch: str | None) -> tuple[Change, WinnerRecord]:
    def back(last: SubsetOutcome) -> tuple[WinnerRecord, SubsetOutcome]:
        label, serving = label_of(last.subset), last.serving
        if serving and batch and serving.batch != batch:
            raise UnchangeableError(
                f"{label} is served by {serving.model.id} by now, which that batch did not promote."
            )
        if serving and serving.pinned:
            raise _is_pinned(last, "Take the pin off first, with `promote --unpin`.")
        if (earlier := _served_before(records, subset, last)) is None:
            raise UnchangeableError(f"{label} has no earlier model to go back to.")
        return earlier.model, after_rollback(last, earlier, time.time())

    change, withdrawn = _switch(records, subset, back)
    assert withdrawn is not None
    return change, withdrawn


def _served_before(records: FleetRecords, subset: str, last: SubsetOutcome) -> Serving | None:
    if (serving := last.serving) is None:
        return None
    if serving.before:
        entry = records.entry(subset, serving.before.sequence)
        return entry.serving if entry else None
    # In format 1 each winner served in its turn.
    earlier = None
    for entry in records.history(subset):
        if entry.promoted or (entry.winner and entry.winner.id == serving.model.id):
            break
        earlier = entry.serving
    return earlier


def _switch(
    records: FleetRecords, subset: str, plan: Callable[[SubsetOutcome], tuple[WinnerRecord, SubsetOutcome]]
) -> tuple[Change, WinnerRecord | None]:
    """Append the outcome that `plan` gives, in which its model serves. Gives the model that served before, too.

    `gc` may be removing a model that nothing protects. So that is reserved first, and only then seen to be unmarked:
    retention.py takes the same two steps in the other order.
    """
    before: Serving | None = None
    has_switched = False

    def next_outcome(found: SubsetOutcome | None) -> SubsetOutcome:
        nonlocal before, has_switched
        last = _existing(found)
        before, (model, outcome) = last.serving, plan(last)
        if any(map(records.is_removed, set(model.checkpoint_folders) - last.surely_whole)):
            raise UnchangeableError(
                f"`sweepfleet gc` has removed the model {model.id} of {label_of(last.subset)}. "
                "Choose another with `promote --model`. To hold more models, raise `keep`."
            )
        has_switched = last.protected >= set(model.checkpoint_folders)
        return outcome if has_switched else following(last, reserved=tuple(model.checkpoint_folders))

    while not has_switched:
        outcome = records.update(subset, next_outcome)
    assert outcome.serving is not None
    model, serving = before.model if before else None, outcome.serving
    return Change(outcome.subset, model.id if model else None, serving.model.id, serving.pinned), model


def _forecasts_from(records: FleetRecords, models: Sequence[WinnerRecord]) -> list[WithdrawnForecast]:
    """Go through the batches since those models were made. A later forecast takes the place of an earlier one."""
    ids, oldest = {model.id for model in models}, min((model.batch for model in models), default=None)
    names = [name for name in records.store.names(f"{records.folder}/batches") if oldest and name >= oldest]
    found: dict[tuple[str, str, str], WithdrawnForecast] = {}
    for name in names:
        path = f"{records.folder}/batches/{name}"
        for state in records.store.read_all([path], BatchState, []).values():
            for each in state.subsets if state.to else ():
                place, made = (str(state.to), key_of(state.params), each.label), each.forecast
                if made and made.state in ("done", "fallback"):
                    found.pop(place, None)
                # A batch that was killed may have written a forecast that it had no time to record.
                if made and made.model in ids and (made.state == "done" or not (state.ended or made.has_ended)):
                    rows = made.rows if made.state == "done" else None
                    found[place] = WithdrawnForecast(place[0], state.params, each.subset, made.model, state.id, rows)
    return list(found.values())


def _is_pinned(last: SubsetOutcome, fix: str) -> UnchangeableError:
    assert last.serving is not None
    return UnchangeableError(f"{label_of(last.subset)} is pinned to the model {last.serving.model.id}. {fix}")


def _existing(outcome: SubsetOutcome | None) -> SubsetOutcome:
    if outcome is None:
        raise UnchangeableError("The store has no sound record of that subset. Run it again with --force.")
    return outcome
