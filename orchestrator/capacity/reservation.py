"""A lane's placement group."""

import time
from collections.abc import Mapping, Set
from functools import lru_cache
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from sweepfleet.orchestrator.capacity.ray_internals import groups_of_dead_actors, node_reports
from sweepfleet.orchestrator.capacity.requests import LanePermit
from sweepfleet.orchestrator.capacity.shapes import UNKNOWN_TYPE, LaneShape

_NODE_LABEL = "ray.io/node-id"
_PREFIX = "sweepfleet"
_NEW = "new"
_SWAP_SECONDS = 15.0
_LOOK_EVERY = 0.5
_STAY_SECONDS = 4 * _LOOK_EVERY
_SETTLE_SECONDS = 2.0


class Reservation:
    """Holds a lane's slice of a node. It belongs to the calling job, and ends with it. Nothing here waits for a node.

    A lane on a new node begins as a placeholder: a group as large as a node, barred from the nodes that exist. The
    autoscaler would pack the lanes' own groups onto fewer nodes than were granted, and would start none for a GPU
    share that fits the sum of what is free but no single device. Once it lands, the lane's own group replaces it.

    A placeholder stays a moment where it has landed, so that the others bar that node while it is full. Were it empty,
    Ray would be placing one of them there just as that one is removed: see `remove_group`.
    """

    def __init__(self, permit: LanePermit) -> None:
        self._permit = permit
        self._avoid = set(permit.avoid)
        self._node: str | None = None
        self._target: str | None = None
        self._landed_at: float | None = None
        self._released = False
        self._groups_made = 0
        self._ask_for(permit.node)

    def node(self) -> str | None:
        """The lane's node, once its group is placed. Poll it: a lane on a new node advances only here."""
        if self._node or self._released:
            return self._node
        if self._target is None:
            self._poll_placeholder()
        elif placement_group_table(self._group)["state"] == "CREATED":
            self._node = self._target
        elif self._permit.node is None and time.monotonic() - self._asked > _SWAP_SECONDS:
            # An outside job slipped in as the placeholder left.
            self._placeholder_again({self._target})
        return self._node

    def for_host(self, index: int) -> dict[str, Any]:
        """Ray's options for the host of the lane's `index`th parallel trial."""
        shape = self._permit.shape
        if shape.workers_per_trial:
            return self.for_runner()
        strategy = PlacementGroupSchedulingStrategy(self._group, 0 if shape.actors else index, True)
        return {"num_cpus": shape.trial.cpu, "num_gpus": shape.trial.gpu, "scheduling_strategy": strategy}

    def for_runner(self) -> dict[str, Any]:
        """Ray's options for the lane's runner."""
        return {"num_cpus": 0, "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, 0, False)}

    def release(self) -> None:
        """Remove the group, and with it every actor in it."""
        if not self._released and ray.is_initialized():
            remove_group(self._group)
        self._released = True

    def _poll_placeholder(self) -> None:
        taken = _nodes_with_groups(int(time.monotonic() / _LOOK_EVERY)) - self._avoid
        placeholder = self._group
        status = placement_group_table(placeholder)
        if status["state"] == "PENDING" and taken:
            # Else each waiting placeholder would land there in turn as the first leaves, and keep its lane out.
            self._placeholder_again(taken)
        elif status["state"] == "CREATED":
            self._landed_at = self._landed_at or time.monotonic()
            if time.monotonic() - self._landed_at < _STAY_SECONDS:
                return
            landed = status["bundles_to_node_id"][0]
            # A node can look empty and not be: just after a placeholder has left it, or between Train's trials.
            if any(node == landed for node, _ in _open_lanes()):
                self._placeholder_again({landed})
            else:
                self._ask_for(landed)
                remove_group(placeholder)

    def _placeholder_again(self, taken: Set[str]) -> None:
        remove_group(self._group)
        self._avoid |= taken
        self._ask_for(None)

    def _ask_for(self, node: str | None) -> None:
        shape = self._permit.shape
        if node:
            bundles = (shape.held_in_ray,) if shape.workers_per_trial else shape.bundles
            selector = {_NODE_LABEL: node}
        else:
            bundles = (shape.placeholder_for(self._permit.node_type or UNKNOWN_TYPE),)
            selector = {_NODE_LABEL: f"!in({','.join(sorted(self._avoid))})"} if self._avoid else {}
        self._groups_made += 1
        self._group: PlacementGroup = placement_group(
            [bundle.as_ray() for bundle in bundles],
            strategy="STRICT_PACK",
            name=f"{_PREFIX}/{node or _NEW}/{self._permit.id}/{self._groups_made}",
            bundle_label_selector=[selector] * len(bundles),
        )
        self._target, self._asked, self._landed_at = node, time.monotonic(), None


def train_placement(shape: LaneShape, node: str) -> dict[str, Any]:
    """The arguments of `ray.train.ScalingConfig` that put a trial's Train workers on its lane's node."""
    return {
        "num_workers": shape.workers_per_trial or 1,
        "use_gpu": shape.trial.gpu > 0,
        "resources_per_worker": {"CPU": shape.trial.cpu} | ({"GPU": shape.trial.gpu} if shape.trial.gpu else {}),
        "label_selector": {_NODE_LABEL: node},
    }


def open_lane_ids() -> frozenset[str]:
    """The lanes of all batches that have a group, placed or not."""
    return frozenset(lane for _, lane in _open_lanes())


def remove_group(group: PlacementGroup) -> None:
    """Let Ray finish placing the group first. One that is removed midway can hold its room until the node ends."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    while _is_being_placed(placement_group_table(group)) and time.monotonic() < deadline:
        time.sleep(0.005)
    remove_placement_group(group)


def remove_groups_of_killed_trials() -> None:
    """Ray Train removes the group of a killed trial's workers only on a Ray that has a dashboard."""
    for group in groups_of_dead_actors():
        remove_group(group)


def _is_being_placed(status: Mapping[str, Any]) -> bool:
    return status["state"] == "PREPARED" or status["stats"]["scheduling_state"] in ("QUEUED", "SCHEDULING_STARTED")


def _open_lanes() -> list[tuple[str, str]]:
    names = (group["name"].split("/") for group in placement_group_table().values() if group["state"] != "REMOVED")
    return [(parts[1], parts[2]) for parts in names if len(parts) == 4 and parts[0] == _PREFIX]


@lru_cache(maxsize=1)
def _nodes_with_groups(_period: int) -> frozenset[str]:
    """Read once in each period, for all the placeholders of this process."""
    return frozenset(report.id for report in node_reports() if report.groups)
