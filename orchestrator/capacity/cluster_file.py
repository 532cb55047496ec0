"""Node types from a cluster's YAML: the config of `ray up`, or a KubeRay manifest."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.orchestrator.capacity.shapes import UNKNOWN_MEMORY, NodeType

# Ray sets the rest aside for its object store.
_USABLE_MEMORY = 1 - 0.3
_DEFAULT_MAX_WORKERS = 2
_SUMMARY = "sweepfleet_node_types"
_KUBERNETES_UNITS = {"": 1, "m": 1e-3} | {
    unit: base**power
    for power, prefix in enumerate("KMGT", start=1)
    for unit, base in ((prefix.replace("K", "k"), 1000), (f"{prefix}i", 1024))
}


@dataclass(frozen=True)
class ClusterFile:
    """What a cluster's YAML says of its nodes."""

    types: tuple[NodeType, ...]
    """Every type that can have a node, even one that runs no trials."""
    resources: frozenset[str]
    """The names of the resources that any of them has."""


def read_cluster_file(path: Path) -> ClusterFile:
    try:
        documents = [document for document in yaml.safe_load_all(path.read_bytes()) if isinstance(document, dict)]
    except OSError as error:
        raise SweepfleetError(
            f"The cluster config {path} cannot be read: {error.strerror}. Mend cluster.config in sweepfleet.toml."
        ) from None
    except yaml.YAMLError as error:
        raise SweepfleetError(f"The cluster config {path} is not valid YAML. Mend it: {error}") from None

    for document in documents:
        if _SUMMARY in document:
            return ClusterFile(tuple(NodeType(**kind) for kind in document[_SUMMARY]), frozenset(document["resources"]))
        if "available_node_types" in document or document.get("kind") == "RayCluster":
            read = _launcher_types if "available_node_types" in document else _kuberay_types
            try:
                found = [(kind, resources) for kind, resources in read(document) if kind.maximum]
            except SweepfleetError as error:
                raise SweepfleetError(f"In the cluster config {path}, {error}") from None
            return ClusterFile(
                tuple(kind for kind, _ in found), frozenset(name for _, resources in found for name in resources)
            )
    raise SweepfleetError(
        f"The cluster config {path} has no available_node_types and is no KubeRay RayCluster. "
        "Set cluster.config to the YAML that the cluster was started from."
    )


def summarise_cluster_file(path: Path) -> bytes:
    """Give a file that reads the same, without the commands, accounts and keys that a config may hold."""
    file = read_cluster_file(path)
    summary = {_SUMMARY: [asdict(kind) for kind in file.types], "resources": sorted(file.resources)}
    return yaml.safe_dump(summary).encode()


def _launcher_types(config: Mapping[str, Any]) -> Iterator[tuple[NodeType, Mapping[str, Any]]]:
    cluster_maximum = int(_number(config.get("max_workers", _DEFAULT_MAX_WORKERS), "max_workers"))
    for name, entry in _section(config, "available_node_types").items():
        entry = _section({name: entry}, name)
        is_head = name == config.get("head_node_type")
        maximum = _number(entry.get("max_workers", 0 if is_head else cluster_maximum), f"max_workers of {name}")
        workers = min(int(maximum), cluster_maximum)
        if not workers and not is_head:
            continue
        declared = _section(entry, "resources")
        resources = _detected(name, _section(entry, "node_config").get("InstanceType"), declared) | declared
        kind = _node_type(
            name,
            resources,
            maximum=workers + is_head,
            autoscaled=workers > 0,
            cluster_maximum=None if is_head else cluster_maximum,
        )
        yield kind, resources


def _detected(name: str, instance: object, declared: Mapping[str, Any]) -> dict[str, Any]:
    """What Ray would learn from AWS of a type's resources."""
    if size := _aws_instances().get(str(instance)):
        cpu, gpu, mebibytes = size
        return {"CPU": cpu, "GPU": gpu, "memory": int(mebibytes * 2**20 * _USABLE_MEMORY)}
    if "CPU" in declared or "GPU" in declared:
        return {}
    cause = f'the unknown InstanceType "{instance}"' if instance else "no known size"
    hint = did_you_mean(str(instance), _aws_instances()) if instance else ""
    raise SweepfleetError(f"{name} has {cause}.{hint} To state its size, write resources: {{CPU: 16, GPU: 1}}.")


@cache
def _aws_instances() -> dict[str, tuple[int, ...]]:
    lines = files(__package__).joinpath("aws_instances.txt").read_text().splitlines()
    rows = (line.split() for line in lines if not line.startswith("#"))
    return {name: tuple(map(int, size)) for name, *size in rows}


def _kuberay_types(manifest: Mapping[str, Any]) -> Iterator[tuple[NodeType, Mapping[str, Any]]]:
    spec = _section(manifest, "spec")
    autoscaled = bool(spec.get("enableInTreeAutoscaling"))
    resources = _pod_resources("headgroup", _section(spec, "headGroupSpec"))
    yield _node_type("headgroup", resources, maximum=1), resources
    for entry in spec.get("workerGroupSpecs") or ():
        group = _section({"workerGroupSpecs": entry}, "workerGroupSpecs")
        name, key = str(group.get("groupName")), "maxReplicas" if autoscaled else "replicas"
        maximum = int(_number(group.get(key), f"{key} of {name}") * _number(group.get("numOfHosts", 1), "numOfHosts"))
        resources = _pod_resources(name, group)
        yield _node_type(name, resources, maximum=maximum, autoscaled=autoscaled), resources


def _pod_resources(name: str, group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's `resources` come before its rayStartParams, and those before its container's limits."""
    containers = _section(_section(group, "template"), "spec").get("containers")
    if not isinstance(containers, list) or not containers:
        raise SweepfleetError(f"{name} has no containers. Give it the one that runs Ray.")
    container = _section(_section({"containers": containers[0]}, "containers"), "resources")
    limits = _section(container, "requests") | _section(container, "limits")
    params = _section(group, "rayStartParams")
    gpu = next((amount for key, amount in limits.items() if key.endswith("gpu")), 0)
    amounts = {
        "CPU": params.get("num-cpus", limits.get("cpu")),
        "GPU": params.get("num-gpus", gpu),
        "memory": params.get("memory", limits.get("memory")),
    }
    if custom := params.get("resources"):
        try:
            # KubeRay takes JSON that is quoted once more, for the shell.
            amounts |= json.loads(str(custom).strip("'\"").replace("\\", ""))
        except (ValueError, TypeError):
            raise SweepfleetError(f"resources in rayStartParams of {name} is not a JSON object. Mend it.") from None
    amounts |= _section(group, "resources")
    if amounts["CPU"] is None:
        raise SweepfleetError(f"{name} has no known size. Give its container a cpu limit.")
    return {key: _quantity(amount, f"{key} of {name}") for key, amount in amounts.items() if amount is not None}


def _quantity(amount: object, what: str) -> float:
    """Read a Kubernetes quantity, rounded up as KubeRay does."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d+)?)([A-Za-z]*)", str(amount))
    if not match or match[2] not in _KUBERNETES_UNITS:
        raise SweepfleetError(f'{what} is {amount!r}. Write it like 4, "500m" or "16Gi".')
    return -(-float(match[1]) * _KUBERNETES_UNITS[match[2]] // 1)


def _node_type(name: str, resources: Mapping[str, Any], **counts: Any) -> NodeType:
    cpu, gpu = (_number(resources.get(key, 0), f"{key} of {name}") for key in ("CPU", "GPU"))
    memory = resources.get("memory", UNKNOWN_MEMORY)
    return NodeType(
        str(name), cpu, gpu, int(_number(memory, f"memory of {name}")), memory_stated="memory" in resources, **counts
    )


def _section(parent: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = parent.get(key) or {}
    if not isinstance(section, dict):
        raise SweepfleetError(f"{key} is {section!r}. Write it as keys and values.")
    return section


def _number(value: object, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < float("inf"):
        raise SweepfleetError(f"{what} is {value!r}. Set it to a number from 0 up.")
    return value
