"""Checks that a node can work for this batch: the same sweepfleet, and the same store."""

import importlib.metadata
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sweepfleet.base.errors import CancelledError, SweepfleetError
from sweepfleet.cache.store import Store, is_url
from sweepfleet.orchestrator.cluster.runtime_secrets import redacted


@dataclass(frozen=True)
class NodeSurvey:
    """What one node answered. `version` is that of its sweepfleet."""

    node: str
    store: str
    version: str | None
    sees_store: bool
    store_fault: str | None

    def require_same_version(self) -> None:
        if self.version != (own := importlib.metadata.version("sweepfleet")):
            raise SweepfleetError(
                f"sweepfleet is {own} here, and {self.version or 'not installed'} on {node_name(self.node)}. "
                "Install the same version on every node."
            )

    def require_store(self) -> None:
        if not self.sees_store:
            raise unshared(self.store, node_name(self.node), self.store_fault)


class Preflight:
    """Ray itself refuses a driver or a node with another Python or Ray. `witness` is a file in the batch's store."""

    def __init__(self, store: Store, witness: str, runtime_env: dict[str, Any], cancel: threading.Event) -> None:
        self._store, self._witness, self._runtime_env, self._cancel = store, witness, runtime_env, cancel
        self._passed: set[str] = set()

    def check_all(self) -> None:
        self.check(node["NodeID"] for node in ray.nodes() if node["Alive"])

    def check(self, nodes: Iterable[str]) -> None:
        for survey in self.survey(set(nodes) - self._passed):
            survey.require_same_version()
            survey.require_store()
            self._passed.add(survey.node)

    def survey(self, nodes: Iterable[str], *, write: bool = False) -> Iterator[NodeSurvey]:
        """Ask the nodes, leaving out any that has died. With `write`, each also writes over the witness."""
        url, witness, patience = self._store.url, self._witness, min(self._store.patience, 10)

        # Nested, so that it travels by value and runs on a node that lacks sweepfleet.
        def probe() -> tuple[str | None, bool, str | None]:
            import importlib.metadata

            try:
                version = importlib.metadata.version("sweepfleet")
                from sweepfleet.cache.store import Store, StoreError
            except ImportError:
                return None, False, None
            try:
                store = Store(url, patience=patience)
                if (found := store.exists(witness)) and write:
                    store.replace(witness, b"1")
            except StoreError as error:
                return version, False, str(error)
            return version, found, None

        task = ray.remote(num_cpus=0, max_retries=0, runtime_env=self._runtime_env)(probe)
        answers = {
            node: task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()
            for node in nodes
        }
        for node, answer in answers.items():
            # Installing a runtime environment can take minutes.
            while not ray.wait([answer], timeout=0.2)[0]:
                if self._cancel.is_set():
                    raise CancelledError
            try:
                version, sees_store, store_fault = ray.get(answer)
            except (RuntimeEnvSetupError, RayTaskError) as error:
                said = redacted(str(error), self._runtime_env)
                raise SweepfleetError(
                    f"cluster.runtime_env, or the image, fails on {node_name(node)}: {said}"
                ) from None
            except RayError:
                # The node has died, and gets no work anyway.
                continue
            yield NodeSurvey(node, url, version, sees_store, store_fault)


def unshared(store: str, machine: str, fault: str | None) -> SweepfleetError:
    """The error for a machine that does not find a file which has just been written to the store."""
    found = fault or "A file that was just written is not there."
    if is_url(store):
        return SweepfleetError(
            f"The store {store} is not reached from {machine}. {found} "
            "Give every node the same endpoint, and the right to read and write there."
        )
    return SweepfleetError(
        f"The store {store} is a folder that is not shared with {machine}. {found} "
        "Mount it on every node at that path, or set `store` to an s3:// URL."
    )


def node_name(node: str) -> str:
    address = next((each["NodeManagerAddress"] for each in ray.nodes() if each["NodeID"] == node), "gone")
    return f"node {node[:8]} ({address})"
