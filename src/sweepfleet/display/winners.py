"""The winners, for people and as JSON."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from rich.text import Text

from sweepfleet.base.units import counted
from sweepfleet.display.words import console, harmless, number, settings_line, state_word, table
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.records.export import winner_facts
from sweepfleet.orchestrator.records.fleet_records import FleetRecords
from sweepfleet.orchestrator.records.models import SubsetOutcome


def print_winners(outcomes: Sequence[SubsetOutcome], *, in_full: bool) -> None:
    """`in_full` adds what each winner was made from."""
    if not outcomes:
        print("No subset has finished yet.")
        return
    metrics = {each.winner.metric for each in outcomes if each.winner}
    metric = harmless(min(metrics)) if len(metrics) == 1 else "score"
    headings = ["subset", "status", metric, "trained", "configuration", *(("snapshot", "code", "batch") * in_full)]
    rows = []
    for each in outcomes:
        row: list[str | Text] = [label_of(each.subset), state_word("stale" if each.stale else each.status)]
        if winner := each.winner:
            when = f"{datetime.fromtimestamp(winner.time):%Y-%m-%d %H:%M}"
            score = number(winner.score) if len(metrics) == 1 else f"{harmless(winner.metric)} {number(winner.score)}"
            row += [score, when, settings_line(winner.config)]
            row += [winner.parts["rows"][:8], winner.code[:8], winner.batch] * in_full
        rows.append(row)
    console().print(table(headings, rows, right=(metric,)))
    if failed := sum(each.status == "failed" for each in outcomes):
        print(f"\n{counted(failed, 'subset')} failed. `sweepfleet status` says why.")


def winners_document(records: FleetRecords, outcomes: Sequence[SubsetOutcome]) -> dict[str, Any]:
    subsets = []
    for each in outcomes:
        facts, checkpoint = winner_facts(each.winner), each.winner and each.winner.checkpoint
        subsets.append(
            {
                "subset": each.subset,
                "status": each.status,
                "stale": each.stale,
                **facts,
                "time": facts["time"] and facts["time"].isoformat(),
                "config": each.winner and each.winner.config,
                "checkpoint": records.store.locate(checkpoint.folder) if checkpoint else None,
                "error": each.error and each.error.summary,
            }
        )
    return {"fleet": records.fleet, "subsets": subsets}
