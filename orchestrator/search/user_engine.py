"""A Tune searcher of the user's own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ray.tune.search import Searcher

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.search.engine import Engine, ExhaustedError, SearchProgress
from sweepfleet.orchestrator.search.points import Observation, Point, Proposal, build, fingerprint
from sweepfleet.orchestrator.search.space import Space

_INSTEAD = 'Return one, or use search="random" or "grid" for Tune\'s basic variants.'


class UserEngine(Engine):
    """Passes a sweep's trials to and from the user's searcher, and brings it up to date after a resume."""

    def __init__(self, factory: Callable[[], Searcher], space: Space, metric: str, mode: str) -> None:
        super().__init__(space, mode, seed=0)
        self._metric = metric
        self._searcher = build("search", factory, Searcher, _INSTEAD)
        self.name = type(self._searcher).__name__
        with self._blamed():
            self.took_space = self._searcher.set_search_properties(metric, mode, dict(space.source))
        own_metric, own_mode = self._searcher.metric or metric, self._searcher.mode or mode
        if (own_metric, own_mode) != (metric, mode):
            raise SweepfleetError(
                f"{self.name} looks for the {own_mode} of {own_metric!r}, but the fleet for the {mode} of {metric!r}. "
                "Make them agree."
            )
        self._asked_as: dict[str, str] = {}
        self._earlier: dict[str, Observation | None] = {}
        self._awaited: dict[str, str] = {}

    def catch_up(self, finished: Sequence[Observation], unfinished: Sequence[Point]) -> bool:
        """Tell the searcher of the trials before a resume, and say whether it could be told."""
        self._earlier = {fingerprint(point): None for point in unfinished}
        self._earlier |= {fingerprint(each.point): each for each in finished}
        return all(self._add(each) for each in finished)

    def propose(self, trial_id: str, progress: SearchProgress) -> Proposal | None:
        asked_as = trial_id
        while True:
            with self._blamed():
                config: Any = self._searcher.suggest(asked_as)
            if config is None:
                return None
            if config == Searcher.FINISHED:
                raise ExhaustedError
            point = self.space.point(config)
            if (key := fingerprint(point)) not in self._earlier:
                self._asked_as[trial_id] = asked_as
                return Proposal(point, self.name)
            # A seeded searcher starts again from the top after a resume. What has run is answered, not run again.
            if (observation := self._earlier.pop(key)) is None:
                self._awaited[key] = asked_as
            else:
                self._answer(asked_as, observation)
            asked_as = f"{trial_id}-{len(self._earlier)}"

    def report(self, trial_id: str, result: dict[str, Any]) -> None:
        if trial_id in self._asked_as and self._metric in result:
            with self._blamed():
                self._searcher.on_trial_result(self._asked_as[trial_id], result)

    def complete(self, trial_id: str, observation: Observation) -> None:
        key = fingerprint(observation.point)
        if asked_as := self._asked_as.pop(trial_id, None) or self._awaited.pop(key, None):
            self._answer(asked_as, observation)
        else:
            self._earlier[key] = observation
            self._add(observation)

    def _answer(self, asked_as: str, observation: Observation) -> None:
        result = None if observation.score is None else {self._metric: observation.score}
        with self._blamed():
            self._searcher.on_trial_complete(asked_as, result=result, error=result is None)

    def _add(self, observation: Observation) -> bool:
        score = float("nan") if observation.score is None else observation.score
        try:
            self._searcher.add_evaluated_point(self.space.values(observation.point), score, observation.score is None)
        except Exception:  # Searchers decline in many ways: NotImplementedError, TypeError, RuntimeError.
            return False
        return True

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise SweepfleetError(f"The searcher {self.name} raised {error!r}. Mend it, or use another.") from error
