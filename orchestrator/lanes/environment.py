"""The environment variables of a lane's processes, and what Ray is told of them all."""

import math
import os

from sweepfleet.orchestrator.capacity import LaneShape

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS")
_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"

# The sockets from which a process, and a runner's hosts, are forked. cluster/fork_client.py reads the first.
FORK_SERVER, HOST_FORK_SERVER = "SWEEPFLEET_FORK_SERVER", "SWEEPFLEET_HOST_FORK_SERVER"

# Ray would record each call for its dashboard, at a cost in every process and in the head's memory.
WITHOUT_TASK_EVENTS = {"enable_task_events": False}

# Hosts, and whatever trials start, inherit these.
RUNNER_ENVIRONMENT = {
    # The default loggers would write files that nobody reads, and TensorBoard's imports torch.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "1",
    "TUNE_RESULT_BUFFER_LENGTH": "1",
    # Otherwise a process that has asked for no GPU sees all those of its node.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    **dict.fromkeys(_THREAD_VARIABLES, "1"),
}


def host_environment(shape: LaneShape) -> dict[str, str]:
    variables = dict.fromkeys(_THREAD_VARIABLES, str(max(1, math.floor(shape.trial.cpu))))
    if server := os.environ.get(HOST_FORK_SERVER):
        variables[FORK_SERVER] = server
    if shape.trial.gpu:
        # Deterministic mode needs this. Torch reads it once in a process, so a trial would set it too late.
        variables[_CUBLAS] = os.environ.get(_CUBLAS, ":4096:8")
    if shape.actors:
        # Tune would look for room for a trial's actors in a second bundle, and such a lane has only one.
        variables["TUNE_DISABLE_RESOURCE_CHECKS"] = "1"
    return variables
