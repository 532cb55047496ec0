"""The task that says whether a new model takes the place of the serving one, by the user's `evaluate` and `promote`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.numbers import as_score
from sweepfleet.cache.data import Data, Staged
from sweepfleet.cache.model import Model
from sweepfleet.orchestrator.journal.models import Failure, Verdict, WinnerRecord, badness, better_or_worse, worse_than
from sweepfleet.orchestrator.journal.outcomes import verdict_on
from sweepfleet.orchestrator.lanes.faults import FailureError, InfrastructureFault
from sweepfleet.orchestrator.lanes.host import UserCode
from sweepfleet.orchestrator.lanes.tasks import DAMAGED_MODEL, TaskContext
from sweepfleet.orchestrator.policy.stored import StoredSubset
from sweepfleet.orchestrator.policy.training import Run

T = TypeVar("T")


def evaluate(context: TaskContext, staged: Staged, stored: StoredSubset, run: Run) -> Verdict:
    policy, candidate, serving = context.config.policy, run.model, stored.serving
    assert candidate is not None
    assert serving is not None
    new = _or_failure(lambda: _scored(context, staged, candidate, "candidate"))
    old = _or_failure(lambda: _scored(context, staged, serving.model, "serving"))

    def verdict(serves: bool, why: str, error: Failure | None = None) -> Verdict:
        score, rival = (each.score if isinstance(each, Model) else None for each in (new, old))
        facts = {"score": score, "rival_score": rival, "evaluated": "evaluate" in policy.functions, "error": error}
        return verdict_on(candidate, serving, serves, why).model_copy(update=facts)

    if isinstance(new, Failure):
        return verdict(False, "it could not be evaluated", new)
    if isinstance(old, Failure):
        # The same code has just scored its like, so the fault may pass. Other code or lost files would fail for ever.
        is_lasting = serving.model.code != candidate.code or old.kind == DAMAGED_MODEL
        return verdict(is_lasting, "the serving model could not be evaluated", old)
    if policy.promote != "function":
        worse_by = badness(new.score, policy.mode) - badness(old.score, policy.mode)
        serves = worse_by <= policy.tolerance * abs(old.score)
        gain = -worse_than(old.score, new.score, policy.mode)
        limit = f", which is {'within' if serves else 'over'} the tolerance of {policy.tolerance * 100:g}%"
        scores = f"{new.score:.5g} against {old.score:.5g}"
        return verdict(serves, f"it is {better_or_worse(gain)} on the same rows ({scores}){limit * (gain < 0)}")
    answer = _or_failure(lambda: context.call("promote", partial(_ask, new, old), context.config.prepare_timeout))
    if isinstance(answer, Failure):
        return verdict(False, "promote failed", answer)
    return verdict(answer, f"promote returned {answer}")


def _scored(context: TaskContext, staged: Staged, record: WinnerRecord, role: str) -> Model:
    # Last night's final fit has seen most of the rows that tonight holds out, and would never lose.
    model = context.fetch(record.before_final_fit, role)
    if "evaluate" not in context.config.policy.functions:
        return model
    score = partial(score_with, model=model, data=Data(staged))
    return replace(model, score=context.call(f"evaluate-{role}", score, context.config.prepare_timeout))


def _ask(new: Model, old: Model, code: UserCode) -> bool:
    if not isinstance(answer := code["promote"](new, old), bool | np.bool_):
        raise SweepfleetError(f"promote returned {answer!r:.40}. Return True or False.")
    return bool(answer)


def score_with(code: UserCode, model: Model, data: Data) -> float:
    if (score := as_score(value := code["evaluate"](model, data))) is None:
        raise SweepfleetError(f"evaluate returned {value!r:.40}. Return the model's score, a finite number.")
    return score


def _or_failure(call: Callable[[], T]) -> T | Failure:
    """A fault of the machine says nothing of a model. It ends the task, which is then run again."""
    try:
        return call()
    except FailureError as error:
        failure: Failure = error.args[0]
        if isinstance(failure, InfrastructureFault):
            raise
        return failure
