"""A subset's training, from the first decision to its published result."""

from rpds import HashTrieMap

from sweepfleet.base.frozen import replace
from sweepfleet.base.units import counted
from sweepfleet.orchestrator.batch.loop import check_steps, forecast_steps, giving_up, queues
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.loop.state import LoopState
from sweepfleet.orchestrator.batch.loop.work import NO_TIME, Work
from sweepfleet.orchestrator.journal.models import AttemptResult, Failure, better_or_worse, commonest_error
from sweepfleet.orchestrator.journal.nights import sweeps_when_worse
from sweepfleet.orchestrator.lanes.messages import OVERDUE_SECONDS, VisitResult
from sweepfleet.orchestrator.lanes.scoring import NO_MODEL
from sweepfleet.orchestrator.policy.training import Compare, Finish, Run
from sweepfleet.orchestrator.results.overview import some_of


def decide(state: LoopState, position: int, *, is_read: bool = False) -> LoopState:
    """A task goes to a lane only if `is_read`: the store may hold some of its work, or another batch its lease."""
    work = state.subsets[position]
    assert work.training is not None
    match decision := work.training.next(state.rules.policy):
        case Finish() if check_steps.needs_a_visit(state, work, decision):
            return queues.await_lane(state.with_work(position, run=None, was_sent_to_check=True), position)
        case Finish(winner=winner):
            if check_steps.replaces_a_model(decision) and (suspicion := check_steps.of_forecast(state, work)):
                return check_steps.suspect(giving_up.training_worked(state), position, suspicion)
            state = queues.publish(giving_up.training_worked(state) if winner else state, position, decision)
            if not (winner and work.has_run):
                return state
            state = state.warn([] if winner.checkpoint else [NO_MODEL])
            return state if winner.work == "refit" and work.training.stored.is_small else queues.learn(state, winner)
        case Compare(worse_by):
            state = giving_up.training_worked(state).with_work(position, stage="comparing")
            return replace(state, worse=state.worse.insert(position, worse_by))
        case Run(task, _, reason, model):
            kind = model.work if model else task
            reason = (work.reason or reason) if kind == work.kind else reason
            state = state.with_work(position, run=decision, kind=kind, reason=reason, made=None)
    if not is_read:
        return queues.look_again(state, position)
    if work.training.stored.held_elsewhere:
        if _has_no_time(state, state.subsets[position]):
            return _without_training(state, position)
        return replace(state.with_work(position, stage="held"), held=(*state.held, position))
    return (queues.await_time if state.subsets[position].is_second_sweep else queues.await_lane)(state, position)


def take_in(state: LoopState, position: int, result: VisitResult) -> LoopState:
    work = state.subsets[position]
    changes: dict[str, object] = {"staging": False, "made": result.forecast}
    if training := work.training:
        if result.is_out_of_time:
            changes["training"] = training = replace(training, defers=True)
        for run, value in result.tasks:
            training = training.after(run, value)
            changes |= {"training": training, "faults": 0}
            if isinstance(value, AttemptResult):
                changes |= {"has_run": True, "trials": len(value.trials)}
    return state.with_work(position, **changes)


def after_visit(state: LoopState, position: int, result: VisitResult, fault: Failure | None) -> LoopState:
    """`fault` is one that the subset has met too often."""
    run, value = result.tasks[-1] if result.tasks else (None, None)
    if run and isinstance(value, AttemptResult) and not value.is_scored:
        failure = commonest_error(value.trials) or Failure.of("No score", "no trial ran")
        if run.task == "refit":
            warning = f"A refit failed, so its subset is swept, and keeps its earlier model meanwhile. {failure.cause}"
            return decide(state.warn([warning]), position)
        kind = f"The final fit failed, so any earlier model stays. {failure.kind}" if run.model else failure.kind
        return failed(state, position, failure.model_copy(update={"attempt": run.attempt, "kind": kind}))
    if fault:
        return queues.publish(state, position, Finish("failed", failure=fault))
    training = state.subsets[position].training
    left = training.next(state.rules.policy) if training and result.is_out_of_time else None
    if isinstance(left, Run) and left.yields_to_a_deadline:
        return _without_training(state, position)
    return decide(state, position)


def failed(state: LoopState, position: int, failure: Failure) -> LoopState:
    """The user's code has failed on this subset."""
    state = queues.publish(state, position, Finish("failed", failure=failure))
    return giving_up.training_failed(state, position, failure)


def published(state: LoopState, event: m.Published) -> LoopState:
    work, outcome, rules = state.subsets[event.position], event.outcome, state.rules
    assert work.finish is not None
    serving, model, judged = outcome.serving if outcome else None, work.finish.winner, work.finish.verdict
    serves = bool(model and serving and serving.model.id == model.id)
    verdicts = (serving and serving.verdict, outcome and outcome.held_back)
    verdict = next((each for each in verdicts if each and model and each.model == model.id), None)
    if event.superseded:
        state = state.warn(["Another batch has meanwhile trained some subsets on newer rows. Its results stay."])
    if judged and judged.error:
        what = "serves" if judged.serves else "was held back"
        state = state.warn([f"A new model {what}, since {judged.why}. {judged.error.cause}"])
    if model and not serves and not rules.policy.no_promote and rules.policy.is_aside(outcome):
        why = f"run_date, {rules.policy.date.day}, is before a subset's latest night"
        state = state.warn([f"{why}, so its new model does not serve. `sweepfleet promote` makes it serve."])
    trained = work.after_training(
        work.finish,
        serving=serving.model.id if serving else None,
        promoted=serves and serving is not None and serving.batch == rules.batch,
        verdict=verdict,
    )
    if (first := work.first_pass) and model and first.trained.model == model.id:
        trained = first.trained.model_copy(update={"deferred": trained.deferred})
    elif first and serves and (unasked := first.trained.verdict) and unasked.rival is None:
        # It has replaced only its own first trial, so it is still the subset's first model.
        trained = trained.model_copy(
            update={"verdict": unasked.model_copy(update={"model": trained.model, "score": trained.score})}
        )
    if not event.superseded:
        state = _with_second_pass(state, work, work.finish)
    return queues.end_training(state, event.position, trained, model)


def sweep_the_worst(state: LoopState) -> LoopState:
    """Once the refits have their scores, say which of those that got worse are followed by a sweep.

    A block that is overdue is not waited for, so that a subset which hangs holds up no other. If its refit turns out
    worse later, it gets a sweep if the batch has one left.
    """
    if not state.worse or state.stopping:
        return state
    late = {each for lane in state.lanes.values() if state.now - lane.since > OVERDUE_SECONDS for each in lane.block}
    others = () if state.timetable and state.timetable.sweeps_began else state.subsets.items()
    if any(_may_get_worse(work) for position, work in others if position not in late):
        return state
    worse = sorted(state.worse, key=lambda position: (-state.worse[position], position))
    worst = set(worse[: sweeps_when_worse(len(state.subsets)) - state.swept_when_worse])
    state = state.warn([_about_the_worse(state, worse, len(worst))])
    state = replace(state, worse=HashTrieMap(), swept_when_worse=state.swept_when_worse + len(worst))
    for position in sorted(worse):
        training = replace(state.subsets[position].training, among_worst=position in worst)
        go_on = queues.look_again if state.subsets[position].first_pass else decide
        state = go_on(state.with_work(position, training=training), position)
    return state


def _about_the_worse(state: LoopState, worst_first: list[int], swept: int) -> str:
    named = [f"{state.subsets[each].subset.label} ({better_or_worse(-state.worse[each])})" for each in worst_first]
    found = f"{counted(len(named), 'refit')} scored worse than usual: {some_of(named)}."
    if swept == len(named):
        return f"{found} {'It gets' if swept == 1 else 'Each gets'} a sweep tonight."
    who = "None gets" if not swept else "The worst gets" if swept == 1 else f"The worst {swept:,} get"
    return f"{found} {who} a sweep tonight, since at most a tenth of a batch's subsets are swept for this reason."


def _with_second_pass(state: LoopState, work: Work, finish: Finish) -> LoopState:
    """A refit that got worse keeps deferring until the batch has said whether it is among the worst."""
    if not (finish.deferred or finish.worse_by) or not state.timetable or state.timetable.is_late:
        return state
    again = {"defers": bool(finish.worse_by), "deferred": finish.deferred, "among_worst": False, "judged": None}
    return state.with_work(work.position, second_pass=replace(work.training, **again), worse_by=finish.worse_by)


def _has_no_time(state: LoopState, work: Work) -> bool:
    if work.is_second_sweep:
        return bool(state.timetable and state.timetable.has_lined_up_all and not queues.sweep_until(state, work))
    return (until := queues.refit_until(state, work)) is not None and state.now >= until


def _without_training(state: LoopState, position: int) -> LoopState:
    """The deadline has left no time even for a refit, so the model that serves makes the forecast."""
    work = state.subsets[position]
    if work.first_pass:
        return queues.abandon(state, position)
    assert work.training is not None
    facts = {"reason": NO_TIME, "deferred": work.training.why_sweep(state.rules.policy) is not None}
    state = queues.end_training(state, position, work.after_training(None).model_copy(update=facts), None)
    return queues.publish(state, position, None) if work.made else forecast_steps.go_on(state, position)


def _may_get_worse(work: Work) -> bool:
    return (
        work.trains
        and not work.first_pass
        and work.stage not in ("comparing", "held")
        and (work.run is None or work.run.task == "refit")
    )
