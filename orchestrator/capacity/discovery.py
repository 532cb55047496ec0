"""Where node types come from: a cluster's YAML, the live cluster, or this machine."""

import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import ray

from sweepfleet.orchestrator.capacity.cluster_file import ClusterFile, read_cluster_file
from sweepfleet.orchestrator.capacity.ray_internals import NodeReport, detect_resources, node_reports
from sweepfleet.orchestrator.capacity.requests import Node
from sweepfleet.orchestrator.capacity.shapes import THIS_MACHINE, UNKNOWN_TYPE, NodeType

_CONFIG_ON_HEAD = "~/ray_bootstrap_config.yaml"


def this_machine() -> NodeType:
    """What `ray.init()` would find here. It starts nothing."""
    size = detect_resources()
    # Ray counts every CPU, also those that taskset or a batch system keeps this process off.
    cpu = size.cpu
    if sys.platform == "linux" and (allowed := len(os.sched_getaffinity(0))) != os.cpu_count():
        cpu = min(cpu, allowed)
    return NodeType(THIS_MACHINE, cpu, size.gpu, _memory_of_this_machine(), maximum=1)


@cache
def _memory_of_this_machine() -> int:
    # Ray goes by what is free at the moment. A lane sized to one reading might not fit a Ray started with the next.
    return detect_resources().memory


def node_types(config: Path | None, *, live: bool) -> tuple[NodeType, ...]:
    """The kinds of node that can run trials.

    Args:
        config: The cluster's YAML, if the user named it.
        live: Whether to ask the cluster that this process has joined, too.
    """
    reports = node_reports() if live else ()
    file = _cluster_file(config, reports)
    unmatched = [Node(report.id, report.size, report.type_name) for report in reports]
    types = []
    for kind in file.types if file else ():
        nodes = [node for node in unmatched if node.is_of(kind)]
        unmatched = [node for node in unmatched if node not in nodes]
        memory = min((node.size.memory for node in nodes), default=kind.memory)
        if nodes or kind.autoscaled or not live:
            types.append(replace(kind, memory=memory, maximum=max(kind.maximum, len(nodes))))
    types = [kind for kind in (*types, *_types_of(unmatched)) if kind.cpu or kind.gpu]
    # Ray tells nobody the node types of its autoscaler, so what no live node fits may yet fit one to come.
    if live and not file and (not types or any(report.autoscaled for report in reports)):
        types.append(UNKNOWN_TYPE)
    return tuple(types)


def type_of(node: str, types: Sequence[NodeType]) -> NodeType | None:
    """Give a live node's own size, under the name that it has in `types` if it is of one of them."""
    found = [Node(report.id, report.size, report.type_name) for report in node_reports() if report.id == node]
    if not found:
        return None
    [own] = _types_of(found)
    return replace(own, name=next((kind.name for kind in types if found[0].is_of(kind)), own.name))


def has_resource(name: str, config: Path | None, *, live: bool) -> bool:
    """Whether the cluster has, or can start, a node with the custom resource `name`."""
    file = _cluster_file(config, node_reports() if live else ())
    return bool(file and name in file.resources) or (live and name in ray.cluster_resources())


def _cluster_file(config: Path | None, reports: Sequence[NodeReport]) -> ClusterFile | None:
    if config:
        return read_cluster_file(config)
    on_head = any(report.head and report.id == ray.get_runtime_context().get_node_id() for report in reports)
    launched_from = Path(_CONFIG_ON_HEAD).expanduser()
    return read_cluster_file(launched_from) if on_head and launched_from.is_file() else None


def _types_of(nodes: Sequence[Node]) -> list[NodeType]:
    """Make a type of each size. Like machines differ a little in memory, so it is compared in coarse steps."""
    alike: dict[tuple[float, float, int], list[Node]] = defaultdict(list)
    for node in nodes:
        alike[node.size.cpu, node.size.gpu, node.size.memory.bit_length()].append(node)
    return [
        NodeType(
            group[0].type_name or f"{cpu:g}-CPU node",
            cpu,
            gpu,
            min(node.size.memory for node in group),
            maximum=len(group),
        )
        for (cpu, gpu, _), group in sorted(alike.items())
    ]
