"""Tries the fleet on one node of each type that could hold its lanes."""

import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from sweepfleet.base.errors import CancelledError, SweepfleetError
from sweepfleet.cache.node_cache import node_folder
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.capacity import LaneShape, NodeType, lane_for
from sweepfleet.orchestrator.capacity.ray_internals import NodeReport, node_reports
from sweepfleet.orchestrator.capacity.requests import Node
from sweepfleet.orchestrator.capacity.reservation import remove_group
from sweepfleet.orchestrator.checks.checklist import LINE_SECONDS, Checklist, Diagnosis, Line
from sweepfleet.orchestrator.checks.store import impatient_store
from sweepfleet.orchestrator.cluster import ray_session
from sweepfleet.orchestrator.cluster.preflight import Preflight, node_name
from sweepfleet.orchestrator.fleet.project import user_traceback
from sweepfleet.orchestrator.fleet.settings import Settings
from sweepfleet.orchestrator.lanes import shipping

SLOW_NODE = Diagnosis(
    "fault", "A node did not finish a small task within {limit}. See `ray status`, and that node's logs."
)

_NO_NODE = Diagnosis(
    "fault",
    "No node came within limits.node_wait, {limit}. See `ray status` and the autoscaler's log, for a quota, a lack of "
    "spot capacity or a set-up command that failed.",
)


@dataclass(frozen=True)
class Shipment:
    """All of the user's code that a lane is sent."""

    code: shipping.Code
    payload: bytes

    @classmethod
    def of(cls, spec: BatchSpec) -> "Shipment":
        fleet, project, here = spec.fleet, spec.project, ray_session.is_embedded(spec.settings.cluster)
        functions = (fleet.train, fleet.prepare, fleet.evaluate, fleet.promote, fleet.predict, fleet.fallback)
        parts = (*functions, fleet.space, fleet.search, fleet.scheduler, fleet.stop, fleet.callbacks)
        code = shipping.Code.of(project, spec.identity.sources, same_machine=here)
        return cls(code, shipping.dump(parts, project, "The fleet's code"))


def seconds_for_a_task(settings: Settings) -> float:
    """A node first installs what the runtime environment asks for, which can take minutes."""
    installs = settings.cluster.runtime_env.keys() - {"env_vars"}
    return max(settings.limits.node_wait if installs else 0, 2 * LINE_SECONDS)


def check_nodes(checklist: Checklist, spec: BatchSpec, types: Sequence[NodeType], witness: str) -> None:
    """The types take turns, since the autoscaler would put the requests for two of them on one large node."""
    shape, shipment = lane_for(spec.fleet.resources, types, data_bytes=0), Shipment.of(spec)
    suitable = [kind for kind in types if kind.room().count(shape.footprint)]
    names = [kind.name for kind in suitable]
    for place, kind in enumerate(suitable):
        # The types of a cluster without a config are named after their CPUs, and may differ in something else.
        twin = f" ({names[: place + 1].count(kind.name)})" if names.count(kind.name) > 1 else ""
        with ExitStack() as holding:
            _SampleNode(spec.settings, kind, shape, holding).check(checklist, kind.name + twin, shipment, witness)


class _SampleNode:
    """A live node of one type, or else a new one, which `holding` keeps from the autoscaler."""

    def __init__(self, settings: Settings, kind: NodeType, shape: LaneShape, holding: ExitStack) -> None:
        self._settings, self._kind, self._shape, self._holding = settings, kind, shape, holding
        self._gpu = min(1, max(each.gpu for each in (shape.trial, *shape.actors)))
        self._gpu_is_free = True

    def check(self, checklist: Checklist, name: str, shipment: Shipment, witness: str) -> None:
        start, version, store, imports, cuda = (
            Line("nodes", f"{name}: {check}") for check in ("start", "versions", "store", "import", "CUDA")
        )

        def attempt(line: Line, probe: Callable[[threading.Event], str | Diagnosis], need: Line) -> None:
            checklist.attempt(
                line, probe, needs=[need], seconds=seconds_for_a_task(self._settings), if_silent=SLOW_NODE
            )

        checklist.attempt(start, self._start, seconds=self._settings.limits.node_wait, if_silent=_NO_NODE)
        attempt(version, lambda cancel: self._same_version(witness, cancel), start)
        attempt(store, lambda _: self._sees_store(), version)
        attempt(imports, lambda cancel: self._imports(shipment, cancel), version)
        if self._gpu:
            attempt(cuda, self._cuda, version)

    def _start(self, cancel: threading.Event) -> str | Diagnosis:
        live = node_reports()
        if own := [report for report in live if self._is_of_kind(report) and not report.draining]:
            chosen = min(own, key=lambda report: report.used.gpu)
            self._id, self._gpu_is_free = chosen.id, chosen.size.gpu - chosen.used.gpu >= 1
            self._strategy: Any = NodeAffinitySchedulingStrategy(chosen.id, soft=False)
            return f"One is up already: {node_name(self._id)}."
        elsewhere = {"ray.io/node-id": f"!in({','.join(report.id for report in live)})"}
        group = placement_group([self._shape.placeholder_for(self._kind).as_ray()], bundle_label_selector=[elsewhere])
        self._holding.callback(remove_group, group)
        while (status := placement_group_table(group))["state"] != "CREATED":
            if cancel.wait(0.2):
                raise CancelledError
        self._id, self._strategy = status["bundles_to_node_id"][0], PlacementGroupSchedulingStrategy(group, 0)
        came = next((report for report in node_reports() if report.id == self._id), None)
        if came and came.type_name and self._kind.known and not self._is_of_kind(came):
            return Diagnosis("warning", f"The autoscaler chose {came.type_name} for this size, so that is tried here.")
        return f"The autoscaler started {node_name(self._id)}."

    def _is_of_kind(self, report: NodeReport) -> bool:
        return Node(report.id, report.size, report.type_name).is_of(self._kind)

    def _same_version(self, witness: str, cancel: threading.Event) -> str:
        preflight = Preflight(impatient_store(self._settings), witness, self._settings.cluster.runtime_env, cancel)
        if (survey := next(preflight.survey([self._id], write=True), None)) is None:
            raise SweepfleetError("The node has died. See the autoscaler's log, and check again.")
        self._survey = survey
        survey.require_same_version()
        return "It has the same Python, Ray and sweepfleet."

    def _sees_store(self) -> str:
        self._survey.require_store()
        return "It found a new file, and wrote to it."

    def _imports(self, shipment: Shipment, cancel: threading.Event) -> Diagnosis:
        return self._run(_load, (shipment, self._settings.cluster.node_dir), {}, cancel)

    def _cuda(self, cancel: threading.Event) -> Diagnosis:
        if not self._gpu_is_free:
            return Diagnosis("warning", "Its GPUs are in use, so none was tried. Check again when one is free.")
        return self._run(_multiply_on_gpu, (), {"num_gpus": self._gpu}, cancel)

    def _run(
        self,
        task: Callable[..., Diagnosis],
        arguments: tuple[Any, ...],
        needs: Mapping[str, float],
        cancel: threading.Event,
    ) -> Diagnosis:
        options: dict[str, Any] = {"runtime_env": self._settings.cluster.runtime_env, **needs}
        remote = ray.remote(num_cpus=0, max_retries=0, max_calls=1, scheduling_strategy=self._strategy, **options)(task)
        answer = remote.remote(*arguments)
        while not ray.wait([answer], timeout=0.2)[0]:
            if cancel.is_set():
                ray.cancel(answer, force=True)
                raise CancelledError
        verdict: Diagnosis = ray.get(answer)
        return verdict


def _load(shipment: Shipment, node_dir: Path | None) -> Diagnosis:
    try:
        with tempfile.TemporaryDirectory(dir=node_folder(node_dir)) as folder:
            code = shipment.code.deliver(Path(folder))
            code.install()
            code.load(shipment.payload)
    except SweepfleetError as error:
        return Diagnosis("fault", str(error))
    except (Exception, SystemExit) as error:
        return Diagnosis(
            "fault",
            f"The fleet cannot be imported there: {user_traceback(error).strip().splitlines()[-1]}. "
            "Install what it needs in the node's image, or list it in cluster.runtime_env.",
        )
    return Diagnosis("ok", "The fleet's code loads there.")


def _multiply_on_gpu() -> Diagnosis:
    """`torch.cuda.is_available()` hides the cause, and is true for a card that this torch has no kernels for."""
    try:
        import torch

        ones = torch.ones(64, 64, device="cuda")
        (ones @ ones).sum().item()
    except Exception as error:
        return Diagnosis(
            "fault",
            f"Torch cannot use the GPU: {str(error).strip().partition(chr(10))[0].rstrip('.')}. "
            "Give the node a CUDA build of torch, and an NVIDIA driver that is new enough for it.",
        )
    return Diagnosis("ok", f"Torch {torch.__version__} multiplied two matrices on {torch.cuda.get_device_name()}.")
