"""The cluster as one batch uses it: connected only when needed, checked first, with a place for pulls."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from sweepfleet.base.errors import CancelledError, SweepfleetError
from sweepfleet.base.units import format_duration
from sweepfleet.cache.sources import SourceError
from sweepfleet.orchestrator.capacity import NodeType, has_resource, node_types, this_machine, type_of
from sweepfleet.orchestrator.cluster import ray_session
from sweepfleet.orchestrator.cluster.preflight import Preflight
from sweepfleet.orchestrator.fleet.settings import Settings

PULL_RESOURCE = "pull"

_PULL_TRIES = 3

T = TypeVar("T")


class Cluster(ExitStack):
    """`witness` is a file in the store, which every node must be able to see."""

    def __init__(self, settings: Settings, witness: str, cancel: threading.Event) -> None:
        super().__init__()
        self._settings, self._cancel = settings, cancel
        self._preflight = Preflight(settings.open_store(), witness, settings.cluster.runtime_env, cancel)
        self._connected = self._pull_nodes = False
        self._connecting = threading.Lock()
        self._types: tuple[NodeType, ...] = ()
        self.is_embedded = ray_session.is_embedded(settings.cluster)

    def check_nodes(self, *nodes: str) -> None:
        """Raise unless these nodes, or else all, can work for the batch."""
        if not self.is_embedded:
            self._preflight.check(nodes) if nodes else self._preflight.check_all()

    def connect(self) -> None:
        with self._connecting:
            if self._connected:
                return
            self.enter_context(ray_session.connected(self._settings.cluster))
            self._connected = True
            # A folder of files is on this machine, and may be on no other.
            self._pull_nodes = self._settings.source.files is None and has_resource(
                PULL_RESOURCE, None if self.is_embedded else self._settings.cluster.config, live=True
            )

    def stay_connected(self, until: ExitStack) -> None:
        """Keep the connection for later batches."""
        until.enter_context(ray_session.connected(self._settings.cluster))

    def node_types(self) -> tuple[NodeType, ...]:
        if not self.is_embedded:
            self.connect()
        self._types = (this_machine(),) if self.is_embedded else node_types(self._settings.cluster.config, live=True)
        return self._types

    def type_of(self, node: str) -> NodeType | None:
        """Give None if the node has gone. Call `node_types` first."""
        return self._types[0] if self.is_embedded else type_of(node, self._types)

    def at_source(self, work: Callable[[threading.Event], T]) -> T:
        """Run `work` where the source is spoken to: on a node for pulls if the cluster has that type, or else here."""
        if not self._pull_nodes:
            return work(self._cancel)
        for _ in range(_PULL_TRIES):
            try:
                result: T = self._on_pull_node(work)
            except RayTaskError as error:
                raise error.cause from None
            except RayError as error:
                lost = error
            else:
                return result
        raise SourceError(f"The process that pulled this subset died {_PULL_TRIES} times: {lost}")

    def _on_pull_node(self, work: Callable[[threading.Event], Any]) -> Any:
        options: dict[str, Any] = {"num_cpus": 0, "resources": {PULL_RESOURCE: 1}, "max_retries": 0}
        if runtime_env := self._settings.cluster.runtime_env:
            options["runtime_env"] = runtime_env
        stream = ray.remote(_announced).options(**options).remote(work)
        self._next(stream, deadline=time.monotonic() + self._settings.limits.node_wait)
        return self._next(stream, deadline=None)

    def _next(self, stream: Any, deadline: float | None) -> Any:
        while not ray.wait([stream], timeout=0.2)[0]:
            if self._cancel.is_set():
                ray.cancel(stream)
                # The task needs a moment to abort its query, and would be killed if this job ended first.
                ray.wait([stream.completed()], timeout=5)
                raise CancelledError
            if deadline and time.monotonic() > deadline:
                ray.cancel(stream)
                raise SweepfleetError(
                    f'No node with the "{PULL_RESOURCE}" resource came within limits.node_wait, '
                    f"{format_duration(self._settings.limits.node_wait)}. See `ray status` and the autoscaler's log."
                )
        return ray.get(next(stream))


def _announced(work: Callable[[threading.Event], T]) -> Iterator[T | None]:
    """Say that the task has a node, then give the result. Ray cancels a task by a KeyboardInterrupt."""
    yield None
    cancel = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        try:
            running = thread.submit(work, cancel)
            while not running.done():
                time.sleep(0.02)
        finally:
            cancel.set()
    yield running.result()
