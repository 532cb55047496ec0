"""All the checks of one batch, with the norm that they go by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

from sweepfleet.base.units import counted
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.norms import Norm
from sweepfleet.orchestrator.journal.objections import CheckName, Objection, examples
from sweepfleet.orchestrator.policy.forecast_checks import Measures, not_a_forecast, unusual, with_forecast
from sweepfleet.orchestrator.policy.row_checks import RowChecks, Seen

_LONGEST_EXAMPLE = 300
_WORDING: Mapping[CheckName, str] = {
    "forecast": "The target keeps its earlier rows for {count}, and no new model takes over there. {examples}. Look at "
    "their rows, models and `predict`, and run again. If a forecast's size, or its lack of rows, is right, run once "
    "with --accept.",
    "custom": "The custom check raised for {count}, which got no training and no forecast. {examples}. Correct the "
    "load, and run again. If the rows are right, run once with --accept.",
    "prepare": "`prepare` raised Skip for {count}, which got no forecast. {examples}. Correct the load and run again, "
    "or give the fleet a `fallback`.",
}


class Suspicion(NamedTuple):
    """Why a check has stopped one subset."""

    check: CheckName
    reason: str


@dataclass(frozen=True)
class BatchChecks:
    """`queries` has one for each query whose rows the batch reads, with the training's first."""

    queries: tuple[RowChecks, ...] = ()
    norm: Norm = field(default_factory=Norm)
    forecast: float | None = None
    has_custom: bool = False
    accept: bool = False
    teaches_on: date | None = None
    """The batch's run date, if it may change the norm. A side run and a backfill may not."""
    scored: str | None = None
    """The column of the forecasts that is scored against `actuals`."""

    @property
    def refuses_the_list(self) -> bool:
        """Whether so many subsets are missing from the batch that no rows could make up for them."""
        return not self.accept and bool(self.of_rows([{}] * len(self.queries)))

    def of_rows(self, seen: Sequence[Seen]) -> list[Objection]:
        """`seen` goes with `queries`. A bad load usually shows in both, and is told once."""
        found = [
            objection for each, rows in zip(self.queries, seen, strict=True) for objection in each.objections(rows)
        ]
        return [each for each in found if each.stops_the_batch][:1] or found

    def needs_more(self, seen: Sequence[Seen]) -> bool:
        return any(each.needs_more(rows) for each, rows in zip(self.queries, seen, strict=True))

    def of_forecast(self, subset: Subset, found: Measures | None) -> Suspicion | None:
        if not (self.forecast and found):
            return None
        usual = self.norm.forecasts.get(subset.id, ())
        fault = not_a_forecast(found, usual, self.scored) or (
            None if self.accept else unusual(found, usual, self.forecast)
        )
        return Suspicion("forecast", f"its forecast {fault}") if fault else None

    def norm_after(
        self, norm: Norm, seen: Sequence[Seen], suspect: frozenset[str], written: Mapping[str, Measures]
    ) -> Norm:
        """`norm` is the stored one, which another batch may have changed meanwhile."""
        if (day := self.teaches_on) is None or (norm.day and norm.day > day):
            return norm
        objected = {each.check for each in self.of_rows(seen)}
        for each, rows in zip(self.queries, seen, strict=True):
            norm = each.after(norm, rows, suspect, is_late="late" in objected and not self.accept)
        subsets, is_whole = self.queries[0].subsets, self.queries[0].is_whole
        # Forecasts from before a real change in the rows say nothing about those after it.
        outdated = subsets.keys() if "rows" in objected else norm.forecasts.keys() - subsets.keys() if is_whole else ()
        forecasts = {subset: usual for subset, usual in norm.forecasts.items() if subset not in outdated}
        for subset, found in written.items():
            forecasts[subset] = with_forecast(forecasts.get(subset, ()), day, found)
        return norm.model_copy(update={"day": day, "forecasts": forecasts})


def objections_to(suspects: Sequence[tuple[Subset, Suspicion]]) -> list[Objection]:
    """Give one objection for each check that has stopped single subsets."""
    objections = []
    for check, wording in _WORDING.items():
        if own := [(subset, each.reason) for subset, each in suspects if each.check == check]:
            shown = [f"{subset.label}: {reason:.{_LONGEST_EXAMPLE}}".rstrip(".") for subset, reason in own]
            message = wording.format(count=counted(len(own), "subset"), examples=examples(shown))
            objections.append(Objection(check=check, message=message, subsets=[subset.json for subset, _ in own]))
    return objections
