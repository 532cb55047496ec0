"""In a runner: makes a real Tuner lease the lane's warm hosts where it would start actors.

Tune's controller keeps its own loop, searcher, scheduler, stop rules and callbacks. Only its actor manager is replaced.
"""

import functools
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import ray.tune.tune
from ray import tune
from ray.air.execution._internal.tracked_actor import TrackedActor
from ray.train._internal.session import _TrainingResult
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import config_parser
from ray.tune.experiment import trial as tune_trial
from ray.tune.impl.tuner_internal import TunerInternal
from ray.tune.result import TRIAL_INFO

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.overrides import attributes_set
from sweepfleet.orchestrator.lanes.tune_adapter import releases


def check() -> list[str]:
    """On a Ray that we have not tested, run a self-test, and refuse a Ray that fails it. Returns any warnings."""
    if releases.is_tested():
        return []
    from sweepfleet.orchestrator.lanes.tune_adapter import self_test

    if fault := self_test.fault():
        raise releases.unfit(fault)
    return [releases.untested()]


class LeasedTrial(Protocol):
    """It steps until Tune has had enough or it fails, and is then stopped."""

    def step(self) -> Future[Any]: ...
    def stepped(self, answer: Future[Any]) -> dict[str, Any] | Exception: ...
    def checkpoint(self) -> tuple[Path | None, dict[str, Any]]: ...
    def stop(self) -> Future[Any]: ...


class HostProvider(Protocol):
    def start(self, trial_id: str, arguments: dict[str, Any]) -> LeasedTrial: ...
    def stepping(self) -> None: ...
    def stopped(self, trial_id: str, answer: Future[Any]) -> None: ...
    def tick(self) -> None: ...
    def abort(self) -> None: ...


class LaneTrial(tune.Trainable):
    """What Tune registers. Its registry is per job and by name, so real trainables there would swap their data."""


@contextmanager
def leasing(provider: HostProvider) -> Iterator[None]:
    """Within this block, a Tuner of `LaneTrial` runs its trials on the provider's hosts."""

    class Controller(TuneController):
        def __init__(self, **arguments: Any) -> None:
            super().__init__(**arguments)
            self._actor_manager = _HostLeases(provider)  # type: ignore[assignment]
            self._class_cache = SimpleNamespace(get=lambda trainable: trainable)  # type: ignore[assignment]

        def step(self) -> None:
            try:
                super().step()  # type: ignore[no-untyped-call]
            except BaseException:
                # Tune now stops the running trials, which must not pass for finished ones.
                provider.abort()
                raise

        def checkpoint(self, force: bool = False, wait: bool = False) -> None:
            """A sweep goes on from the store, so Tune's snapshots would only cost time."""

        def _update_trial_queue(self, blocking: bool = False, timeout: int = 600) -> bool:
            # Blocking would sleep, while the host that the searcher waits for is freed only by this loop.
            return super()._update_trial_queue(blocking=False)

    def no_analysis(**_: Any) -> Any:
        return SimpleNamespace(trials=[])

    with (
        attributes_set(ray.tune.tune, TuneController=Controller, ExperimentAnalysis=no_analysis),
        # A Tuner pickles itself as it is made, to be restored from. Ours holds live hosts, and is never restored.
        attributes_set(TunerInternal, __getstate__=lambda _: {}),
        _quick_trials(),
    ):
        yield


@contextmanager
def _quick_trials() -> Iterator[None]:
    """Spare Tune some of its work on each new trial, for which a host waits."""
    # It would ask the head for the same stand-in three times a trial.
    lookups = {name: functools.cache(getattr(tune_trial, name)) for name in ("get_trainable_cls", "validate_trainable")}
    # It would write all of a trial's settings as a command line, pickling its functions, to parse this one back out.
    to_argv: Any = config_parser._to_argv
    with (
        attributes_set(tune_trial, **lookups),
        attributes_set(config_parser, _to_argv=lambda spec: to_argv({"max_failures": spec["max_failures"]})),
    ):
        yield


def original(error: BaseException) -> BaseException:
    """Tune wraps what a scheduler, a stop rule or a callback raises."""
    while isinstance(error, tune.TuneError) and (inner := error.__cause__ or error.__context__):
        error = inner
    return error


def folders_of(arguments: dict[str, Any]) -> list[Path]:
    """Give the folders that take a trial's checkpoints and its working files."""
    storage = arguments["storage"]
    return [Path(storage.trial_fs_path), Path(storage.trial_working_directory)]


class _HostLeases:
    """Stands in for Tune's RayActorManager."""

    # The controller asks each new actor for default metrics, which the first result brings anyway.
    _HANDLE = SimpleNamespace(get_auto_filled_metrics=SimpleNamespace(remote=lambda **_: None))

    def __init__(self, provider: HostProvider) -> None:
        self._provider = provider
        self._trials: dict[TrackedActor, tuple[str, LeasedTrial]] = {}
        self._due: deque[tuple[TrackedActor, Callable[[], None]]] = deque()
        self._calls: dict[Future[Any], tuple[TrackedActor, Callable[[Future[Any]], None]]] = {}
        self._added = 0

    num_pending_actors = num_actor_tasks = 0
    # Were this 0 while a host starts, the controller would warn of a lack of resources.
    num_live_actors = 1

    @property
    def num_total_actors(self) -> int:
        return len(self._trials)

    @property
    def _live_actors_to_ray_actors_resources(self) -> dict[TrackedActor, tuple[Any]]:
        return dict.fromkeys(self._trials, (self._HANDLE,))

    def get_live_actors_resources(self) -> dict[str, float]:
        return {}

    def is_actor_started(self, tracked_actor: TrackedActor) -> bool:
        return tracked_actor in self._trials

    def add_actor(self, kwargs: dict[str, Any], on_start: Any, on_stop: Any, **_: Any) -> TrackedActor:
        self._added += 1
        actor = TrackedActor(self._added, on_stop=on_stop)
        trial_id = kwargs["config"][TRIAL_INFO].trial_id
        self._trials[actor] = trial_id, self._provider.start(trial_id, kwargs)
        self._due.append((actor, lambda: on_start(actor)))
        return actor

    def schedule_actor_task(
        self, tracked_actor: TrackedActor, method_name: str, on_result: Any = None, on_error: Any = None, **_: Any
    ) -> None:
        actor, (trial_id, trial) = tracked_actor, self._trials[tracked_actor]

        def stepped(answer: Future[Any]) -> None:
            result = trial.stepped(answer)
            (on_error if isinstance(result, Exception) else on_result)(actor, result)

        def stopped(answer: Future[Any]) -> None:
            del self._trials[actor]
            self._provider.stopped(trial_id, answer)
            if actor._on_stop:
                actor._on_stop(actor)

        if method_name == "train":
            self._calls[trial.step()] = actor, stepped
            self._provider.stepping()
        elif method_name == "stop":
            self._calls[trial.stop()] = actor, stopped
        elif method_name == "save":
            folder, metrics = trial.checkpoint()
            saved = _TrainingResult(tune.Checkpoint.from_directory(folder) if folder else None, metrics)
            self._due.append((actor, lambda: on_result(actor, saved)))
        else:
            raise SweepfleetError(f'The scheduler asked a trial to "{method_name}", which a lane cannot do.')

    def clear_actor_task_futures(self, tracked_actor: TrackedActor) -> None:
        self._due = deque(entry for entry in self._due if entry[0] != tracked_actor)
        self._calls = {answer: call for answer, call in self._calls.items() if call[0] != tracked_actor}

    def remove_actor(self, tracked_actor: TrackedActor, **_: Any) -> bool:
        """The "stop" that was just scheduled ends the lease, and the provider sees to it that it returns."""
        return True

    def next(self, timeout: float) -> bool:
        if self._due:
            self._due.popleft()[1]()
            return True
        self._provider.tick()
        if not self._calls:
            time.sleep(0.002)
            return False
        wait(self._calls, timeout, FIRST_COMPLETED)
        if answer := next((each for each in self._calls if each.done()), None):
            self._calls.pop(answer)[1](answer)
        return answer is not None

    def cleanup(self) -> None:
        while self._calls:
            self.next(timeout=0.1)
