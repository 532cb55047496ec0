"""Which batch has the last word on each subset, and on its forecasts. It works on columns, for speed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.batches import (
    FINAL_STATES,
    STATES,
    BatchState,
    ForecastState,
    ForecastStatus,
    State,
)
from sweepfleet.orchestrator.journal.objections import Objection
from sweepfleet.orchestrator.journal.saved_batches import SavedBatch
from sweepfleet.orchestrator.results.overview import ForecastStage, forecast_of

Phase = Literal["running", "finished", "cancelled", "stopped", "died"]
Column = NDArray[Any]

# States are coded by their places here, in the order in which a subset goes through them.
STAGES: tuple[ForecastStage, ...] = ("queued", "pulling", "waiting", "running", *get_args(ForecastStatus))
NONE = -1
FIRST_FINAL = STATES.index("done")

_ENDED_EARLY: Mapping[Phase, str] = {"cancelled": "was cancelled", "stopped": "stopped", "died": "died"}
_LEFT_BECAUSE: Mapping[Phase, str] = {
    "finished": "its batch ended first",
    "cancelled": "its batch was cancelled",
    "stopped": "its batch stopped",
    "died": "its batch died",
}


@dataclass(frozen=True)
class BatchStatus:
    """Whether a batch still lives is asked once, so that all that is said of it agrees."""

    saved: SavedBatch
    phase: Phase

    @classmethod
    def of(cls, batch: SavedBatch | BatchState) -> "BatchStatus":
        saved = batch if isinstance(batch, SavedBatch) else SavedBatch(batch)
        if (state := saved.heading).ended is None:
            return cls(saved, "running" if state.is_running else "died")
        if state.cancelled:
            return cls(saved, "cancelled")
        return cls(saved, "stopped" if state.error or state.stopped_early else "finished")

    @property
    def heading(self) -> BatchState:
        return self.saved.heading

    @property
    def state(self) -> BatchState:
        return self.saved.state

    @property
    def run_date(self) -> date:
        return self.heading.run_date

    @property
    def is_ahead(self) -> bool:
        """Whether its run date was more than a day in the future when it ran."""
        return self.run_date > self.heading.started_on + timedelta(1)

    @property
    def title(self) -> str:
        return f"the {'side run' if self.heading.no_promote else 'batch'} {self.heading.id} for {self.run_date}"

    @property
    def how_it_ended(self) -> str | None:
        """None unless it ended before its work was done."""
        return _ENDED_EARLY.get(self.phase)

    @property
    def problem(self) -> str | None:
        """Say why it ended before its work was done, and what to do."""
        if self.how_it_ended is None:
            return None
        again = "Run it again" + ": its finished trials are kept" * self.heading.trains + "."
        if self.phase == "stopped":
            again = self.heading.error or f"{self.heading.stopped_early} Mend that, and run again."
        return f"T{self.title[1:]} {self.how_it_ended}. {again}"

    @cached_property
    def ids(self) -> pa.Array:
        """Those of its subsets."""
        return self.saved.columns["subset"].combine_chunks()

    @property
    def until(self) -> float:
        """When it ended, or was last heard of."""
        return self.heading.ended or self.heading.updated

    @property
    def error(self) -> str | None:
        return self.heading.error or self.heading.stopped_early

    @property
    def seconds_left(self) -> float | None:
        return self.saved.seconds_left if self.phase == "running" else None

    @property
    def has_failures(self) -> bool:
        return bool(self.heading.objections or self.column("has_error").any() or self.column("forecast_failed").any())

    @cached_property
    def states(self) -> Column:
        return self._shown(coded(self.saved.columns["state"], STATES), STATES)

    @cached_property
    def stages(self) -> Column:
        """Those of its forecasts."""
        return self._shown(np.maximum(coded(self.saved.columns["forecast"], STAGES), 0), STAGES)

    def column(self, name: str) -> Column:
        return np.asarray(self.saved.columns[name])

    def shown(self, state: State) -> State:
        """What a dead batch had under way is under way no longer."""
        return state if self.phase == "running" or state in FINAL_STATES else "not_run"

    def reason(self, state: str, given: str | None) -> str | None:
        """Say why a subset, or its forecast, is in this state."""
        if state == "not_run" and not (given and self.phase == "finished"):
            return _LEFT_BECAUSE.get(self.phase)
        return given or (self.heading.waiting_for if state == "waiting" else None)

    def counts(self) -> dict[State, int]:
        return tally(self.states, STATES)

    def forecast_counts(self) -> dict[ForecastStage, int]:
        return tally(self.stages, STAGES) if self.heading.to else {}

    def forecast(self, row: int) -> ForecastState:
        return forecast_of(self.saved.subset(row), is_over=self.phase != "running")

    def _shown(self, codes: Column, names: Sequence[str]) -> Column:
        return codes if self.phase == "running" else np.where(codes < FIRST_FINAL, names.index("not_run"), codes)


class LastWord:
    """For each subset: a state, the place in the list of the batch that gave it, and the subset's row there."""

    def __init__(self, states: Column) -> None:
        self.states, self.batches, self.rows = states, np.full(len(states), NONE), np.full(len(states), NONE)

    @classmethod
    def empty(cls, subsets: int) -> "LastWord":
        return cls(np.full(subsets, NONE))

    def take(self, place: int, subsets: Column, states: Column, counts: Column) -> None:
        """`subsets` and `states` are by the batch's rows, and `counts` says for which rows its word counts."""
        chosen = subsets[counts]
        self.states[chosen], self.batches[chosen], self.rows[chosen] = states[counts], place, np.flatnonzero(counts)

    def gather(self, batches: Sequence[BatchStatus], name: str, default: object) -> Column:
        """Give each subset's value in a column of its batch."""
        values = np.full(len(self.states), default)
        for place in set(self.batches.tolist()) - {NONE}:
            values[self.batches == place] = batches[place].column(name)[self.rows[self.batches == place]]
        return values


def lay_training(word: LastWord, outcomes: pa.Table, batches: Iterable[tuple[int, BatchStatus, Column]]) -> None:
    """Lay batches, oldest first, over the outcomes. A subset without one has nulls in `outcomes`."""
    statuses, times = word.states.copy(), np.asarray(outcomes["time"])
    done, unchanged, failed, not_run = map(STATES.index, ("done", "unchanged", "failed", "not_run"))
    for place, batch, subsets in batches:
        new, known, status = batch.states, word.states[subsets], statuses[subsets]
        is_own = np.asarray(pc.equal(outcomes["batch"], batch.heading.id).fill_null(False))[subsets]
        is_news = (times[subsets] < batch.heading.started) | (is_own & (new != not_run))
        # A failure stays in sight until a sweep has mended it.
        agrees = np.where(new == not_run, status != failed, status == np.where(new == unchanged, done, new))
        # What is suspect was never published.
        agrees |= new == STATES.index("suspect")
        is_settled = (known == NONE) | (known >= FIRST_FINAL)
        # Of two batches that want one subset, the one that has got further tells what happens to it.
        under_way = is_settled | (new >= known)
        ended = is_settled & ((status == NONE) | (is_news & agrees))
        word.take(place, subsets, new, np.where(new < FIRST_FINAL, under_way, ended))


def lay_forecasts(word: LastWord, listed: Sequence[BatchStatus], place: int, subsets: Column) -> None:
    """Lay one batch's forecasts over the earlier ones for its target."""
    batch = listed[place]
    new, known, params = batch.stages, word.states[subsets], batch.heading.params
    earlier, had_failed = (
        [each.heading.params for each in listed],
        word.gather(listed, "forecast_failed", False)[subsets],
    )
    covers = np.array([params == old or str(params.get("run_date")) > str(old.get("run_date")) for old in earlier])
    is_undated = np.array(["run_date" not in params or "run_date" not in old for old in earlier])
    covers, is_undated = covers[word.batches[subsets]], is_undated[word.batches[subsets]]
    # A failure stays in sight until its own rows, or a later day's, have been tried again.
    was_tried = (new >= FIRST_FINAL) & (new != STAGES.index("not_run")) & (covers | is_undated)
    cases = (
        # What a running batch has not come to yet is no news.
        ((batch.phase == "running") & np.asarray(batch.saved.columns["forecast"].is_null()), False),
        (known == NONE, True),
        (known < FIRST_FINAL, new < FIRST_FINAL),
        (new == STAGES.index("kept"), covers & ~had_failed),
        (had_failed, batch.column("forecast_failed") | was_tried),
    )
    word.take(place, subsets, new, np.select([case[0] for case in cases], [case[1] for case in cases], default=True))


def open_objections(batches: Sequence[BatchStatus]) -> list[tuple[BatchStatus, Objection]]:
    """An objection stays in sight until a batch has done its work again. `batches` are newest first."""
    own = [each for each in batches if not each.heading.no_promote]
    return [
        (batch, objection)
        for place, batch in enumerate(own)
        for objection in batch.heading.objections
        if not any(_answers(later, batch.heading, objection) for later in own[:place])
    ]


def _answers(later: BatchStatus, batch: BatchState, objection: Objection) -> bool:
    new = later.heading
    is_same_work = bool(new.to) if objection.check in ("forecast", "prepare") else new.trains or not batch.trains
    if later.phase != "finished" or new.run_date < batch.run_date or not is_same_work:
        return False
    return new.is_whole or {Subset(each).id for each in objection.subsets} <= set(later.column("subset"))


def numbered(lists: Sequence[pa.Array]) -> tuple[pa.Array, list[Column]]:
    """Give the distinct ids in these lists, and each list as positions among them."""
    encoded = pa.concat_arrays(lists).dictionary_encode()
    ends = np.cumsum([len(each) for each in lists[:-1]], dtype=int)
    return encoded.dictionary, np.split(np.asarray(encoded.indices), ends)


def coded(values: pa.ChunkedArray, names: Sequence[str]) -> Column:
    return np.asarray(pc.index_in(values, pa.array(names)).fill_null(NONE)).astype(int)


def tally(codes: Column, names: Sequence[Any]) -> dict[Any, int]:
    counts = np.bincount(codes[codes != NONE], minlength=len(names)).tolist()
    return {name: count for name, count in zip(names, counts, strict=True) if count}
