"""Which of a fleet's models `keep` lets `gc` remove, and how that is kept from racing with a batch.

Old rows can come back, and a batch would then publish their old winner again. So `gc` first marks a checkpoint as
removed, then sees that no batch of the fleet runs, then that the subset has had no new outcome, and only then deletes.
A batch that starts later finds the mark, and trains again. A mark is never taken back.
A promotion by hand adds an outcome that reserves its model, and then looks for the mark.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sweepfleet.base.record import Record
from sweepfleet.cache.store import DamagedRecordError
from sweepfleet.orchestrator.records.attempts import Attempt
from sweepfleet.orchestrator.records.fleet_records import FleetRecords
from sweepfleet.orchestrator.records.models import SubsetOutcome, WinnerRecord


class KeptModel(Record, frozen=True):
    """A winning trial's checkpoint folders: its own, and that of its final fit."""

    attempt: str
    trial: int
    checkpoints: tuple[str, ...]


class KeptModels(Record, frozen=True):
    """A subset's models that are still stored, oldest first, going by its history up to `sequence`."""

    sequence: int = 0
    models: tuple[KeptModel, ...] = ()

    def with_newest(self, winner: WinnerRecord | None) -> "KeptModels":
        if not winner or not (folders := winner.checkpoint_folders):
            return self
        same = [each for each in self.models if (each.attempt, each.trial) == (winner.attempt, winner.trial)]
        folders = sorted({*folders, *(folder for each in same for folder in each.checkpoints)})
        newest = KeptModel(attempt=winner.attempt, trial=winner.trial, checkpoints=tuple(folders))
        return self.model_copy(update={"models": (*(each for each in self.models if each not in same), newest)})


@dataclass(frozen=True)
class Retirement:
    """The checkpoint folders of one subset that are to go, and the models that it then has."""

    subset: str
    checkpoints: list[str]
    left: KeptModels


def retirements(
    records: FleetRecords,
    outcomes: Mapping[str, SubsetOutcome],
    known: Mapping[str, KeptModels],
    keep: int,
    damaged: list[DamagedRecordError],
) -> Iterator[Retirement]:
    """This reads only the history that is newer than `known`."""
    for subset, outcome in outcomes.items():
        kept = known.get(subset, KeptModels())
        news = records.history(subset, damaged, after=kept.sequence)
        if news and news[-1] != outcome:
            # Its newest record is damaged, or is being written, so nobody can tell which model is current.
            continue
        for each in news:
            kept = kept.with_newest(each.newest)
        try:
            yield _retirement(records, subset, outcome, kept.with_newest(outcome.newest), keep)
        except DamagedRecordError as error:
            damaged.append(error)


def _retirement(records: FleetRecords, subset: str, outcome: SubsetOutcome, kept: KeptModels, keep: int) -> Retirement:
    # Format 1 does not name the model to roll back to, which is the last but one.
    surplus, protected = kept.models[: -(keep if outcome.promoted else max(keep, 2))], outcome.protected
    unprotected = (each for each in surplus if protected.isdisjoint(each.checkpoints))
    old = [each for each in unprotected if not _is_being_topped_up(Attempt(records.store, each.attempt))]
    left = tuple(each for each in kept.models if each not in old)
    folders = {folder for each in old for folder in (*each.checkpoints, *_refits_replaced_by(records, each))}
    folders -= {folder for each in left for folder in each.checkpoints} | protected
    return Retirement(subset, sorted(folders), KeptModels(sequence=outcome.sequence, models=left))


def _is_being_topped_up(attempt: Attempt) -> bool:
    concluded = max(attempt.store.numbers(f"{attempt.folder}/conclusions"), default=0)
    begun = attempt.store.numbers(f"{attempt.folder}/progress")
    return attempt.count_trials() > concluded or any(number >= concluded for number in begun)


def _refits_replaced_by(records: FleetRecords, model: KeptModel) -> Iterator[str]:
    """A refit that got worse was never published. Its checkpoint goes with the sweep that followed on its rows."""
    store, (parent, sweep, _) = records.store, model.attempt.rsplit("/", 2)
    refits = [] if "-" in sweep else [name for name in store.names(parent) if name.startswith(f"{sweep}-refit-")]
    for name in refits:
        for number in store.numbers(f"{parent}/{name}"):
            conclusion = Attempt(store, f"{parent}/{name}/{number}").conclusion()
            for trial in conclusion.trials if conclusion else ():
                yield from (each.folder for each in (trial.checkpoint, trial.saved) if each)
