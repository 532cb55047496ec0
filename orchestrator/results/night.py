"""The summary of one night, from which the terminal, the JSON, Prefect and the report all take their figures and words.

A night is the batches of one run date. Each subset counts once, by what last happened to it. So a retry mends the
night, a `predict` adds its forecasts, and a rerun that finds nothing to do takes nothing from it.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc

from sweepfleet.base.units import counted, format_duration
from sweepfleet.base.values import key_of
from sweepfleet.orchestrator.accuracy.ledger import STANDING_DAYS, Standing
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.journal.batches import STATES, BatchState, SomeSubsets
from sweepfleet.orchestrator.journal.cost import BatchCost, format_cost
from sweepfleet.orchestrator.journal.objections import Objection
from sweepfleet.orchestrator.results.overlay import (
    STAGES,
    BatchStatus,
    Column,
    LastWord,
    numbered,
    open_objections,
    tally,
)
from sweepfleet.orchestrator.results.overview import ForecastStage, counts_in_words, some_of

NightVerdict = Literal["ok", "failed", "unfinished", "running"]

_WRITTEN: tuple[ForecastStage, ...] = ("done", "fallback")
# A rerun that finds a subset in the first state leaves it in any of the others.
_TRAINING_STAYS = {"not_run": STATES[4:-1], "unchanged": ("done",)}
_FORECAST_STAYS = {"not_run": STAGES[4:-1], "kept": STAGES[4:-1]}


@dataclass(frozen=True)
class TargetSummary:
    to: str
    counts: dict[ForecastStage, int]
    rows: int


class NightSummary:
    """`batches` are oldest first. It reads their subsets by columns, so it is quick for any number of them."""

    def __init__(self, batches: Sequence[BatchStatus], accuracy: Standing | None) -> None:
        self.batches, self.accuracy = list(batches), accuracy
        self.fleet, self.run_date = batches[-1].heading.fleet, batches[-1].run_date
        self.trains = any(each.heading.trains for each in batches)
        self._ids, self._places = numbered([each.ids for each in batches])
        self._training, self._forecasts = LastWord.empty(len(self._ids)), dict[tuple[str, str], LastWord]()
        # A subset that has failed, and was then taken off the fleet's list, no longer counts.
        lists = [its for each, its in zip(batches, self._places, strict=True) if each.heading.is_whole and len(its)]
        self._is_listed = np.zeros(len(self._ids), bool)
        self._is_listed[lists[-1] if lists else slice(None)] = True
        for place, (batch, subsets) in enumerate(zip(batches, self._places, strict=True)):
            heading, is_listed = batch.heading, self._is_listed[subsets]
            if heading.trains:
                is_news = _is_news(batch.states, self._training.states[subsets], STATES, _TRAINING_STAYS)
                self._training.take(place, subsets, batch.states, is_listed & is_news)
            if heading.to:
                # Other params give other rows, which replace none of these.
                word = self._forecasts.setdefault((heading.to, key_of(heading.params)), LastWord.empty(len(self._ids)))
                is_news = _is_news(batch.stages, word.states[subsets], STAGES, _FORECAST_STAYS)
                word.take(place, subsets, batch.stages, is_listed & is_news)

    @classmethod
    def of(cls, batch: BatchState) -> "NightSummary":
        """Sum up one batch alone, for whoever ran it."""
        return cls([BatchStatus.of(batch)], batch.accuracy)

    @property
    def started(self) -> float:
        return min(each.heading.started for each in self.batches)

    @property
    def ended(self) -> float | None:
        return None if self._has("running") else max(each.until for each in self.batches)

    @property
    def seconds(self) -> float:
        """The time of its batches, without the pauses between them."""
        return sum(each.until - each.heading.started for each in self.batches)

    @property
    def queries(self) -> int:
        return sum(each.heading.queries for each in self.batches)

    @cached_property
    def cost(self) -> BatchCost | None:
        """None for batches of release 0.2. If prices were set during the night, it is of the batches since."""
        if not (costs := list(self._costs.values())):
            return None
        return BatchCost(sum(each.total for each in costs), sum(each.overhead for each in costs), costs[0].unit)

    def cost_by_subset(self) -> dict[str, float]:
        """By the subsets' ids."""
        return dict(zip(self._ids.to_pylist(), self._subset_costs.tolist(), strict=True)) if self.cost else {}

    @property
    def came(self) -> SomeSubsets:
        return _net([each.heading.came for each in self.batches], [each.heading.went for each in self.batches])

    @property
    def went(self) -> SomeSubsets:
        return _net([each.heading.went for each in self.batches], [each.heading.came for each in self.batches])

    @cached_property
    def objections(self) -> list[Objection]:
        if len(self.batches) == 1:
            return list(self.batches[0].heading.objections)
        return [objection for _, objection in open_objections(self.batches[::-1])]

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(warning for each in self.batches for warning in each.heading.warnings))

    @cached_property
    def targets(self) -> list[TargetSummary]:
        found = []
        for to in dict.fromkeys(to for to, _ in self._forecasts):
            words = [word for (its, _), word in self._forecasts.items() if its == to]
            rows = sum(int(word.gather(self.batches, "forecast_rows", 0).sum()) for word in words)
            found.append(TargetSummary(to, tally(np.concatenate([word.states for word in words]), STAGES), rows))
        return [each for each in found if each.counts] or found[-1:]

    @cached_property
    def counts(self) -> dict[str, int]:
        """All but `trials` and `rows` count subsets. `suspect` and `failed` are of training and forecasts alike."""
        has_run = self._training.states != STATES.index("unchanged")
        totals = {"trials": self._trained("trials", 0)[has_run].sum(), "rows": sum(each.rows for each in self.targets)}
        totals |= {"came": self.came.count, "went": self.went.count}
        subsets = {name: members.sum() for name, members in self._members.items()}
        return {name: int(count) for name, count in (subsets | totals).items()}

    def subsets_in(self, count: str) -> list[str]:
        """Give the ids of the subsets behind one of the counts."""
        return list(self._ids.filter(self._members[count]).to_pylist())

    @property
    def verdict(self) -> NightVerdict:
        if self._has("running"):
            return "running"
        if self.objections or self.counts["failed"] or self.counts["suspect"]:
            return "failed"
        if self._unfinished:
            return "failed" if any(each.phase == "stopped" for each in self._unfinished) else "unfinished"
        return "ok"

    @property
    def headline(self) -> str:
        counts, checks = self.counts, dict.fromkeys(each.check for each in self.objections)
        causes = [f'the check "{check}" objects' for check in checks]
        causes += [f"{counted(counts['failed'], 'subset')} failed"] * bool(counts["failed"])
        causes += [f"its batch {each.how_it_ended}" for each in self._unfinished[-1:]]
        how = {"ok": "went well", "failed": "went wrong", "unfinished": "did not finish", "running": "is still running"}
        what = "side run" if self.batches[-1].heading.no_promote else "night"
        why = f": {', '.join(causes)}" if causes else ""
        return f"{self.fleet}: the {what} of {self.run_date} {how[self.verdict]}{why}."

    @property
    def problems(self) -> list[str]:
        """What the checks object to, and why the night's work was left undone."""
        objections = [each.headline(self.fleet) for each in self.objections]
        return [*objections, *filter(None, (each.problem for each in self._unfinished[-1:]))]

    @cached_property
    def facts(self) -> list[tuple[str, str]]:
        """The night in a few lines, each with its label."""
        forecasts = [_forecasts_in_words(each) for each in self.targets] or ["0 written: no target was given"]
        return [
            *self._training_facts(),
            *(("Forecasts", each) for each in forecasts),
            ("Subsets", self._subsets_in_words()),
            ("Time", self._time_in_words()),
            *([("Cost", self._cost_in_words(self.cost))] if self.cost else []),
        ]

    def to_json(self) -> dict[str, Any]:
        return {
            "run_date": self.run_date.isoformat(),
            "verdict": self.verdict,
            "headline": self.headline,
            "batches": [each.heading.id for each in self.batches],
            "counts": self.counts,
            "came": list(self.came.subsets),
            "went": list(self.went.subsets),
            "started": instant(self.started),
            "ended": self.ended and instant(self.ended),
            "seconds": self.seconds,
            "queries": self.queries,
        }

    @cached_property
    def _members(self) -> dict[str, Column]:
        states, gain = self._training.states, self._trained("gain", np.nan)
        trained, work = states == STATES.index("done"), self._trained("work", None)
        suspect, failed = states == STATES.index("suspect"), self._trained("has_error", False)
        written, pulled = np.zeros((2, len(self._ids)), bool)
        for word in self._forecasts.values():
            is_suspect = word.states == STAGES.index("suspect")
            suspect |= is_suspect
            failed |= word.gather(self.batches, "forecast_failed", False) & ~is_suspect
            written |= _among(word.states, STAGES, _WRITTEN)
        for batch, subsets in zip(self.batches, self._places, strict=True):
            pulled[subsets] |= batch.column("pulled")
        return {
            "subsets": self._is_listed,
            "trained": trained,
            "sweeps": trained & (work == "sweep"),
            "refits": trained & (work == "refit"),
            "unchanged": states == STATES.index("unchanged"),
            "deferred": self._trained("deferred", False),
            "promoted": self._trained("promoted", False),
            "held_back": trained & self._trained("held_back", False),
            "better": trained & (gain > 0),
            "worse": trained & (gain < 0),
            "suspect": suspect,
            "failed": failed,
            "written": written,
            "pulled": pulled,
        }

    @cached_property
    def _costs(self) -> dict[int, BatchCost]:
        costs = {place: cost for place, each in enumerate(self.batches) if (cost := each.heading.cost)}
        return {place: cost for place, cost in costs.items() if cost.unit == costs[max(costs)].unit}

    @cached_property
    def _subset_costs(self) -> Column:
        costs = np.zeros(len(self._ids))
        for place in self._costs:
            costs[self._places[place]] += self.batches[place].column("cost")
        return costs

    @cached_property
    def _unfinished(self) -> list[BatchStatus]:
        """The batches that ended early, and whose work no later one has finished."""
        words = [(self._training, STATES), *((word, STAGES) for word in self._forecasts.values())]
        left = {at for word, names in words for at in word.batches[word.states == names.index("not_run")].tolist()}

        def is_made_good(place: int, batch: BatchStatus) -> bool:
            later = [each.heading for each in self.batches[place + 1 :] if each.phase in ("finished", "running")]
            if len(batch.ids):
                return bool(later) and place not in left
            # It ended before it had listed its subsets.
            its = batch.heading
            later = [each for each in later if each.is_whole >= its.is_whole]
            return (not its.trains or any(each.trains for each in later)) and (
                not its.to or any(each.to for each in later)
            )

        return [each for place, each in enumerate(self.batches) if each.problem and not is_made_good(place, each)]

    def _has(self, phase: str) -> bool:
        return any(each.phase == phase for each in self.batches)

    def _trained(self, column: str, default: object) -> Column:
        return self._training.gather(self.batches, column, default)

    def _training_facts(self) -> Iterator[tuple[str, str]]:
        if not self.trains:
            yield "Training", "0 trained: only forecasts were asked for"
            return
        counts, states = self.counts, tally(self._training.states, STATES)
        work = [counted(counts[f"{noun}s"], noun) for noun in ("sweep", "refit") if counts[f"{noun}s"]]
        how = f" ({', '.join(work)}; {counted(counts['trials'], 'trial')})" if work else ""
        training = f"{states.pop('done', 0):,} trained{how}, {counts_in_words(_with_zeros(states))}"
        if any(each.heading.finish_by for each in self.batches):
            training += f"; {counted(counts['deferred'], 'sweep')} deferred by the deadline"
        yield "Training", training
        models = f"{counts['promoted']:,} promoted, {counts['held_back']:,} held back"
        if counts["better"] or counts["worse"]:
            models += f"; on the same rows, {counts['better']:,} beat the last model and {counts['worse']:,} lost to it"
        yield "Models", models

    def _subsets_in_words(self) -> str:
        def named(some: SomeSubsets, verb: str) -> str:
            which = f" ({some_of([*map(label_of, some.subsets)], some.count)})" if some.subsets else ""
            return f"{some.count:,} {verb}{which}"

        total = f"{self.counts['subsets']:,}"
        if not any(each.heading.is_whole and each.heading.trains and len(each.ids) for each in self.batches):
            return total
        return f"{total}; {named(self.came, 'came')}, {named(self.went, 'went')}"

    def _cost_in_words(self, cost: BatchCost) -> str:
        words, costs = format_cost(cost.total, cost.unit), self._subset_costs
        if not costs.any():
            return words
        dearest = int(costs.argmax())
        place = next(place for place, subsets in enumerate(self._places) if dearest in subsets)
        label = self.batches[place].saved.subset(int(np.argmax(self._places[place] == dearest))).label
        most, idle = (format_cost(each, "currency") for each in (costs[dearest], cost.overhead))
        return f"{words}, of which {idle} went on lanes that started or waited; {label} cost most ({most})"

    def _time_in_words(self) -> str:
        words = format_duration(self.seconds) + (" so far" if self.ended is None else "")
        if (left := self.batches[-1].seconds_left) is not None:
            words += f", about {format_duration(left)} left"
        if len(self.batches) > 1:
            words += f" in {len(self.batches)} batches"
        words += f", from {datetime.fromtimestamp(self.started).astimezone():%Y-%m-%d %H:%M %Z}"
        if self.ended and (days := (time.time() - self.ended) // 86400) > 0:
            words += f" ({counted(days, 'day')} ago)"
        if not self.queries:
            # A batch of release 0.2 did not count its queries.
            return words if self.counts["pulled"] or self.ended is None else f"{words}; no rows were pulled"
        queries = "1 query" if self.queries == 1 else f"{self.queries:,} queries"
        return f"{words}; {queries} pulled the rows of {counted(self.counts['pulled'], 'subset')}"


def last_night(batches: Sequence[BatchStatus], accuracy: Standing | None) -> NightSummary | None:
    """Sum up the latest run date of these batches, which are newest first.

    A side run is of no night. Nor does a batch of some subsets begin one on the morning after the whole fleet's.
    """
    own = [each for each in batches if not each.heading.no_promote]
    # A date in the future must not hide every night until then.
    own = [each for each in own if each.run_date == own[0].run_date or not each.is_ahead]
    if not own:
        return None
    latest = max(each.run_date for each in own)
    whole = (each.run_date for each in own if each.heading.is_whole and latest - each.run_date <= timedelta(1))
    return night_of(max(whole, default=latest), own, accuracy)


def night_of(day: date, batches: Sequence[BatchStatus], accuracy: Standing | None = None) -> NightSummary:
    """A batch of some subsets is part of the whole fleet's night only if it did some of that night's work again."""
    own = [each for each in reversed(batches) if each.run_date == day and not each.heading.no_promote]
    if lists := [each.ids for each in own if each.heading.is_whole and len(each.ids)]:
        own = [each for each in own if each.heading.is_whole or pc.any(pc.is_in(each.ids, lists[-1])).as_py()]
    return NightSummary(own, accuracy)


def accuracy_lines(standing: Standing | None) -> list[tuple[str, str]]:
    """Say how the forecasts have done against the baseline, in lines like those of `facts`."""
    if standing is None:
        return []
    lines = []
    if standing.rows:
        span = f"on {counted(standing.rows, 'row')} issued in the {STANDING_DAYS} days to {standing.until}"
        words = f"MAE {standing.mae or 0:.5g} {span}"
        if standing.skill is not None:
            words = f"{less_or_more(standing.skill)} error than the baseline: {words}"
        lines.append(("Accuracy", words))
    elif not standing.error:
        lines.append(("Accuracy", "no forecast has its actual yet"))
    if losing := standing.losing:
        named = [
            label_of(each.subset) + ("" if each.skill is None else f" ({less_or_more(each.skill)} error)")
            for each in losing[:20]
        ]
        lines.append(
            ("Losing", f"{counted(len(losing), 'subset')} lost to the baseline: {some_of(named, len(losing))}")
        )
    if standing.error:
        lines.append(("Scoring", f"failed. {standing.error}"))
    return lines


def less_or_more(skill: float) -> str:
    return f"{abs(skill):.1%} {'less' if skill >= 0 else 'more'}"


def instant(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def _forecasts_in_words(target: TargetSummary) -> str:
    counts = dict(target.counts)
    done, fallback = counts.pop("done", 0), counts.pop("fallback", 0)
    counts["failed"] = counts.get("failed", 0) + counts.pop("no_model", 0)
    written = f"{done + fallback:,} written" + f" ({fallback:,} by the fallback)" * bool(fallback)
    return f"{written}, {counts_in_words(_with_zeros(counts))}; {counted(target.rows, 'row')} to {target.to}"


def _with_zeros(counts: Mapping[Any, int]) -> dict[Any, int]:
    always = {name: counts.get(name, 0) for name in ("suspect", "failed")}
    return {name: count for name, count in counts.items() if name not in always} | always


def _among(codes: Column, names: Sequence[str], wanted: Sequence[str]) -> Column:
    return np.isin(codes, [names.index(each) for each in wanted])


def _is_news(new: Column, known: Column, names: Sequence[str], stays: Mapping[str, Sequence[str]]) -> Column:
    stale = [(new == names.index(state)) & _among(known, names, earlier) for state, earlier in stays.items()]
    return np.asarray(~np.any(stale, axis=0))


def _net(changes: Sequence[SomeSubsets], opposites: Sequence[SomeSubsets]) -> SomeSubsets:
    """A subset that went and came back in one night has done neither."""
    keys = {label_of(key): key for each in changes for key in each.subsets}
    times = Counter(label_of(key) for each in changes for key in each.subsets)
    net = times - Counter(label_of(key) for each in opposites for key in each.subsets)
    count = sum(each.count for each in changes) - (times.total() - net.total())
    return SomeSubsets(count=count, subsets=tuple(keys[label] for label in net))
