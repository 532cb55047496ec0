"""The checks in the loop: the rows of the whole batch open or shut its gate, and single subsets become suspect."""

from collections.abc import Sequence

from sweepfleet.base.frozen import replace
from sweepfleet.base.units import counted
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.loop import queues
from sweepfleet.orchestrator.batch.loop.state import LoopState
from sweepfleet.orchestrator.batch.loop.work import Work
from sweepfleet.orchestrator.journal.batches import ForecastState
from sweepfleet.orchestrator.journal.norms import Norm
from sweepfleet.orchestrator.journal.objections import Objection
from sweepfleet.orchestrator.lanes.messages import ForecastRows
from sweepfleet.orchestrator.policy.batch_checks import Suspicion, objections_to
from sweepfleet.orchestrator.policy.stored import ChosenRows
from sweepfleet.orchestrator.policy.training import Finish

_TOO_LATE = (
    " This showed only once all the rows had come, so some subsets may have been promoted or written. "
    "`sweepfleet rollback --batch` undoes the promotions."
)


def saw(state: LoopState, position: int, rows: Sequence[ChosenRows | None] = (None, None)) -> LoopState:
    """Note a subset's first rows, of each query that the batch reads. None means that they could not be had."""
    gate, subset = state.gate, state.subsets[position].subset.id
    if not gate.seen or subset in gate.seen[0]:
        return state
    seen = tuple(each.insert(subset, its.snapshot if its else None) for each, its in zip(gate.seen, rows, strict=False))
    state = replace(state, gate=replace(gate, seen=seen))
    # Judging takes time for each subset, so between the first and the last it is left to the ticks.
    return judge(state) if len(seen[0]) in (1, len(state.subsets)) else state


def judge(state: LoopState) -> LoopState:
    """A sample may open the gate. All the rows are judged again once they have come."""
    gate, checks = state.gate, state.rules.checks
    is_final = bool(gate.seen) and len(gate.seen[0]) == len(state.subsets)
    if state.stopping or gate.is_final or (gate.is_open and not is_final):
        return state
    found = checks.of_rows(rows := gate.rows())
    if checks.accept:
        passed = (
            f'--accept has overruled the check "{it.check}", in {counted(len(it.subsets), "subset")}.' for it in found
        )
        return _opened(replace(state.warn([*passed] * is_final), gate=replace(gate, is_final=is_final)))
    if any(each.stops_the_batch for each in found):
        ending = _TOO_LATE if gate.is_open else " Nothing was promoted or written."
        found = [each.model_copy(update={"message": each.message + ending}) for each in found]
        return replace(state, gate=replace(gate, is_open=False, objections=tuple(found)), stopping=True)
    state = replace(state, gate=replace(gate, is_final=is_final, objections=tuple(found)))
    return state if checks.needs_more(rows) else _opened(state)


def needs_a_visit(state: LoopState, work: Work, finish: Finish) -> bool:
    """Say whether a result that needed no lane must still see one before it is published, for a check's sake."""
    checks = state.rules.checks
    if finish.status in ("empty", "failed"):
        return False
    if checks.has_custom and not work.is_checked:
        return True
    lacks_its_forecast = work.to_forecast and not (work.made or work.forecast or work.was_sent_to_check)
    return bool(checks.forecast and lacks_its_forecast and replaces_a_model(finish))


def replaces_a_model(finish: Finish) -> bool:
    return bool(finish.verdict and finish.verdict.serves and finish.verdict.rival)


def of_forecast(state: LoopState, work: Work) -> Suspicion | None:
    rows = work.made.rows if work.made else None
    return state.rules.checks.of_forecast(work.subset, rows.measures) if isinstance(rows, ForecastRows) else None


def suspect(state: LoopState, position: int, suspicion: Suspicion) -> LoopState:
    """End a subset, and publish nothing more of it. The next batch takes it up as if this one had not run."""
    work = state.subsets[position]
    if work.trains:
        trained = work.after_training(None).model_copy(update={"state": "suspect", "reason": suspicion.reason})
        state = queues.end_training(state, position, trained, None)
    forecast = ForecastState(state="suspect", reason=suspicion.reason, model=work.made.model if work.made else None)
    state = replace(state.with_work(position, suspicion=suspicion), suspects=state.suspects.insert(position))
    return queues.end(state, position, forecast if state.rules.predicts else None)


def objections(state: LoopState) -> tuple[Objection, ...]:
    """Once the rows are known to be bad, what was made of them is not reported."""
    if state.gate.has_stopped_the_batch:
        return state.gate.objections
    works = (state.subsets[position] for position in sorted(state.suspects))
    return *state.gate.objections, *objections_to([(each.subset, each.suspicion) for each in works if each.suspicion])


def norm_after(state: LoopState, norm: Norm) -> Norm:
    """Only a batch whose rows have all passed, or were accepted, changes the norm."""
    if not state.gate.is_final:
        return norm
    suspects = frozenset(state.subsets[position].subset.id for position in state.suspects)
    written = {each.subset.id: each.written for each in state.subsets.values() if each.written}
    return state.rules.checks.norm_after(norm, state.gate.rows(), suspects, written)


def _opened(state: LoopState) -> LoopState:
    waiting = [each.position for each in state.subsets.values() if each.stage == "checking"]
    for position in waiting:
        state = state.with_work(position, stage="publishing")
    state = replace(state, gate=replace(state.gate, is_open=True))
    return state.give(*(m.Publish(state.subsets[position]) for position in sorted(waiting)))
