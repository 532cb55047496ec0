"""The table of subsets. The page reads every row as it loads, and a row's panel only when the row is opened."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from sweepfleet.cache.store import DamagedRecordError
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.outcomes import ROLLED_BACK
from sweepfleet.orchestrator.results.report.accuracy import FleetAccuracy, SubsetAccuracy
from sweepfleet.orchestrator.results.report.facts import about_the_winner, what_happened, winner_verdict
from sweepfleet.orchestrator.results.report.objections import PastObjections
from sweepfleet.orchestrator.results.report.packing import packed
from sweepfleet.orchestrator.results.report.sweeps import SweepSummary, TrialTable, read_sweeps, short
from sweepfleet.orchestrator.results.report.timeline import Timeline, lane_times
from sweepfleet.orchestrator.results.status import FleetStatus, SubsetStatus

PANELS_IN_A_PACK = 100
# The counts of last night by which the table can be filtered.
FILTERS = ("trained", "unchanged", "held_back", "better", "worse", "suspect", "failed", "written")

_FIGURES = ("rows", "mae", "baseline_mae", "bias", "skill")


class SubsetTable:
    """`rows` is JSON for subsets.js, and `panels` are packs of JSON for panel.js."""

    def __init__(
        self,
        records: FleetRecords,
        status: FleetStatus,
        timelines: list[Timeline],
        accuracy: FleetAccuracy | None,
        damaged: list[DamagedRecordError],
    ) -> None:
        self.objections = PastObjections(records, damaged)
        self.rows, self.panels, self.sweeps = list[dict[str, Any]](), list[str](), list[SweepSummary]()
        self.trials_left_out, self.marks = 0, Counter[str]()
        self._store, self._lane_times = records.store, lane_times(timelines)
        self._tonight = defaultdict[str, list[str]](list)
        self._costs = status.night.cost_by_subset() if status.night else {}
        if night := status.night:
            for name in FILTERS:
                for subset in night.subsets_in(name):
                    self._tonight[subset].append(name)

        panels = []
        found = read_sweeps(records, status.subsets, damaged)
        for each, (sweep, trials, failed) in zip(status.subsets, found, strict=True):
            subset = Subset(each.subset).id
            scored = accuracy.of(subset) if accuracy else None
            self.sweeps.append(sweep)
            self.rows.append(self._row(subset, each, failed or trials, scored))
            self.marks.update(self.rows[-1]["marks"])
            self.trials_left_out += sum(table.left_out for table in (trials, failed) if table)
            tables = {"trials": trials and vars(trials), "failedTrials": failed and vars(failed)}
            panels.append(self._panel(subset, each, sweep, scored) | tables)
            if len(panels) == PANELS_IN_A_PACK or len(self.rows) == len(status.subsets):
                self.panels.append(packed(panels))
                panels = []

    def _row(
        self, subset: str, status: SubsetStatus, trials: TrialTable | None, scored: SubsetAccuracy | None
    ) -> dict[str, Any]:
        winner, serving, verdict = status.winner, status.serving, winner_verdict(status)
        withdrawn = status.outcome.withdrawn if status.outcome else ()
        bad_nights = {each.night for each in withdrawn}
        gain = verdict.gain(winner.mode) if verdict and winner else None
        return {
            "label": status.label,
            "marks": _marks(status, is_losing=bool(scored and scored.is_losing)),
            "day": status.run_date,
            "tonight": self._tonight.get(subset, []),
            "text": _searched_text(status),
            "score": winner and short(winner.score, digits=5),
            "trainedOn": winner and winner.day,
            "gain": short(gain, digits=4),
            "hasRival": bool(verdict and verdict.rival),
            "skill": scored and short(scored.figures["skill"], digits=4),
            "scores": [short(each.score, digits=5) for each in status.nights],
            "nights": "".join("x" if each in bad_nights else each.work[0] for each in status.nights),
            "trials": trials and len(trials.trials) + trials.left_out,
            "cost": short(self._costs.get(subset), digits=3),
            "since": serving and round(serving.since),
        }

    def _panel(
        self, subset: str, status: SubsetStatus, sweep: SweepSummary, scored: SubsetAccuracy | None
    ) -> dict[str, Any]:
        withdrawn = [each.id for each in status.outcome.withdrawn] if status.outcome else []
        return {
            "happened": what_happened(status, self._store),
            "winner": list(about_the_winner(status, sweep, self._store)),
            "goal": status.winner and [status.winner.metric, status.winner.mode],
            "days": [each.run_date for each in status.nights],
            "objections": self.objections.by_subset.get(subset, []),
            "laneTime": self._lane_times.get(status.label),
            "figures": scored and {name: short(scored.figures[name], digits=5) for name in _FIGURES},
            "points": scored and scored.points and _points(scored.points, withdrawn),
        }


def _searched_text(status: SubsetStatus) -> str:
    """Give what the filter finds a subset by, besides its label and its marks."""
    outcome, errors = status.outcome, [status.error, *(last.made.error for last in status.forecasts)]
    texts = [status.reason, *(error.summary for error in errors if error)]
    texts += (text for last in status.forecasts for text in (last.made.model, last.reason))
    if outcome:
        texts += [*(model.id for model in outcome.models), *(f"{each.id} rolled back" for each in outcome.withdrawn)]
    return "\n".join(dict.fromkeys(filter(None, texts)))


def _marks(status: SubsetStatus, *, is_losing: bool) -> list[str]:
    """Its state comes first."""
    is_rolled_back = bool(status.serving and status.serving.verdict.why == ROLLED_BACK)
    withdrawn = [each.id for each in status.outcome.withdrawn] if status.outcome else []
    last = max(status.forecasts, key=lambda each: each.batch.heading.id, default=None)
    marks = {
        "stale": status.stale,
        "held back": status.held_back and status.held_back.model not in withdrawn,
        "rolled back": is_rolled_back,
        "pinned": status.pinned,
        "deferred": status.outcome and status.outcome.deferred,
        "forecast failed": any(each.made.error for each in status.forecasts),
        "forecast suspect": last and last.made.state == "suspect" and status.state != "suspect",
        "unlisted": not status.listed,
        "losing": is_losing,
    }
    return [status.state.replace("_", " "), *(name for name, applies in marks.items() if applies)]


def _points(points: Mapping[str, Any], withdrawn: Sequence[str]) -> dict[str, Any]:
    return {
        "moments": points["moments"],
        "forecasts": [short(each, digits=5) for each in points["forecasts"]],
        "actuals": [short(each, digits=5) for each in points["actuals"]],
        "withdrawn": [at for at, model in enumerate(points["models"]) if model in withdrawn],
        "series": points["series"],
    }
