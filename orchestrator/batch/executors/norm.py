"""Sets up a batch's checks from the stored norm, and stores what the batch has taught them."""

from collections.abc import Callable, Sequence

from sweepfleet.base.collector import collector_paused
from sweepfleet.base.values import key_of, spell
from sweepfleet.cache.sql import parameters
from sweepfleet.cache.store import DamagedRecordError
from sweepfleet.orchestrator.batch.spec import BatchSpec, NoSubsetsError
from sweepfleet.orchestrator.fleet.param_reads import RUN_DATE
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.fleet.subsets_query import Ask
from sweepfleet.orchestrator.journal.norms import Norm, norm_path
from sweepfleet.orchestrator.policy.batch_checks import BatchChecks
from sweepfleet.orchestrator.policy.row_checks import CheckedQuery, RowChecks


class StoredNorm:
    """Making one may add to the spec's warnings."""

    def __init__(self, spec: BatchSpec) -> None:
        self._spec, self._path = spec, norm_path(spec.fleet.name)
        try:
            self._norm = self._read()
        except DamagedRecordError:
            self._norm = Norm()
            where = spec.store.locate(self._path)
            spec.warnings.append(f"{where} is damaged, so the checks have no earlier night to compare this one with.")

    def list_subsets(self, ask: Ask) -> list[Subset]:
        """A list that has become empty is a bad load, and no mistake in the fleet."""
        try:
            return self._spec.list_subsets(ask)
        except NoSubsetsError:
            if not self.checks([]).refuses_the_list:
                raise
            return []

    def checks(self, subsets: Sequence[Subset]) -> BatchChecks:
        spec, norm, request, fleet = self._spec, self._norm, self._spec.request, self._spec.fleet
        day, limits = spec.date.day, fleet.checks
        later = (each for each in (norm.day, spec.records.summary().listed_on) if each and each > day)
        is_backfill = not all(map(spec.date.is_void, later))
        names = ["query"] if request.trains or not fleet.predict_query else []
        names += ["predict_query"] if spec.target and fleet.predict_query else []
        by_id, is_whole = {subset.id: subset for subset in subsets}, request.is_whole and not is_backfill
        schedules = ("run" if request.trains else "predict", None)
        queries = tuple(
            RowChecks(
                self._query(name), day, by_id, norm, limits.rows, limits.coverage, bool(limits.late), is_whole, its
            )
            for name, its in zip(names, schedules, strict=False)
        )
        teaches = not (request.no_promote or is_backfill or spec.date.is_ahead(day))
        forecast = limits.forecast if spec.target else None
        scored = (fleet.actuals.forecast or fleet.actuals.value) if fleet.actuals else None
        return BatchChecks(
            queries, norm, forecast, bool(limits.custom), request.accept, day if teaches else None, scored
        )

    def update(self, change: Callable[[Norm], Norm]) -> None:
        try:
            stored = self._read()
        except DamagedRecordError:
            stored = Norm()
        if (norm := change(stored)) != stored:
            self._spec.store.replace(self._path, norm)

    @collector_paused()
    def _read(self) -> Norm:
        return self._spec.store.read(self._path, Norm) or Norm()

    def _query(self, name: str) -> CheckedQuery:
        sql, values = getattr(self._spec.fleet, name), self._spec.params.values
        bound = parameters(sql)
        params = {each: spell(values[each]) for each in sorted(bound) if each in values and each != RUN_DATE}
        return CheckedQuery(name, key_of(sql.split(), params), RUN_DATE in bound)
