"""The one actor per cluster that answers requests, and a batch's line to it. An embedded Ray needs no actor."""

import contextlib
import logging
import threading
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import lru_cache
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, GetTimeoutError, RayActorError, RayError, RuntimeEnvSetupError

from sweepfleet.orchestrator.capacity.dispatcher_state import DispatcherState
from sweepfleet.orchestrator.capacity.ray_internals import HEAD_RESOURCE, node_reports
from sweepfleet.orchestrator.capacity.requests import Grant, HeldLane, LanePermit, LaneRequest
from sweepfleet.orchestrator.capacity.reservation import open_lane_ids

NAME = "dispatcher"
NAMESPACE = "sweepfleet"
_OBSERVE_EVERY = 0.5
_PATIENCE = 1.0

logger = logging.getLogger(__name__)


class Dispatcher:
    """Keeps its state up to date with the cluster, and ends once no batch has used it for `linger` seconds."""

    def __init__(self, linger: float) -> None:
        self._lock = threading.Lock()
        self._state = DispatcherState(time.monotonic(), open_lane_ids())
        self._observe()
        self._last_used = time.monotonic()
        itself = ray.get_runtime_context().current_actor
        threading.Thread(target=self._watch, args=(itself, linger), daemon=True).start()

    def restate(self, request: LaneRequest) -> Grant:
        with self._lock:
            # A lane can land on a new node between two looks, and the cap must count that node at once.
            if not self._state.has_seen(lane.node for lane in request.held if lane.node):
                self._observe()
            self._last_used = time.monotonic()
            return self._state.restate(request, self._last_used)

    def leave(self, batch: str) -> None:
        with self._lock:
            self._state.leave(batch, time.monotonic())

    def _observe(self) -> None:
        self._state.observe(node_reports(), time.monotonic())

    def _watch(self, itself: Any, linger: float) -> None:
        try:
            while not (self._state.is_empty() and time.monotonic() - self._last_used > linger):
                time.sleep(_OBSERVE_EVERY)
                with self._lock:
                    self._observe()
        except Exception:
            # A blind dispatcher would grant by a stale view for ever, while a dead one is rebuilt.
            logger.exception("The dispatcher lost sight of the cluster.")
        ray.kill(itself)


class DispatcherLine(ABC):
    """One batch's line to a dispatcher."""

    def __init__(self) -> None:
        self._batch: str | None = None
        self._permits: dict[str, LanePermit] = {}

    def restate(self, request: LaneRequest) -> Grant:
        """Tell the dispatcher all that the batch holds and wants. If it does not answer soon, nothing is granted."""
        self._batch = request.batch
        self._permits = {lane.id: self._permits[lane.id] for lane in request.held if lane.id in self._permits}
        grant = self._ask(replace(request, held=tuple(self._complete(lane) for lane in request.held)))
        self._permits.update((permit.id, permit) for permit in grant.open)
        return grant

    def leave(self) -> None:
        """Give the batch's share back now, and not when its silence is noticed."""
        if self._batch is not None and ray.is_initialized():
            self._leave(self._batch)
        self._batch = None

    def _complete(self, lane: HeldLane) -> HeldLane:
        """Add what the lane's permit said, which a rebuilt dispatcher would not know."""
        if (permit := self._permits.get(lane.id)) is None:
            return lane
        return replace(lane, node=lane.node or permit.node, devices=permit.devices, node_type=permit.node_type)

    @abstractmethod
    def _ask(self, request: LaneRequest) -> Grant: ...

    @abstractmethod
    def _leave(self, batch: str) -> None: ...


class DispatcherClient(DispatcherLine):
    """A line to the cluster's actor, which it starts if there is none."""

    def __init__(self, *, linger: float = 60.0) -> None:
        super().__init__()
        self._linger = linger
        self._unanswered: Any = None
        self._trouble = "the dispatcher is starting"
        self._actor = self._find_or_start()

    def _ask(self, request: LaneRequest) -> Grant:
        try:
            if self._unanswered is not None:
                # Its answer is stale, and the next request undoes it. Waiting for it keeps calls from piling up.
                ray.get(self._unanswered, timeout=_PATIENCE)
            self._unanswered = self._actor.restate.remote(request)
            grant: Grant = ray.get(self._unanswered, timeout=_PATIENCE)
        except GetTimeoutError:
            return Grant(reason=self._trouble)
        except (RayActorError, ActorUnschedulableError, RuntimeEnvSetupError) as error:
            self._unanswered = None
            self._trouble = f"the dispatcher is restarting ({str(error).strip().splitlines()[-1]})"
            # Ray raises this if another batch's new dispatcher dies between being named and being looked up.
            with contextlib.suppress(ValueError):
                self._actor = self._find_or_start()
            return Grant(reason=self._trouble)
        self._unanswered = None
        self._trouble = "the dispatcher is slow to answer"
        return grant

    def _leave(self, batch: str) -> None:
        with contextlib.suppress(RayError):
            ray.get(self._actor.leave.remote(batch), timeout=_PATIENCE)

    def _find_or_start(self) -> Any:
        options = {
            "name": NAME,
            "namespace": NAMESPACE,
            "get_if_exists": True,
            "lifetime": "detached",
            "num_cpus": 0,
            "resources": {HEAD_RESOURCE: 0.001},
            "scheduling_strategy": "DEFAULT",
        }
        return ray.remote(Dispatcher).options(**options).remote(self._linger)


class LocalDispatcher(DispatcherLine):
    """For a Ray that only this process uses. Its batches share one state, and wait for no actor to start."""

    _lock = threading.Lock()

    def __init__(self) -> None:
        super().__init__()
        with self._lock:
            self._state = _state_of_node(ray.get_runtime_context().get_node_id())

    def _ask(self, request: LaneRequest) -> Grant:
        with self._lock:
            self._state.observe(node_reports(), time.monotonic())
            return self._state.restate(request, time.monotonic())

    def _leave(self, batch: str) -> None:
        with self._lock:
            self._state.leave(batch, time.monotonic())


@lru_cache(maxsize=1)
def _state_of_node(_node: str) -> DispatcherState:
    """Each Ray that this process starts has a node with a new id."""
    return DispatcherState(time.monotonic())
