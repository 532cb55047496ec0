"""The checks on a batch's rows as a whole: `rows`, `coverage` and `late`."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import TypeAlias

from sweepfleet.base.units import counted
from sweepfleet.base.values import Scalar
from sweepfleet.cache.rows.index import Snapshot
from sweepfleet.orchestrator.fleet.subsets import Subset, label_of
from sweepfleet.orchestrator.journal.norms import Norm, Streak, UsualRows
from sweepfleet.orchestrator.journal.objections import Objection, examples, figure

Seen: TypeAlias = Mapping[str, Snapshot | None]
"""One query's rows so far, by subset id. None is a pull that failed, which says nothing about the load."""
_Pairs: TypeAlias = dict[str, tuple[float, float]]

SAMPLE = 20
LEAST_CHANGED = 5
LEAST_ROWS = 30
STREAK = 7

# A batch with other params, run by hand, must not cost the nightly one its norm.
_QUERIES_KEPT = 4


@dataclass(frozen=True)
class CheckedQuery:
    name: str
    """The fleet's argument that holds it."""
    key: str
    """A digest of its SQL and its params, `run_date` aside."""
    binds_date: bool = False


@dataclass(frozen=True)
class RowChecks:
    """Compares one query's rows with the norm. `subsets` are the batch's, by id."""

    query: CheckedQuery
    day: date
    subsets: Mapping[str, Subset]
    norm: Norm = field(default_factory=Norm)
    rows: float | None = None
    coverage: float | None = None
    late: bool = False
    is_whole: bool = True
    """Whether the batch is of the whole fleet, and for its latest run date."""
    schedule: str | None = "run"
    """Which streak the batch belongs to. None for a `predict_query` that only accompanies the training's rows."""

    def objections(self, seen: Seen) -> list[Objection]:
        """Give what can be said for certain, or on a large enough sample."""
        found = self._too_few(seen) or self._changed_too_much(seen) or self._is_late(seen)
        return [found] if found else []

    def needs_more(self, seen: Seen) -> bool:
        """Say whether the subsets that have no rows yet must be waited for, before anything is promoted or written."""
        if len(seen) == len(self.subsets):
            return False
        if self.coverage:
            with_rows = {subset for subset, snapshot in seen.items() if snapshot and snapshot.rows}
            if not with_rows or len(with_rows & self._had_rows.keys()) < self.coverage * len(self._had_rows):
                return True
        changed, to_come = len(self._changed(seen)), len(self._comparable.keys() - seen.keys())
        return bool(to_come) and changed + to_come >= LEAST_CHANGED and not self._is_a_sample(seen, changed)

    def after(self, norm: Norm, seen: Seen, suspect: frozenset[str], *, is_late: bool) -> Norm:
        """Give the norm with the rows of a batch that has seen them all. Those of `suspect` subsets are left out."""
        earlier, revision = norm.rows.get(self.query.key, {}), norm.revision + 1
        usual = {subset: rows for subset, rows in earlier.items() if not self.is_whole or subset in self.subsets}
        for subset, snapshot in seen.items():
            last = usual.get(subset)
            if snapshot and snapshot.rows and subset not in suspect and not (last and _is_same(last, snapshot)):
                since = last.revision if last and not _has_new_rows(last, snapshot) else revision
                usual[subset] = UsualRows(snapshot.digest, snapshot.rows, snapshot.profile, self.day, since)
        others = [(key, each) for key, each in norm.rows.items() if key != self.query.key][1 - _QUERIES_KEPT :]
        revision = norm.revision if usual == earlier else revision
        changes: dict[str, object] = {"rows": {**dict(others), self.query.key: usual}, "revision": revision}
        if self.is_whole:
            had = norm.had_rows.get(self.query.name, {})
            has = [subset for subset, snapshot in seen.items() if (snapshot.rows if snapshot else subset in had)]
            changes["had_rows"] = {**norm.had_rows, self.query.name: {each: self.subsets[each].json for each in has}}
        if self.is_whole and self.schedule and not is_late:
            changes["streaks"] = {**norm.streaks, self.schedule: Streak(self.day, self._nights(seen), revision)}
        return norm.model_copy(update=changes)

    @cached_property
    def _had_rows(self) -> Mapping[str, dict[str, Scalar]]:
        return self.norm.had_rows.get(self.query.name, {}) if self.is_whole else {}

    @cached_property
    def _usual(self) -> Mapping[str, UsualRows]:
        return self.norm.rows.get(self.query.key, {})

    @cached_property
    def _comparable(self) -> dict[str, UsualRows]:
        """A query that binds the date may rightly give a backfill far fewer rows than it gave a later night."""
        return {
            subset: usual
            for subset in (self.subsets if self.rows else ())
            if (usual := self._usual.get(subset)) and usual.rows >= LEAST_ROWS
            if usual.day <= self.day or not self.query.binds_date
        }

    @cached_property
    def _streak(self) -> Streak | None:
        return self.norm.streaks.get(self.schedule) if self.is_whole and self.schedule else None

    def _too_few(self, seen: Seen) -> Objection | None:
        if not self.coverage:
            return None
        had, name = self._had_rows, self.query.name
        empty = [subset for subset, snapshot in seen.items() if snapshot and not snapshot.rows]
        unlisted, emptied = had.keys() - self.subsets.keys(), had.keys() & empty
        fix = "Correct the load, and run again."
        if (left := len(had) - len(unlisted) - len(emptied)) < self.coverage * len(had):
            gone = sorted((had[each] for each in unlisted | emptied), key=label_of)
            kinds = {"no longer listed": len(unlisted), f"without rows in `{name}`": len(emptied)}
            how = " and ".join(f"{count:,} {words}" for words, count in kinds.items() if count)
            message = (
                f"Of the {counted(len(had), 'subset')} that last had rows, at most {left:,} ({left / len(had):.0%}) "
                f"have some now, with {how}: {examples(list(map(label_of, gone)))}. {fix} "
                "If they are gone for good, run once with --accept."
            )
            return Objection(check="coverage", message=message, subsets=gone)
        if self.schedule and empty and len(empty) == len(self.subsets):
            labels = examples([each.label for each in self.subsets.values()])
            message = f"`{name}` gives no rows for any subset: {labels}. {fix} If that is right, run with --accept."
            return Objection(check="coverage", message=message, subsets=[each.json for each in self.subsets.values()])
        return None

    def _changed(self, seen: Seen) -> dict[str, tuple[UsualRows, Snapshot]]:
        """Empty subsets are left to `coverage`."""
        return {
            subset: (usual, snapshot)
            for subset, usual in self._comparable.items()
            if (snapshot := seen.get(subset)) and snapshot.rows and snapshot.digest != usual.digest
        }

    def _is_a_sample(self, seen: Seen, changed: int) -> bool:
        return changed >= LEAST_CHANGED and (len(seen) >= SAMPLE or self._comparable.keys() <= seen.keys())

    def _changed_too_much(self, seen: Seen) -> Objection | None:
        if not self.rows or not self._is_a_sample(seen, len(changed := self._changed(seen))):
            return None
        ratios = ((statistics.median(map(_ratio, pairs.values())), what, pairs) for what, pairs in _measures(changed))
        beyond = [(ratio, what, pairs) for ratio, what, pairs in ratios if _factor(ratio) > self.rows * _doubt(pairs)]
        if not beyond:
            return None
        (ratio, what, pairs), *others = sorted(beyond, key=lambda each: -_factor(each[0]))
        alike = [
            each for each in map(self.subsets.__getitem__, pairs) if _goes_as_far(pairs[each.id], ratio, self.rows)
        ]
        alike.sort(key=lambda each: abs(_ratio(pairs[each.id]) - ratio))
        shown = [f"{each.label} from {figure(pairs[each.id][0])} to {figure(pairs[each.id][1])}" for each in alike]
        also = f" Also, {examples([f'{name} {_moved(each)}' for each, name, _ in others])}." if others else ""
        message = (
            f"For the median subset, {what} in `{self.query.name}` {_moved(ratio)} since the last accepted rows: "
            f"{examples(shown)}.{also} The limit is Checks(rows={self.rows:g}). Correct the load, and run again. "
            "If the change is real, run once with --accept."
        )
        return Objection(check="rows", message=message, subsets=[each.json for each in alike])

    def _with_new_rows(self, seen: Seen) -> int:
        """Rows are new until the next batch of this schedule, though another batch may have seen them first."""
        since = self._streak.revision if self._streak else 0
        return sum(
            (usual := self._usual.get(subset)) is None or usual.revision > since or _has_new_rows(usual, snapshot)
            for subset, snapshot in seen.items()
            if snapshot and snapshot.rows
        )

    def _nights(self, seen: Seen) -> int:
        """Only a date's first batch counts, so a fleet that runs every hour is never expected to find new rows."""
        if self._streak and self._streak.day >= self.day:
            return self._streak.nights
        with_rows = sum(bool(snapshot and snapshot.rows) for snapshot in seen.values())
        return (self._streak.nights if self._streak else 0) + 1 if 2 * self._with_new_rows(seen) > with_rows else 0

    def _is_late(self, seen: Seen) -> Objection | None:
        streak = self._streak
        if not (self.late and streak and streak.nights >= STREAK and streak.day < self.day):
            return None
        if len(seen) < len(self.subsets) or not any(seen.values()) or self._with_new_rows(seen):
            return None
        stale = [subset for key, subset in self.subsets.items() if seen[key]]
        message = (
            f"No subset has new rows in `{self.query.name}` for {self.day}, although most had on each of the "
            f"{streak.nights:,} run dates up to {streak.day}: {examples([each.label for each in stale])}. The batch "
            "goes on with the old rows. Run it again once the load has come. If none is due, run with --accept."
        )
        return Objection(check="late", message=message, subsets=[each.json for each in stale])


def _measures(
    changed: Mapping[str, tuple[UsualRows, Snapshot]],
) -> Iterator[tuple[str, _Pairs]]:
    """Give the name of each thing that is compared, with each subset's usual value and tonight's."""
    yield "the number of rows", {subset: (usual.rows, now.rows) for subset, (usual, now) in changed.items()}
    by_column: dict[str, _Pairs] = {}
    for subset, (usual, now) in changed.items():
        for column, mean in now.profile.means.items():
            if column in usual.profile.means:
                by_column.setdefault(column, {})[subset] = (usual.profile.means[column], mean)
    yield from ((f'the mean of "{name}"', pairs) for name, pairs in by_column.items() if len(pairs) >= LEAST_CHANGED)


def _ratio(pair: tuple[float, float]) -> float:
    """A column that was all zeros has no size to compare with."""
    return pair[1] / pair[0] if pair[0] else 1


def _factor(ratio: float) -> float:
    return max(ratio, 1 / ratio) if ratio else math.inf


def _doubt(pairs: _Pairs) -> float:
    """Give the median ratio's standard error, as a factor. It is near 1 for a bad load, which moves all alike."""
    logs = [math.log(min(max(_ratio(pair), 1e-30), 1e30)) for pair in pairs.values()]
    middle = statistics.median(logs)
    # For normal noise, the median's standard error is 1.86 median deviations over the root of the count.
    return math.exp(1.86 * statistics.median(abs(each - middle) for each in logs) / math.sqrt(len(logs)))


def _goes_as_far(pair: tuple[float, float], median: float, limit: float) -> bool:
    return _factor(ratio := _ratio(pair)) > limit and (ratio > 1) == (median > 1)


def _moved(ratio: float) -> str:
    return f"has {'risen' if ratio > 1 else 'fallen'} by a factor of {figure(_factor(ratio))}" if ratio else "is now 0"


def _is_same(usual: UsualRows, now: Snapshot) -> bool:
    return usual.digest == now.digest and usual.profile == now.profile


def _has_new_rows(usual: UsualRows, now: Snapshot) -> bool:
    """A window that only loses its oldest day has changed, and still has nothing new."""
    if now.digest == usual.digest:
        return False
    before, after = usual.profile.latest, now.profile.latest
    return (
        not before or now.rows > usual.rows or any(time > before.get(name, -math.inf) for name, time in after.items())
    )
