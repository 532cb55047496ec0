"""The winners, for people and as JSON."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from rich.text import Text

from sweepfleet.base.units import counted
from sweepfleet.display.night import labelled
from sweepfleet.display.words import console, harmless, number, settings_line, state_word, table
from sweepfleet.orchestrator.fleet.subsets import Subset, label_of
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.models import FleetSummary, SubsetOutcome
from sweepfleet.orchestrator.results.export import night_facts, serves, skip_reason, winner_facts

_LONGEST_REASON = 100


def print_winners(outcomes: Sequence[SubsetOutcome], summary: FleetSummary, *, in_full: bool) -> None:
    """`in_full` adds what each winner was made from."""
    if not outcomes:
        print("No subset has finished yet.")
        return
    metrics = {each.winner.metric for each in outcomes if each.winner}
    metric = harmless(min(metrics)) if len(metrics) == 1 else "score"
    rows = [_cells(each, summary, metric, in_full=in_full) for each in outcomes]
    if in_full and len(rows) == 1:
        # One model's facts are too many for a line.
        for line in labelled([(name, str(cell)) for name, cell in rows[0] if cell]):
            console().print(line, soft_wrap=True)
    else:
        console().print(
            table(
                (name for name, _ in rows[0]), ([cell for _, cell in row] for row in rows), right=(metric,), sparse=True
            )
        )
    if not in_full and (count := sum(each.held_back is not None for each in outcomes)):
        print(f"\nA newer model is held back for {counted(count, 'subset')}. `sweepfleet status` says why.")
    if count := sum(each.status == "failed" for each in outcomes):
        print(f"\n{counted(count, 'subset')} failed. `sweepfleet status` has the logs.")


def _cells(
    outcome: SubsetOutcome, summary: FleetSummary, metric: str, *, in_full: bool
) -> list[tuple[str, str | Text]]:
    """Each with its heading."""
    state = state_word("stale" if outcome.stale else outcome.status)
    state.append("" if summary.lists(Subset(outcome.subset).id) else ", unlisted", "dim")
    headings = ("model", metric, "trained", "run date", "configuration", "other metrics")
    origins = ("work", "rows", "params", "snapshot", "code", "batch") * in_full
    values = [""] * len(headings + origins)
    if it := outcome.winner:
        score = number(it.score) if harmless(it.metric) == metric else f"{harmless(it.metric)} {number(it.score)}"
        when = f"{datetime.fromtimestamp(it.time):%Y-%m-%d %H:%M}"
        others = settings_line({name: value for name, value in it.metrics.items() if name != it.metric})
        values = [
            it.id + " serves" * (in_full and serves(outcome)),
            score,
            when,
            str(it.day),
            settings_line(it.config),
            others,
        ]
        values += [
            it.work,
            f"{it.rows:,}",
            settings_line(it.params),
            it.parts["rows"][:8],
            it.code[:8],
            it.batch,
        ] * in_full
    why = outcome.error.summary.partition("\n")[0][:_LONGEST_REASON] if outcome.error else skip_reason(outcome)
    cells = zip(headings + origins, values, strict=True)
    return [("subset", label_of(outcome.subset)), ("status", state), *cells, ("why", harmless(why or ""))]


def winners_document(
    records: FleetRecords, outcomes: Sequence[SubsetOutcome], summary: FleetSummary, *, earlier: bool
) -> dict[str, Any]:
    """`earlier` says that these include earlier winners, whose models `gc` may have removed."""
    subsets = []
    for each in outcomes:
        facts, checkpoint = winner_facts(each.winner), each.winner and each.winner.checkpoint
        if earlier and checkpoint and records.is_removed(checkpoint):
            checkpoint = None
        subsets.append(
            {
                "subset": each.subset,
                "status": each.status,
                "stale": each.stale,
                **facts,
                "time": facts["time"] and facts["time"].isoformat(),
                "config": each.winner and each.winner.config,
                "checkpoint": records.store.locate(checkpoint.location) if checkpoint else None,
                "error": each.error and each.error.summary,
                "accepted": each.accepted,
                **night_facts(each, summary),
            }
        )
    return {"fleet": records.fleet, "subsets": subsets}
