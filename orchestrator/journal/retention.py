"""Which of a fleet's packs and checkpoint folders `gc` may delete, and how that is kept from racing with writers.

`gc` commits a removal to the journal before it deletes anything. Whoever comes first in the journal wins: a batch or a
promotion that names a model afterwards is refused, and `gc` spares one that was named before.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sweepfleet.base.record import Record
from sweepfleet.base.values import key_of
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.models import SubsetOutcome, WinnerRecord


class KeptModel(NamedTuple):
    """A winning trial, which counts as one model with its final fit."""

    key: str
    ids: tuple[str, ...]
    places: tuple[str, ...]
    sweep: str | None
    """Its attempt, unless it is a refit."""
    has_won: bool
    """False for the model of a side run or a backfill."""

    @classmethod
    def of(cls, model: WinnerRecord, *, has_won: bool) -> "KeptModel":
        sweep = model.attempt if model.work == "sweep" else None
        return cls(key_of(model.attempt, model.trial)[:12], (model.id,), tuple(sorted(model.places)), sweep, has_won)


class Inventory(Record, frozen=True):
    """What is stored, going by the journal up to `commit`. It spares the next `gc` reading that far back."""

    commit: int = 0
    models: dict[str, tuple[KeptModel, ...]] | None = None
    """Each subset's, newest first, if the fleet has a `keep`."""
    named: tuple[str, ...] = ()
    """Otherwise, the places in models/ that some commit has named."""


@dataclass(frozen=True)
class Retirement:
    """The places that are to go, and what is then left."""

    places: frozenset[str]
    left: Inventory


def find_retirement(records: FleetRecords, known: Inventory, stored: Collection[str]) -> Retirement:
    """`stored` are the places in models/, as listed before it was seen that none of the fleet's batches runs."""
    records.catch_up()
    journal, keep = records.journal, records.summary().keep
    number = journal.number
    if known.commit > number or (known.models is None) != (keep is None):
        known = Inventory()
    changed = ((entry.subset, entry.outcome()) for entry in journal.backwards(after=known.commit))
    if keep is None:
        named = {*known.named, *(place for _, outcome in changed for place in _places(outcome))}
        # The inventory is checked before it costs anyone a model.
        if unnamed := set(stored) - named:
            unnamed -= {place for entry in journal.backwards() for place in _places(entry.outcome())}
        left = Inventory(commit=number, named=tuple(sorted(set(stored) - unnamed)))
        return Retirement(journal.removing | unnamed, left)

    newer, served = defaultdict[str, list[KeptModel]](list), defaultdict[str, list[KeptModel]](list)
    # The latest outcomes are always read, so that no fault of the inventory can cost a model that serves.
    latest = journal.latest.copy()
    for subset, outcome in changed:
        newer[subset] += _kept_models(outcome)
        served[subset] += _served(outcome)
    models, unwanted = dict[str, tuple[KeptModel, ...]](), set(stored)
    for subset, entry in latest.items():
        outcome, older = entry.outcome(), (known.models or {}).get(subset, ())
        its = _merged(
            [*_kept_models(outcome), *newer.pop(subset, ()), *older, *_served(outcome), *served.pop(subset, ())]
        )
        old = [each for each in _surplus(its, keep) if _may_go(records.store, each, outcome)]
        models[subset] = tuple(each for each in its if each not in old)
        unwanted.update(place for each in old for place in (*each.places, *_refits_replaced_by(records.store, each)))
    unwanted -= {place for its in models.values() for each in its for place in each.places}
    return Retirement(journal.removing | unwanted, Inventory(commit=number, models=models))


def retire(records: FleetRecords, retirement: Retirement, delete: Callable[[Collection[str]], None]) -> None:
    """Have `delete` delete those places that no commit has named since they were found."""
    journal, places = records.journal, retirement.places
    with journal.lock:
        while places:
            journal.catch_up()
            # Reading back may catch up further, and then the commit would follow entries that were not looked at.
            number = journal.number
            since = journal.backwards(after=retirement.left.commit)
            places -= {place for entry in since for place in _places(entry.outcome())}
            if journal.number == number and journal.commit(removing=journal.removing | places):
                break
        delete(places)
        while places and not journal.commit(removing=journal.removing - places):
            journal.catch_up()


def _places(outcome: SubsetOutcome) -> set[str]:
    return {place for model in outcome.models for place in model.places}


def _kept_models(outcome: SubsetOutcome) -> list[KeptModel]:
    models = ((outcome.backtest, False), (outcome.winner, True))
    return [KeptModel.of(model, has_won=has_won) for model, has_won in models if model and model.places]


def _served(outcome: SubsetOutcome) -> list[KeptModel]:
    """A model that was beyond `keep` may have been promoted by hand while another kept its pack."""
    serving = outcome.serving
    return [KeptModel.of(serving.model, has_won=False)] if serving and serving.model is not outcome.winner else []


def _merged(models: Iterable[KeptModel]) -> list[KeptModel]:
    merged: dict[str, KeptModel] = {}
    for each in models:
        first = merged.setdefault(each.key, each)
        if first != each:
            ids, places = tuple(sorted({*first.ids, *each.ids})), tuple(sorted({*first.places, *each.places}))
            merged[each.key] = first._replace(ids=ids, places=places, has_won=first.has_won or each.has_won)
    return list(merged.values())


def _surplus(models: Iterable[KeptModel], keep: int) -> Iterator[KeptModel]:
    """Only winners make a winner old. Any other model is also made old by others like it."""
    winners = others = 0
    for each in models:
        if winners >= keep or (others >= keep and not each.has_won):
            yield each
        winners, others = winners + each.has_won, others + (not each.has_won)


def _may_go(store: Store, model: KeptModel, outcome: SubsetOutcome) -> bool:
    before = outcome.serving.before if outcome.serving else None
    if (before and before.id in model.ids) or any(each.id in model.ids for each in outcome.models):
        return False
    return model.sweep is None or not _is_being_topped_up(Attempt(store, model.sweep))


def _is_being_topped_up(attempt: Attempt) -> bool:
    finished = max(attempt.store.numbers(f"{attempt.folder}/conclusions"), default=0)
    begun = attempt.store.numbers(f"{attempt.folder}/progress")
    return attempt.count_trials() > finished or any(number >= finished for number in begun)


def _refits_replaced_by(store: Store, model: KeptModel) -> Iterator[str]:
    """A refit that got worse was never published. Its checkpoint goes with the sweep that followed on its rows."""
    if model.sweep is None:
        return
    parent, sweep, _ = model.sweep.rsplit("/", 2)
    for name in (name for name in store.names(parent) if name.startswith(f"{sweep}-refit-")):
        for number in store.numbers(f"{parent}/{name}"):
            result = Attempt(store, f"{parent}/{name}/{number}").result()
            for trial in result.trials if result else ():
                yield from (each.folder for each in (trial.checkpoint, trial.saved) if each)
