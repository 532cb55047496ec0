"""Finds the snapshots that a subset is trained on or predicted from: its own rows, and the fleet's `tables`."""

from collections.abc import Mapping, Sequence

from sweepfleet.base.units import counted, format_duration
from sweepfleet.cache.rows.index import Pull
from sweepfleet.cache.rows.query_rows import QueryRows
from sweepfleet.cache.rows.request import RowsRequest
from sweepfleet.cache.rows.snapshots import Snapshots
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.policy.stored import ChosenRows


class RowsFinder:
    """With `predicts`, a subset's own rows are those of `predict_query`. Making one may add to the spec's warnings.

    `subsets` are the batch's, in the order in which they will be asked for, and `sizes` the bytes that each had last
    time. Without any, each subset is looked up and pulled by itself.
    """

    def __init__(
        self,
        spec: BatchSpec,
        snapshots: Snapshots,
        subsets: Sequence[Subset] = (),
        sizes: Sequence[int | None] = (),
        *,
        predicts: bool = False,
    ) -> None:
        self._snapshots, self._tables = snapshots, spec.queries.tables
        self._own = spec.queries.for_forecasts if predicts else spec.queries.for_training
        self._opened: dict[str, QueryRows] = {}
        if subsets and (spec.target if predicts else spec.request.trains):
            self._opened = {each.title: snapshots.of(each, subsets) for each in self._tables.values()}
            self._opened[self._own.title] = snapshots.of(self._own, subsets, sizes)
        warnings = [each for rows in self._opened.values() for each in (*rows.warnings, *self._age(rows))]
        spec.warnings += [each for each in warnings if each not in spec.warnings]

    def own(self, subset: Subset) -> QueryRows:
        return self._rows(self._own, subset)

    def tables(self, subset: Subset) -> dict[str, QueryRows]:
        return {name: self._rows(request, subset) for name, request in self._tables.items()}

    def at_hand(self, subset: Subset) -> ChosenRows | None:
        """Give fresh rows, if that takes no pull."""
        own = self.own(subset).at_hand(subset)
        tables = {name: pull for name, rows in self.tables(subset).items() if (pull := rows.at_hand(subset))}
        return _chosen(own, tables) if own and len(tables) == len(self._tables) else None

    def obtain(self, subset: Subset, *, damaged: ChosenRows | None = None) -> tuple[ChosenRows, bool]:
        """Give fresh rows, and whether any were pulled. `damaged` are rows of which some file could not be read."""
        # The tables come first, so that one with a typo costs no large pull.
        tables = {
            name: rows.obtain(subset, damaged.tables.get(name) if damaged else None)
            for name, rows in self.tables(subset).items()
        }
        own, pulled = self.own(subset).obtain(subset, damaged.snapshot if damaged else None)
        chosen = _chosen(own, {name: pull for name, (pull, _) in tables.items()})
        return chosen, pulled or any(is_new for _, is_new in tables.values())

    def close(self) -> None:
        """Wait for the pulls to end, which they do soon after the snapshots' `cancel` is set."""
        for rows in self._opened.values():
            rows.close()

    def _rows(self, request: RowsRequest, subset: Subset) -> QueryRows:
        return self._opened.get(request.title) or QueryRows(self._snapshots, request, [subset])

    def _age(self, rows: QueryRows) -> list[str]:
        if not rows.unasked:
            return []
        age = format_duration(self._snapshots.began - min(pull.checked for pull in rows.unasked))
        return [
            f"The rows of {rows.request.title} are up to {age} old, in {counted(len(rows.unasked), 'snapshot')}. "
            "Within max_age the source is not asked whether they have changed. --refresh pulls them."
        ]


def _chosen(own: Pull, tables: Mapping[str, Pull]) -> ChosenRows:
    as_of = min(pull.checked for pull in (own, *tables.values()))
    return ChosenRows(own.snapshot, as_of, {name: pull.snapshot for name, pull in tables.items()})
