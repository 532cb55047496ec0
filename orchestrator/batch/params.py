"""A batch's params: the fleet's defaults, those that the batch was given, and the built-in `run_date`."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime
from typing import Any

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.values import Value, as_value, key_of, kind_of, spell
from sweepfleet.cache.sql import parameters
from sweepfleet.orchestrator.fleet.definition import Fleet
from sweepfleet.orchestrator.fleet.param_reads import RUN_DATE, ParamReads
from sweepfleet.orchestrator.fleet.subsets import conform
from sweepfleet.orchestrator.policy.stored import NIGHTLY_PARTS


class BatchParams:
    """`own` are those that the user named, and `values` has the built-in one too."""

    def __init__(self, fleet: Fleet, given: Mapping[str, Any], today: date) -> None:
        self.defaults: dict[str, Value] = {name: as_value(value) for name, value in (fleet.params or {}).items()}
        self.own = dict(self.defaults)
        statements = [fleet.query, fleet.watermark, fleet.subsets, fleet.predict_query, fleet.scan, fleet.predict_scan]
        statements += (fleet.tables or {}).values()
        self._bound = {name for sql in statements if isinstance(sql, str) for name in parameters(sql)}
        is_declared = RUN_DATE in self.own
        known = {*self._bound, *self.own, RUN_DATE, *(parameters(fleet.actuals.query) if fleet.actuals else ())}
        for name, value in given.items():
            if name not in known:
                fix = did_you_mean(name, known) or f' To pass it to your code, add params={{"{name}": ...}}.'
                raise SweepfleetError(f'The fleet\'s SQL has no ":{name}" for that param, nor have its params.{fix}')
            self.own[name] = conform(value, kind_of(self.own.get(name)), name)
        day = as_date(value := self.own.get(RUN_DATE, today))
        if not is_declared and RUN_DATE in given:
            if day and value in (day, day.isoformat()):
                self.own[RUN_DATE] = day
            elif RUN_DATE not in self._bound:
                raise SweepfleetError(f'run_date is "{value}". Write it like 2026-01-31.')
        # A fleet may have a run_date of its own that is no date. That is a param like any other.
        self.run_date, self._date = day or today, {RUN_DATE} if day else set()
        self.values = {RUN_DATE: today, **self.own}

    def parts(self, reads: ParamReads) -> dict[str, str]:
        """Give the digests that params add to a sweep's key. Those in the SQL count by the rows that they select."""
        unbound = self.own.keys() - self._bound - self._date
        nightly = self.values.keys() - unbound - (set() if reads.run_date else self._date)
        groups = {"params": unbound, NIGHTLY_PARTS[1]: nightly if reads.any_param else ()}
        return {
            part: key_of({name: spell(value) for name, value in self.values.items() if name in names})
            for part, names in groups.items()
            if names
        }


def as_date(value: Value) -> date | None:
    with suppress(ValueError):
        value = datetime.fromisoformat(value) if isinstance(value, str) and "-" in value else value
    return value.date() if isinstance(value, datetime) else value if isinstance(value, date) else None
