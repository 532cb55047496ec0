"""On one machine: imports what the lanes need while the batch pulls its first rows and Ray starts."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from sweepfleet.orchestrator import lanes
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.capacity import LaneShape
from sweepfleet.orchestrator.capacity.ray_internals import can_fork_workers
from sweepfleet.orchestrator.cluster import ray_session
from sweepfleet.orchestrator.cluster.fork_server import Template, serving
from sweepfleet.orchestrator.fleet.identity import libraries_of
from sweepfleet.orchestrator.lanes.environment import (
    FORK_SERVER,
    HOST_FORK_SERVER,
    RUNNER_ENVIRONMENT,
    host_environment,
)
from sweepfleet.orchestrator.lanes.messages import LaneConfig
from sweepfleet.orchestrator.lanes.shipping import python_path
from sweepfleet.orchestrator.lanes.watchdog import MARK

# These are slow to import, and are known to work in a process that is forked afterwards. A host imports the rest.
_SAFE_TO_FORK = {"lightgbm", "scipy", "sklearn", "statsmodels", "torch"}


@contextmanager
def importing_early(config: LaneConfig, spec: BatchSpec, shape: LaneShape) -> Iterator[LaneConfig]:
    """Give a config whose lanes are forked from processes that have their libraries already."""
    # A runtime environment may change what an import gives.
    if config.runtime_env or not (ray_session.is_embedded(spec.settings.cluster) and can_fork_workers()):
        yield config
        return
    ours = [each.name for each in pkgutil.iter_modules(lanes.__path__, f"{lanes.__name__}.")]
    # CUDA does not survive a fork, and torch may touch it as it is imported.
    libraries = [] if shape.total.gpu else _libraries(spec)
    templates = [
        Template(ours, RUNNER_ENVIRONMENT),
        Template(libraries, host_environment(shape), once_for=MARK),
    ]
    environment = ray_session.embedded_environment() | {"CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = python_path(config.code.import_paths)
    with serving(templates, environment) as (runners, hosts):
        yield replace(config, runtime_env={"env_vars": {FORK_SERVER: runners, HOST_FORK_SERVER: hosts}})


def _libraries(spec: BatchSpec) -> list[str]:
    fleet, project = spec.fleet, spec.project
    functions = [fleet.prepare, fleet.train, fleet.evaluate] if spec.request.trains else []
    functions += [fleet.predict] if spec.target else []
    modules = libraries_of(functions, project.root, project.import_paths)
    safe = [each for each in modules if each.partition(".")[0] in _SAFE_TO_FORK]
    # Torch imports its compiler, for a second or two, when the first optimizer is made.
    return safe + ["torch._dynamo"] * any(each.partition(".")[0] == "torch" for each in safe)
