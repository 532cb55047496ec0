"""Chooses a sweep's trials: resumed trials first, then warm starts, then an engine."""

import importlib
import math
from collections import deque
from collections.abc import Sequence
from typing import Any, Literal

from ray.tune.search import Searcher

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.numbers import as_score
from sweepfleet.orchestrator.search.engine import Engine, ExhaustedError, SearchProgress
from sweepfleet.orchestrator.search.points import Observation, Proposal, Search
from sweepfleet.orchestrator.search.scores import loss
from sweepfleet.orchestrator.search.space import Space
from sweepfleet.orchestrator.search.user_engine import UserEngine

_ENGINES = {
    "ax": ("ax_engine", "AxEngine"),
    "optuna": ("optuna_engine", "OptunaEngine"),
    "random": ("sampling", "RandomEngine"),
    "grid": ("sampling", "GridEngine"),
}


class SweepSearcher:
    """Searches one sweep, going on from the trials that the store already has."""

    def __init__(
        self,
        space: Space,
        *,
        search: Search,
        metric: str,
        mode: str,
        seed: int,
        trials: int,
        patience: int | None,
        starts: Sequence[Proposal],
        finished: Sequence[Observation],
        unfinished: Sequence[Proposal],
    ) -> None:
        self.metric, self.mode = metric, mode
        self.ended: Literal["patience", "exhausted"] | None = None
        self.warnings: list[str] = []
        self._space = space
        self._trials = trials
        self._patience = patience
        self._starts = deque(starts)
        self._unfinished = deque(unfinished)
        self._finished = list(finished)
        self._proposals: dict[str, Proposal] = {}
        self._running: dict[str, Proposal] = {}
        self._engine: Engine
        if isinstance(search, str):
            self._engine = _engine_class(search)(space, mode, seed)
        else:
            self._engine = engine = UserEngine(search, space, metric, mode)
            if not engine.catch_up(finished, [each.point for each in unfinished]):
                self.warnings.append(
                    f"{engine.name} cannot be told of earlier trials (add_evaluated_point), "
                    f"so it goes on without the {len(finished)} that have finished."
                )

    def suggest(self, trial_id: str) -> Any:
        """Give a configuration, Searcher.FINISHED, or None when the next step depends on a running trial."""
        progress = self._progress()
        if self.ended or len(progress) >= self._trials:
            return Searcher.FINISHED
        if not self._unfinished and self._out_of_patience():
            if self._running:
                return None
            self.ended = "patience"
            return Searcher.FINISHED
        try:
            proposal = self._next(trial_id, progress)
        except ExhaustedError:
            self.ended = "exhausted"
            return Searcher.FINISHED
        if proposal is None:
            return None
        self._proposals[trial_id] = self._running[trial_id] = proposal
        return self._space.config(proposal.point)

    def think_ahead(self) -> None:
        """Use the time that the running trials take. It returns at once, and may be called at any time."""
        if len(progress := self._progress()) < self._trials:
            self._engine.think_ahead(progress)

    def proposal(self, trial_id: str) -> Proposal:
        return self._proposals[trial_id]

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if (score := as_score(result.get(self.metric))) is not None:
            self._engine.report(trial_id, {**result, self.metric: score})

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if (proposal := self._running.pop(trial_id, None)) is None:
            return
        observation = Observation(proposal.point, None if error or not result else as_score(result.get(self.metric)))
        self._finished.append(observation)
        self._engine.complete(trial_id, observation)

    def _progress(self) -> SearchProgress:
        return SearchProgress(self._finished, [each.point for each in self._running.values()])

    def _next(self, trial_id: str, progress: SearchProgress) -> Proposal | None:
        if self._unfinished:
            return self._unfinished.popleft()
        while self._starts:
            if (start := self._starts.popleft()).point not in progress:
                return start
        return self._engine.propose(trial_id, progress)

    def _out_of_patience(self) -> bool:
        losses = [loss(each, self.mode) for each in self._finished]
        best = min(losses, default=math.inf)
        if self._patience is None or math.isinf(best):
            return False
        return len(losses) - 1 - losses.index(best) >= self._patience


def preload(search: Search) -> None:
    """Import what a searcher needs, so that its first suggestion does not wait for that."""
    if isinstance(search, str):
        _engine_class(search).preload()


def check_name(search: str) -> None:
    if search not in _ENGINES:
        raise SweepfleetError(
            f'There is no searcher "{search}".{did_you_mean(search, _ENGINES)} '
            """Use "ax" (Ax's method, which does not run Ax), "optuna", "random", "grid", """
            "or a function that returns a Tune searcher."
        )


def _engine_class(search: str) -> type[Engine]:
    check_name(search)
    module, name = _ENGINES[search]
    engine: type[Engine] = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return engine
