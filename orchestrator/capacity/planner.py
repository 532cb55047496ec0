"""How many lanes of one shape a cluster holds, and why no more."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sweepfleet.base.units import counted, format_size
from sweepfleet.orchestrator.capacity.room import Footprint
from sweepfleet.orchestrator.capacity.shapes import UNKNOWN_MEMORY, Amount, LaneShape, NodeType


@dataclass(frozen=True)
class Plan:
    """The ceiling that the cluster and the limits allow, however few subsets there are."""

    concurrent_sweeps: int
    concurrent_trials: int
    nodes: int
    explanation: list[str]
    lanes: dict[NodeType, int]
    """How many of the sweeps run on nodes of each known type."""


def plan(shape: LaneShape, types: Sequence[NodeType], *, max_sweeps: int | None, max_nodes: int | None) -> Plan:
    """Work out how many sweeps of `shape` run at once."""
    per_node = {kind: kind.room().count(shape.footprint) for kind in types if kind.known}
    unlimited, within_nodes = (sum(_fill(per_node, None, most)[0].values()) for most in (None, max_nodes))
    by_type, nodes = _fill(per_node, max_sweeps, max_nodes)
    sweeps = sum(by_type.values())

    lines = [_describe_lane(shape), *(_describe_node(shape, kind, lanes) for kind, lanes in per_node.items())]
    if not all(kind.known for kind in types):
        sweeps, nodes = max(sweeps, 1), max(nodes, 1)
        lines.append(
            "The autoscaler may add nodes whose types are unknown, so more may run, and they are asked for one at a "
            "time. Set cluster.config in sweepfleet.toml to the cluster's YAML."
        )
    if sweeps < within_nodes:
        limit = f"limits.sweeps = {max_sweeps} is the limit; there is room for {within_nodes:,}"
    elif sweeps < unlimited:
        limit = f"limits.nodes = {max_nodes} is the limit; the cluster has room for {counted(unlimited, 'sweep')}"
    else:
        limit = "The cluster's size is the limit"
    trials = sweeps * shape.parallel_trials
    lines.append(
        f"At most {counted(sweeps, 'sweep')} and {counted(trials, 'trial')} run at once, "
        f"on {counted(nodes, 'node')}. {limit}."
    )
    return Plan(sweeps, trials, nodes, lines, by_type)


def describe(amount: Amount) -> str:
    """Give "8 CPUs, 0.5 GPUs and 2 GB"."""
    parts = [counted(count, noun) for count, noun in ((amount.cpu, "CPU"), (amount.gpu, "GPU")) if count > 0]
    if 0 < amount.memory < UNKNOWN_MEMORY:
        parts.append(format_size(amount.memory))
    return _listed(parts)


def _listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))


def _fill(
    per_node: dict[NodeType, int], max_sweeps: int | None, max_nodes: int | None
) -> tuple[dict[NodeType, int], int]:
    """Count the sweeps by type, and the nodes, taking the roomiest nodes first."""
    by_type: dict[NodeType, int] = {}
    sweeps = nodes = started = 0
    for kind, lanes in sorted(per_node.items(), key=lambda item: -item[1]):
        if not lanes:
            continue
        bounds = [kind.maximum]
        if max_nodes is not None:
            bounds.append(max_nodes - nodes)
        if kind.cluster_maximum is not None:
            bounds.append(kind.cluster_maximum - started)
        if max_sweeps is not None:
            bounds.append(math.ceil((max_sweeps - sweeps) / lanes))
        count = max(0, min(bounds))
        by_type[kind] = count * lanes if max_sweeps is None else min(count * lanes, max_sweeps - sweeps)
        sweeps += by_type[kind]
        nodes += count
        started += count if kind.autoscaled else 0
    return by_type, nodes


def _describe_lane(shape: LaneShape) -> str:
    trial = describe(shape.trial)
    if shape.workers_per_trial:
        trial = f"{counted(shape.workers_per_trial, 'Train worker')} of {trial} each"
    if shape.actors:
        actors = Amount(sum(a.cpu for a in shape.actors), sum(a.gpu for a in shape.actors))
        trial += f", plus {describe(actors) or 'no CPU'} for {counted(len(shape.actors), 'actor')}"
    return (
        f"A trial gets {trial}. A sweep runs {counted(shape.parallel_trials, 'trial')} at once, so its lane holds "
        f"{describe(shape.total)}, of which {format_size(shape.shared_memory)} is for its runner and its data."
    )


def _describe_node(shape: LaneShape, kind: NodeType, lanes: int) -> str:
    need, room = shape.footprint, kind.room()
    alone = {
        "CPUs": Footprint(need.cpu, (), 0),
        "GPUs": Footprint(0, need.shares, 0),
        "memory": Footprint(0, (), need.memory),
    }
    scarce = _listed([name for name, part in alone.items() if any(part) and room.count(part) == lanes])
    node = f"{kind.name} ({describe(kind.size)}; up to {counted(kind.maximum, 'node')})"
    if not lanes:
        return f"{node} holds no lane, for lack of {scarce}."
    line = f"{node} holds {counted(lanes, 'lane')} a node, limited by its {scarce}."
    gpus_in_use = shape.copies * shape.trial.gpu + shape.parallel_trials * sum(actor.gpu for actor in shape.actors)
    # Thirds and sixths leave a few ten-thousandths, which are not worth a word.
    idle = Amount(round(kind.cpu - lanes * shape.total.cpu, 2), round(kind.gpu - lanes * gpus_in_use, 2))
    if describe(idle):
        line += f" {describe(idle)} would lie idle on each."
    if idle.gpu >= shape.trial.gpu > 0 and "GPUs" in scarce and shape.copies == 1 and shape.trial.gpu < 1:
        line += f" A share cannot span two devices, so each runs {int(1 / shape.trial.gpu + 1e-9)}."
    if scarce == "memory":
        line += " If trials need less memory, say so with memory= in Resources, or raise parallel_trials."
    return line
