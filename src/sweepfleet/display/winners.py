"""The winners, for people and as JSON."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from rich.text import Text

from sweepfleet.base.units import counted
from sweepfleet.display.words import console, harmless, number, settings_line, state_word, table
from sweepfleet.orchestrator.fleet.subsets import Subset, label_of
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.models import FleetSummary, SubsetOutcome
from sweepfleet.orchestrator.results.export import night_facts, serves, winner_facts


def print_winners(outcomes: Sequence[SubsetOutcome], summary: FleetSummary, *, in_full: bool) -> None:
    """`in_full` adds what each winner was made from."""
    if not outcomes:
        print("No subset has finished yet.")
        return
    metrics = {each.winner.metric for each in outcomes if each.winner}
    metric = harmless(min(metrics)) if len(metrics) == 1 else "score"
    headings = [
        "subset",
        "status",
        "model",
        metric,
        "trained",
        "configuration",
        *(("snapshot", "code", "batch") * in_full),
    ]
    others = [_other_metrics(each) for each in outcomes]
    headings += ["work", "rows", "params"] * in_full + ["other metrics"] * any(others)
    rows = []
    for each, other in zip(outcomes, others, strict=True):
        state = state_word("stale" if each.stale else each.status)
        state.append("" if summary.lists(Subset(each.subset).id) else ", unlisted", "dim")
        row: list[str | Text] = [label_of(each.subset), state]
        if winner := each.winner:
            when = f"{datetime.fromtimestamp(winner.time):%Y-%m-%d %H:%M}"
            score = number(winner.score) if len(metrics) == 1 else f"{harmless(winner.metric)} {number(winner.score)}"
            row += [f"{winner.id}{' serves' * (in_full and serves(each))}", score, when, settings_line(winner.config)]
            row += [winner.parts["rows"][:8], winner.code[:8], winner.batch] * in_full
            row += [winner.work, f"{winner.rows:,}", settings_line(winner.params)] * in_full + [other] * any(others)
        elif each.skipped:
            row += ["", "", "", harmless(each.skipped.reason)]
        rows.append(row)
    console().print(table(headings, rows, right=(metric,)))
    if not in_full and (count := sum(each.held_back is not None for each in outcomes)):
        print(f"\nA newer model is held back for {counted(count, 'subset')}. `sweepfleet status` says why.")
    for status in ("failed", "skipped"):
        if count := sum(each.status == status for each in outcomes):
            print(f"\n{counted(count, 'subset')} {status}. `sweepfleet status` says why.")


def _other_metrics(outcome: SubsetOutcome) -> str:
    if not (winner := outcome.winner):
        return ""
    return settings_line({name: value for name, value in winner.metrics.items() if name != winner.metric})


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
