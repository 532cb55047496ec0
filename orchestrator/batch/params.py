"""A batch's params: the fleet's defaults, those that the batch was given, and the built-in `run_date`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Any

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.values import Value, as_value, key_of, kind_of, spell
from sweepfleet.cache.sql import parameters
from sweepfleet.orchestrator.fleet.definition import Fleet
from sweepfleet.orchestrator.fleet.subsets import conform
from sweepfleet.orchestrator.policy.stored import NIGHTLY_PARTS

RUN_DATE = "run_date"


class BatchParams:
    """`own` are those that the user named, and `values` has the built-in one too."""

    def __init__(self, fleet: Fleet, given: Mapping[str, Any], today: date) -> None:
        self.own: dict[str, Value] = {name: as_value(value) for name, value in (fleet.params or {}).items()}
        statements = [fleet.query, fleet.watermark, fleet.subsets, fleet.predict_query, fleet.scan, fleet.predict_scan]
        statements += (fleet.tables or {}).values()
        self._bound = {name for sql in statements if isinstance(sql, str) for name in parameters(sql)}
        self.run_date, self._is_built_in = today, RUN_DATE not in self.own
        known = {*self._bound, *self.own, RUN_DATE}
        for name, value in given.items():
            if name not in known:
                fix = did_you_mean(name, known) or f' To pass it to your code, add params={{"{name}": ...}}.'
                raise SweepfleetError(f'The fleet\'s SQL has no ":{name}" for that param, nor have its params.{fix}')
            self.own[name] = conform(value, kind_of(self.own.get(name)), name)
        if self._is_built_in and RUN_DATE in given:
            self._take_run_date(self.own[RUN_DATE])
        self.values = {RUN_DATE: self.run_date, **self.own}

    def parts(self, texts: Sequence[str]) -> dict[str, str]:
        """Give the digests that params add to a sweep's key. Those in the SQL count by the rows that they select."""
        unbound = [name for name in self.own if name not in self._bound and not self._is_the_date(name)]
        # `data` may have any name in the user's code, and in a notebook there is no text to look at.
        is_read = not texts or any(re.search(r"(?<!self)\.params\b|[\"']params[\"']\)", text) for text in texts)
        date_is_read = any(re.search(r"[\"']run_date[\"']", text) for text in texts)
        nightly = [
            name for name in self.values if name not in unbound and (date_is_read or not self._is_the_date(name))
        ]
        groups = {"params": unbound, NIGHTLY_PARTS[1]: nightly if is_read else []}
        return {
            part: key_of({name: spell(self.values[name]) for name in names}) for part, names in groups.items() if names
        }

    def _is_the_date(self, name: str) -> bool:
        return name == RUN_DATE and self._is_built_in

    def _take_run_date(self, value: Value) -> None:
        with suppress(ValueError):
            value = date.fromisoformat(value) if isinstance(value, str) and "-" in value else value
        if isinstance(value, date) and not isinstance(value, datetime):
            self.own[RUN_DATE] = self.run_date = value
        elif RUN_DATE in self._bound:
            # The query has a :run_date of its own, which is no date.
            self._is_built_in = False
        else:
            raise SweepfleetError(f'run_date is "{value}". Write it like 2026-01-31.')
