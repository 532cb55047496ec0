"""One subset's visit to a lane: it is trained, judged and predicted while its rows and its model are on the node."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TypeVar

from ray.exceptions import RayError

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.data import Data
from sweepfleet.cache.store import DamagedRecordError, DiskFullError, MissingFileError, StoreError
from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.journal.fleet_records import damage
from sweepfleet.orchestrator.journal.models import AttemptResult, Failure, WinnerRecord
from sweepfleet.orchestrator.lanes import staging
from sweepfleet.orchestrator.lanes.evaluation import evaluate
from sweepfleet.orchestrator.lanes.faults import SKIP, FailureError, InfrastructureFault, classify
from sweepfleet.orchestrator.lanes.forecast import predict
from sweepfleet.orchestrator.lanes.host import LOG, UserCode
from sweepfleet.orchestrator.lanes.host_slot import UnloadableError
from sweepfleet.orchestrator.lanes.messages import Forecasted, ForecastRows
from sweepfleet.orchestrator.lanes.output import captured, read_log
from sweepfleet.orchestrator.lanes.packed import PackedAttempt
from sweepfleet.orchestrator.lanes.sweep import train
from sweepfleet.orchestrator.lanes.tasks import TaskContext
from sweepfleet.orchestrator.lanes.tune_adapter import controller
from sweepfleet.orchestrator.policy.forecasting import ToForecast, model_for
from sweepfleet.orchestrator.policy.stored import ChosenRows
from sweepfleet.orchestrator.policy.training import Finish, Run, Training

T = TypeVar("T")


def visit(context: TaskContext) -> None:
    """Fill in the context's result. The batch's loop takes the same decisions again, and has the last word."""
    wanted, result, ending = context.visit, context.result, Finish("done", context.visit.own)
    context.files.begin_visit()
    context.attempt = _packed(context, "visit")
    if wanted.to_check and not _passes_the_custom_check(context, wanted.to_check):
        return
    if wanted.training:
        trained = _guarded(context, partial(_train, context, wanted.training))
        if isinstance(trained, Failure):
            result.failure, trained = (
                trained,
                Finish("skipped", reason=trained.message) if trained.kind == SKIP else Finish("failed"),
            )
        if trained is None:
            result.scored = context.attempt.count_scored()
            return
        ending = trained
    if found := wanted.to_forecast:
        found = replace(found, skipped=ending.reason) if ending.status == "skipped" else found
        takes_over = ending.verdict is not None and ending.verdict.serves
        _forecast(context, replace(found, serving=ending.winner) if takes_over else found, ending.winner)


def _passes_the_custom_check(context: TaskContext, rows: ChosenRows) -> bool:
    def check() -> bool:
        with context.result.timing("staging"), staging.for_forecast(context, rows) as staged:
            return context.call("custom", partial(_call_custom, Data(staged)), context.config.prepare_timeout)

    answer, result = _guarded(context, check), context.result
    result.is_checked, result.objection = answer is not None, answer if isinstance(answer, Failure) else None
    return result.is_checked and (result.objection is None or context.config.policy.accept)


def _call_custom(data: Data, code: UserCode) -> bool:
    if code["checks"].custom(data) is False:
        raise SweepfleetError("the custom check returned False. Raise an error that says what is wrong.")
    return True


def _train(context: TaskContext, training: Training) -> Finish | None:
    """None means that the batch must say how the training goes on."""
    policy, result = context.config.policy, context.result
    # The user's searcher and callbacks run in this process.
    with captured(context.scratch / LOG), ExitStack() as stack:
        staged = None
        while isinstance(run := training.next(policy), Run):
            if run.yields_to_a_deadline and context.visit.is_out_of_time():
                result.is_out_of_time = True
                if training.defers:
                    # There is no new model, so the one that serves makes the forecast.
                    return Finish("failed")
                training = replace(training, defers=True)
                continue
            if run.task == "sweep" and result.tasks:
                # Only the batch has the warm starts, and takes the lease.
                return None
            # A model that is only evaluated may have no attempt in the store.
            is_packed = training.is_packed(run) or run.task == "evaluate"
            context.attempt = _packed(context, run.attempt) if is_packed else Attempt(context.config.store, run.attempt)
            if staged is None:
                files = staging.for_training(context, training.stored.rows, is_packed=training.is_packed(run))
                with result.timing("staging"):
                    staged = stack.enter_context(files)
            with result.timing(run.task):
                value = (evaluate if run.task == "evaluate" else train)(context, staged, training.stored, run)
            if value is None and run.yields_to_a_deadline and context.visit.is_out_of_time():
                continue
            if value is None:
                return None
            result.tasks.append((run, value))
            training = training.after(run, value)
            if isinstance(value, AttemptResult) and not value.is_scored:
                return None if run.task == "refit" else Finish("failed")
    return run if isinstance(run, Finish) else None


def _forecast(context: TaskContext, found: ToForecast, own: WinnerRecord | None) -> None:
    def make() -> ForecastRows:
        with context.result.timing("forecast"), staging.for_forecast(context, found.rows) as staged:
            return predict(context, staged, model)

    if isinstance(chosen := model_for(context.config.policy, found, own), Failure):
        return
    if chosen and chosen.id == context.visit.forecast_by:
        return
    model, context.attempt = chosen, _packed(context, "forecast")
    if rows := _guarded(context, make):
        context.result.forecast = Forecasted(model.id if model else None, model.code if model else None, rows)


def _packed(context: TaskContext, name: str) -> Attempt:
    return PackedAttempt(context.config.store, name, context.files, context.visit.subset.label)


def _guarded(context: TaskContext, work: Callable[[], T]) -> T | Failure | None:
    """Give what the work gives, or how the user's code failed. A fault of the machine is noted, and gives None."""
    try:
        context.scratch.mkdir(exist_ok=True)
        return work()
    except MissingFileError:
        context.result.snapshot_missing = True
    except Exception as error:
        failure = _failure(context, controller.original(error))
        if not isinstance(failure, InfrastructureFault) or failure.shortage not in (None, "disk", *context.can_grow):
            return failure
        context.result.faults.append(failure)
    return None


def _failure(context: TaskContext, error: BaseException) -> Failure:
    """Say how an exception ends its visit, or raise it if it would end every other visit too."""
    if isinstance(error, DamagedRecordError):
        return damage(error)
    if isinstance(error, StoreError | UnloadableError | RayError):
        raise error from None
    if isinstance(error, DiskFullError):
        return InfrastructureFault.of("Disk full", str(error), shortage="disk")
    if isinstance(error, SweepfleetError):
        failure = Failure.of("", str(error))
    else:
        failure = error.args[0] if isinstance(error, FailureError) else classify(error)
    output = read_log(context.scratch / LOG) + (failure.traceback or "").encode()
    return failure if failure.log else failure.with_log(context.attempt.save_log("sweep", output))
