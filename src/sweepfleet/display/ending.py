"""What is printed once a batch has ended: its winners, and its failures by cause."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.text import Text

from sweepfleet.base.units import counted, format_duration
from sweepfleet.cache.store import Store
from sweepfleet.display.words import harmless, number, settings_line, some_of, state_counts, state_word, table
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.records.batches import BatchState, SubsetState
from sweepfleet.orchestrator.records.failures import Cause, by_cause
from sweepfleet.orchestrator.records.models import Failure

_ROWS_SHOWN = 200
_TRACEBACK_LINES = 12


def failed_trials(subsets: Iterable[tuple[str, int, str | None]]) -> Iterator[tuple[str, str]]:
    """From each subset's label, count of failed trials and their error, give a headline and the labels per cause."""
    groups = defaultdict(list)
    for label, count, error in subsets:
        if count and error:
            groups[Failure.of("", error).cause].append((label, count, error))
    for group in groups.values():
        total, error = sum(count for _, count, _ in group), group[0][2].partition("\n")[0]
        yield f"{counted(total, 'trial')} failed: {error}", some_of([label for label, _, _ in group])


def print_ending(out: Console, state: BatchState, store: Store) -> None:
    shown = [subset for subset in state.subsets if subset.state != "not_run"]
    rows = (
        (each.label, state_word(each.state), each.work or "", _trials(each), number(each.score), _result(each))
        for each in shown[:_ROWS_SHOWN]
    )
    if shown:
        headings = ("subset", "status", "work", "trials", state.metric, "winning configuration")
        out.print(table(headings, rows, right=("trials", state.metric)))
    if len(shown) > _ROWS_SHOWN:
        out.print(f"and {len(shown) - _ROWS_SHOWN:,} more: `sweepfleet best` lists them all.")
    for cause in by_cause((each.subset, each.error) for each in state.subsets if each.error):
        _print_cause(out, cause, store)
    for error, subsets in failed_trials((each.label, each.failed_trials, each.trial_error) for each in shown):
        out.print(Text(f"\n{harmless(error)}\n  in {subsets}", "yellow"), soft_wrap=True)
    pulls = counted(sum(subset.pulled for subset in state.subsets), "pull")
    took = format_duration((state.ended or state.updated) - state.started)
    out.print(Text.assemble(f"\n{state.fleet}: ", state_counts(state.counts()), f"; {pulls}; {took}."))
    if state.stopped_early and not state.error:
        out.print(f"{state.stopped_early} Mend that, and run again.")


def _trials(subset: SubsetState) -> str:
    return f"{subset.trials} ({subset.failed_trials} failed)" if subset.failed_trials else str(subset.trials or "")


def _result(subset: SubsetState) -> str:
    return harmless(subset.reason or "") if subset.state == "skipped" else settings_line(subset.config)


def _print_cause(out: Console, cause: Cause, store: Store) -> None:
    """Print the subsets that failed so, and the first one's traceback and log."""
    failure, labels = cause.example, [label_of(subset) for subset, _ in cause.subsets]
    out.print(Text(f"\nFailed: {some_of(labels)}", "red bold"), soft_wrap=True)
    lines = (failure.traceback or "").rstrip().splitlines()
    if len(lines) > _TRACEBACK_LINES:
        # The first frame is the user's own, and the last ones say what went wrong.
        lines[3 : 4 - _TRACEBACK_LINES] = ["  ..."]
    if cause.headline not in "\n".join(lines):
        lines = failure.summary.splitlines()
    if failure.log:
        lines.append(f"Its output: {store.locate(failure.log)}")
    out.print(harmless("\n".join(f"  {line}" for line in lines)), soft_wrap=True)
