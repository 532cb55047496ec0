"""The task that says whether a new model takes the place of the serving one, by the user's `evaluate` and `promote`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.numbers import as_score
from sweepfleet.cache.data import Data, Staged
from sweepfleet.cache.model import Model
from sweepfleet.orchestrator.lanes.faults import FailureError, InfrastructureFault
from sweepfleet.orchestrator.lanes.host import UserCode
from sweepfleet.orchestrator.lanes.tasks import Task, TaskContext
from sweepfleet.orchestrator.records.models import Failure, Mode, Serving, Verdict, WinnerRecord, badness
from sweepfleet.orchestrator.records.outcomes import verdict_on

T = TypeVar("T")


@dataclass(frozen=True)
class Rule:
    mode: Mode
    tolerance: float
    evaluates: bool
    asks: bool
    """Whether the fleet's `promote` is a function."""

    def allows(self, score: float, rival: float) -> bool:
        return badness(score, self.mode) - badness(rival, self.mode) <= self.tolerance * abs(rival)


@dataclass(frozen=True)
class EvaluationTask(Task):
    candidate: WinnerRecord
    serving: Serving
    rule: Rule

    def run(self, context: TaskContext, staged: Staged) -> Verdict:
        def verdict(serves: bool, why: str, *scored: Model | Failure, error: Failure | None = None) -> Verdict:
            new, old = (each.score if isinstance(each, Model) else None for each in scored)
            facts = {"score": new, "rival_score": old, "evaluated": self.rule.evaluates, "error": error}
            return verdict_on(self.candidate, self.serving, serves, why).model_copy(update=facts)

        new = _or_failure(lambda: self._scored(context, staged, self.candidate, "candidate"))
        old = _or_failure(lambda: self._scored(context, staged, self.serving.model, "serving"))
        if isinstance(new, Failure):
            return verdict(False, "it could not be evaluated", new, old, error=new)
        if isinstance(old, Failure):
            return verdict(True, "the serving model could not be evaluated", new, old, error=old)
        if not self.rule.asks:
            serves = self.rule.allows(new.score, old.score)
            why = f"it is {'at most' if serves else 'over'} {self.rule.tolerance * 100:g}% worse on the same rows"
            return verdict(serves, why, new, old)
        answer = _or_failure(lambda: self._ask(context, new, old))
        if isinstance(answer, Failure):
            return verdict(False, "promote failed", new, old, error=answer)
        return verdict(answer, f"promote returned {answer}", new, old)

    def _scored(self, context: TaskContext, staged: Staged, record: WinnerRecord, role: str) -> Model:
        # Last night's final fit has seen most of the rows that tonight holds out, and would never lose.
        model = context.fetch(record.before_final_fit, role)

        if not self.rule.evaluates:
            return model
        evaluate = partial(score_with, model=model, data=Data(staged))
        return replace(model, score=context.call(f"evaluate-{role}", evaluate, context.config.prepare_timeout))

    def _ask(self, context: TaskContext, new: Model, old: Model) -> bool:
        def promote(code: UserCode) -> bool:
            if not isinstance(answer := code["promote"](new, old), bool | np.bool_):
                raise SweepfleetError(f"promote returned {answer!r:.40}. Return True or False.")
            return bool(answer)

        return context.call("promote", promote, context.config.prepare_timeout)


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
