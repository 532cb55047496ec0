"""Stops a batch early, but only on evidence that every subset would fail."""

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.frozen import replace
from sweepfleet.cache.sources import BadQueryError, SourceError, UnreachableError
from sweepfleet.orchestrator.batch.loop import forecast_steps, queues
from sweepfleet.orchestrator.batch.loop.state import LoopState
from sweepfleet.orchestrator.batch.loop.waiting import Waiter
from sweepfleet.orchestrator.batch.loop.work import Work
from sweepfleet.orchestrator.journal.models import Failure
from sweepfleet.orchestrator.lanes.scoring import UNKNOWN_METRIC
from sweepfleet.orchestrator.results.failures import by_cause

ALIKE_FAILURES = 5

_ALIKE_TYPOS = 2


def pull_worked(state: LoopState) -> LoopState:
    return state if state.failed_pulls is None else replace(state, failed_pulls=None)


def training_worked(state: LoopState) -> LoopState:
    return state if state.failed_trainings is None else replace(state, failed_trainings=None)


def pull_failed(state: LoopState, error: SourceError) -> LoopState:
    """Bad SQL and a source that is away strike every subset. A query that times out may strike only the largest."""
    if state.failed_pulls is None or not isinstance(error, BadQueryError | UnreachableError):
        return pull_worked(state)
    state = replace(state, failed_pulls=state.failed_pulls + 1)
    if state.failed_pulls == len(state.subsets):
        return state.broken(error) if isinstance(error, BadQueryError) else state
    if state.failed_pulls != ALIKE_FAILURES:
        return state
    reason = f"The first {ALIKE_FAILURES} subsets could not be pulled, so the rest were not started."
    return replace(state, stopped_early=reason).broken(SweepfleetError(f"{reason} {error}"))


def training_failed(state: LoopState, position: int, failure: Failure) -> LoopState:
    """The largest subsets go first, and may fail for being large. So lanes now take the smallest, to compare."""
    if state.failed_trainings is None:
        return state
    work = state.subsets[position]
    failures = (*state.failed_trainings, (_place(work), (work.subset.json, failure)))
    if len(by_cause(each for _, each in failures)) > 1:
        return replace(state, failed_trainings=None)
    # The two that are furthest apart in the line stand for the rest.
    failures = (min(failures, key=lambda each: each[0]), max(failures, key=lambda each: each[0]))
    count = state.alike_failures + 1
    state = replace(state, failed_trainings=failures, alike_failures=count)
    if count < (_ALIKE_TYPOS if failure.kind == UNKNOWN_METRIC else ALIKE_FAILURES):
        return state
    left = (each for each in state.subsets.values() if each.trains and each.finish is None)
    if not all(each.training and failures[0][0] < _place(each) < failures[1][0] for each in left):
        return state
    return _stop_training(state, [each for each in state.waiting if state.subsets[each.position].trains])


def _stop_training(state: LoopState, waiters: list[Waiter]) -> LoopState:
    """What is running may finish, and the earlier models still make their forecasts."""
    if not waiters:
        return state
    tried = f"The {state.alike_failures} subsets that were tried, the largest and the smallest among them,"
    state = replace(state, failed_trainings=None, stopped_early=f"{tried} all failed alike, so the rest were not.")
    state = replace(state, waiting=state.waiting.minus(*waiters))
    for waiter in waiters:
        trained = state.subsets[waiter.position].after_training(None)
        state = forecast_steps.go_on(queues.end_training(state, waiter.position, trained, None), waiter.position)
    return state


def _place(work: Work) -> tuple[int, int]:
    return -work.rows.memory, work.position
