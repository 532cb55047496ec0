"""The documents that the store keeps of sweeps and subsets. Add optional fields, and change none."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import cached_property, lru_cache
from typing import Any, Literal, Self

from pydantic import Field

from sweepfleet.base.record import Record
from sweepfleet.base.values import Kind, Scalar, key_of
from sweepfleet.cache.store import Blob

Mode = Literal["min", "max"]
WorkKind = Literal["sweep", "refit"]
StopReason = Literal["trials", "patience", "exhausted", "stop rule", "deadline"]

_MAX_MESSAGE = 2_000
_MAX_TRACEBACK = 20_000
# A query's id, an address, or a number.
_VARYING = re.compile(r"\b[0-9a-f]{8}(-[0-9a-f]{4,12}){4}\b|\b0x[0-9a-f]+|\d+(\.\d+)?")


class Failure(Record, frozen=True):
    kind: str
    message: str
    traceback: str | None = None
    log: str | None = None
    attempt: str | None = None
    """The attempt whose trials all failed, if that is what this stands for."""

    @classmethod
    def of(cls, kind: str, message: str, traceback: str | None = None, **more: Any) -> Self:
        """Make a failure of bounded size, out of any text."""
        return cls(
            kind=kind,
            message=_storable(message[:_MAX_MESSAGE]),
            traceback=traceback and _storable(traceback[-_MAX_TRACEBACK:]),
            **more,
        )

    def with_log(self, log: str | None) -> Self:
        return self.model_copy(update={"log": log})

    @property
    def summary(self) -> str:
        return ": ".join(filter(None, (self.kind, self.message)))

    @property
    def cause(self) -> str:
        """The summary without what differs from subset to subset, so that like failures can be grouped."""
        return _VARYING.sub("N", self.summary.partition("\n")[0])


class Checkpoint(Record, frozen=True):
    folder: str
    files: dict[str, Blob]
    empty_folders: tuple[str, ...] = ()

    @property
    def places(self) -> set[str]:
        """The packs and the folder that hold its files. `gc` deletes a place as a whole."""
        return {self.folder if blob.offset is None else blob.path for blob in self.files.values()}

    @property
    def location(self) -> str:
        """Its folder or, if its files are packed, their pack."""
        return min(self.places, default=self.folder)


class StoredProposal(Record, frozen=True):
    """A configuration to try, in the searchers' encoding, and where it came from."""

    point: dict[str, Any]
    origin: str


class Trial(StoredProposal, frozen=True):
    number: int
    config: dict[str, Any]
    exact_config: Any = None
    """In the encoding of fleet/configs.py, where plain JSON cannot hold it."""
    score: float | None
    metrics: dict[str, int | float] = Field(default_factory=dict)
    """Every number in the report that gave the score."""
    reports: int
    checkpoint: Checkpoint | None = None
    saved: Checkpoint | None = None
    """What `prepare` gave to `data.save`. The trials that were given the same values share it."""
    error: Failure | None = None
    log: str | None = None
    batch: str
    node: str
    started: float
    ended: float
    peak_memory: int


class TrialProgress(StoredProposal, frozen=True):
    """A trial that was under way, and all that is needed to go on with it."""

    number: int
    losses: int = 0
    latest: Checkpoint | None = None
    reports: int = 0
    seconds: float = 0
    best: Checkpoint | None = None
    score: float | None = None
    score_with_checkpoint: float | None = None
    metrics: dict[str, int | float] = Field(default_factory=dict)


class AttemptStart(Record, frozen=True):
    """What an attempt began with."""

    subset: dict[str, Scalar]
    metric: str
    mode: Mode
    parts: dict[str, str]
    space: dict[str, Any]
    starts: list[StoredProposal]
    batch: str
    time: float


class AttemptResult(Record, frozen=True):
    """An attempt's trials in one file. Topping the attempt up adds another result."""

    trials: list[Trial]
    ending: StopReason
    patience: int | None
    batch: str
    time: float
    params: dict[str, Scalar] | None = None
    run_date: date | None = None

    @property
    def is_scored(self) -> bool:
        return any(trial.score is not None for trial in self.trials)


class RefitBasis(Record, frozen=True):
    """The sweep whose best point a subset's refits take."""

    point: dict[str, Any]
    attempt: str
    swept_on: date
    trials: int
    ending: StopReason
    patience: int | None
    mean_seconds: float | None = None
    best_seconds: float | None = None
    """How long its trials took on average, and how long the best one took."""

    @classmethod
    def of(cls, attempt: str, sweep: AttemptResult, best: Trial) -> "RefitBasis":
        facts = sweep.model_dump(include={"ending", "patience"})
        facts["mean_seconds"] = sum(trial.ended - trial.started for trial in sweep.trials) / len(sweep.trials)
        facts["best_seconds"] = best.ended - best.started
        return cls(point=best.point, attempt=attempt, swept_on=_day(sweep), trials=len(sweep.trials), **facts)


@dataclass(frozen=True, slots=True)
class Night:
    """A batch holds a month of these for each subset, and a Record would take five times the memory."""

    run_date: date
    work: WorkKind
    score: float

    def __reduce__(self) -> tuple[Any, ...]:
        """Each visit takes them to its lane, and the default for slots is several times slower."""
        return Night, (self.run_date, self.work, self.score)


class WinnerRecord(Record, frozen=True):
    config: dict[str, Any]
    score: float
    metric: str
    mode: Mode
    trial: int
    checkpoint: Checkpoint | None
    attempt: str
    trials: int
    parts: dict[str, str]
    code: str
    batch: str
    time: float
    rows: int
    data_bytes: int
    peak_memory: int
    trial_seconds: float
    exact_config: Any = None
    failed_trials: int = 0
    trial_error: str | None = None
    """The commonest error of the trials that failed."""
    metrics: dict[str, int | float] = Field(default_factory=dict)
    params: dict[str, Scalar] | None = None
    unread_parts: tuple[str, ...] = ()
    """Parts of a sweep's key that its code cannot have read, so that any value of them suits it."""
    run_date: date | None = None
    work: WorkKind = "sweep"
    basis: RefitBasis | None = None
    final_attempt: str | None = None
    """If there was a final fit, `checkpoint` is its last one, and `held_out` that of the trial with the score."""
    held_out: Checkpoint | None = None
    saved: Checkpoint | None = None
    held_out_saved: Checkpoint | None = None
    side: bool = False
    """Whether a batch with --no-promote trained it."""

    @property
    def day(self) -> date:
        """The run date that it was trained for."""
        return _day(self)

    @property
    def id(self) -> str:
        return _model_id(self.attempt, self.trials, self.final_attempt)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [each for each in (self.checkpoint, self.held_out, self.saved, self.held_out_saved) if each]

    @property
    def places(self) -> set[str]:
        return {place for each in self.checkpoints for place in each.places}

    @property
    def sweep(self) -> "WinnerRecord":
        """A refit's one trial says nothing about tuning. This has the attempt and trials of the sweep behind it."""
        return self.model_copy(update=self.basis.model_dump(include={"attempt", "trials"})) if self.basis else self

    @property
    def before_final_fit(self) -> "WinnerRecord":
        """The same model with the checkpoint that has not seen the rows which were held out."""
        held_out = {"checkpoint": self.held_out, "saved": self.held_out_saved}
        return self.model_copy(update=held_out) if self.final_attempt else self

    @property
    def night(self) -> Night:
        return Night(run_date=_day(self), work=self.work, score=self.score)

    @property
    def swept_on(self) -> date:
        return self.basis.swept_on if self.basis else _day(self)


class Verdict(Record, frozen=True):
    """Why `model` took the place of `rival`, or did not. The scores are their own, unless they were `evaluated`."""

    serves: bool
    why: str
    model: str
    score: float | None
    rival: str | None = None
    rival_score: float | None = None
    evaluated: bool = False
    error: Failure | None = None
    """What `evaluate` or `promote` raised."""

    def gain(self, mode: Mode) -> float | None:
        """By what fraction `model` beat `rival` on the same rows. None if they were not scored on the same rows."""
        if not self.evaluated or self.score is None or self.rival_score is None:
            return None
        return -worse_than(self.rival_score, self.score, mode)


class RollbackModel(Record, frozen=True):
    """The model that served before. It is in the entry `sequence` of its subset's history."""

    id: str
    sequence: int


class Serving(Record, frozen=True):
    """What serves, since when and why. `batch` is the one that promoted it, if it was not promoted by hand."""

    model: WinnerRecord
    since: float
    verdict: Verdict
    batch: str | None = None
    pinned: bool = False
    before: RollbackModel | None = None


class WithdrawnModel(Record, frozen=True):
    """A model that a rollback took out of service at `time`, and the night that made it."""

    id: str
    night: Night
    time: float


class Skipped(Record, frozen=True):
    """`prepare` raised `Skip` on the rows and code that `parts` stand for."""

    reason: str
    parts: dict[str, str]


class Deferral(Record, frozen=True):
    """A sweep that a deadline has put off or cut short. It stays due until a batch finishes it."""

    kind: Literal["new", "worse", "forced", "due"]
    due: date
    put_off: date
    """The run date since which it has waited."""


class FleetSummary(Record, frozen=True):
    """What readers of the store need to know of a fleet's file. `listed` has the ids of its last full batch."""

    listed: list[str] | None = None
    retune_days: int | None = None
    keep: int | None = None
    listed_on: date | None = None
    """The run date of that batch."""
    pairs: tuple[str, ...] = ()
    """Each is a digest of training code, and of a `predict` or an `evaluate` that suits its models."""

    @cached_property
    def _listed(self) -> frozenset[str]:
        return frozenset(self.listed or ())

    def lists(self, subset: str) -> bool:
        """Before the first full batch, every subset counts as listed."""
        return self.listed is None or subset in self._listed


class SubsetOutcome(Record, frozen=True):
    """Where one subset stands after a batch. `stale` means that its winner is older than what was last asked for."""

    sequence: int
    subset: dict[str, Scalar]
    kinds: dict[str, Kind | None]
    status: Literal["done", "empty", "skipped", "failed", "not_run"]
    """It is "not_run" while only side runs have trained the subset."""
    error: Failure | None
    winner: WinnerRecord | None
    previous_score: float | None
    batch: str
    time: float
    as_of: float | None = None
    """When its rows were known to be the newest."""
    run_date: date | None = None
    """That of the last batch which gave it a winner. The winner's own is earlier if earlier rows came back."""
    accepted: bool = False
    """Whether `batch` ran with --accept."""
    nights: tuple[Night, ...] = ()
    """The latest winners' scores, oldest first."""
    skipped: Skipped | None = None
    serving: Serving | None = None
    held_back: Verdict | None = None
    """Why `winner` does not serve."""
    backtest: WinnerRecord | None = None
    """A model that is newer than `winner`, from a side run or a backfill."""
    deferred: Deferral | None = None
    withdrawn: tuple[WithdrawnModel, ...] = ()
    """The latest models that were rolled back, oldest first."""

    @property
    def newest(self) -> WinnerRecord | None:
        return self.backtest or self.winner

    @property
    def models(self) -> list[WinnerRecord]:
        return [each for each in (self.winner, self.backtest, self.serving and self.serving.model) if each]

    @property
    def stale(self) -> bool:
        return self.winner is not None and self.status != "done"


def badness(score: float, mode: Mode) -> float:
    return score if mode == "min" else -score


def worse_than(earlier: float, score: float, mode: Mode) -> float:
    """By what fraction of `earlier`. Below 0 is better."""
    gap = badness(score, mode) - badness(earlier, mode)
    return gap / abs(earlier) if earlier else gap and math.copysign(math.inf, gap)


def better_or_worse(gain: float) -> str:
    if not gain:
        return "as good"
    size = abs(gain)
    amount = "" if math.isinf(size) else "under 0.1% " if size < 0.001 else f"{size:,.1%} ".replace(".0%", "%")
    return amount + ("better" if gain > 0 else "worse")


def improves(score: float | None, best: float | None, mode: Mode) -> bool:
    return score is not None and (best is None or badness(score, mode) < badness(best, mode))


def best_trial(trials: list[Trial], mode: Mode) -> Trial | None:
    ranked = [(badness(trial.score, mode), trial.number, trial) for trial in trials if trial.score is not None]
    return min(ranked, key=lambda entry: entry[:2])[2] if ranked else None


def commonest_error(trials: list[Trial]) -> Failure | None:
    errors = [trial.error for trial in trials if trial.error]
    counts = Counter(error.cause for error in errors)
    return max(errors, key=lambda error: counts[error.cause], default=None)


@lru_cache(4096)
def _model_id(attempt: str, trials: int, final_attempt: str | None) -> str:
    return key_of(attempt, trials, final_attempt)[:12]


def _day(made: AttemptResult | WinnerRecord) -> date:
    return made.run_date or datetime.fromtimestamp(made.time, UTC).date()


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
