"""The two kinds of fault: the user's code raised, or the machine failed."""

from typing import Literal

from sweepfleet.orchestrator.fleet.project import user_traceback
from sweepfleet.orchestrator.records.models import Failure

Shortage = Literal["memory", "gpu"]


class InfrastructureFault(Failure, frozen=True):
    """A failure that is the machine's, and so is worth another try."""

    shortage: Shortage | None = None


def failure_of(error: BaseException) -> Failure:
    message = str(error)
    if message.startswith("No trial resources are available"):
        # Tune's own advice is a setting that a fleet does not have.
        message = f'{message.partition(". ")[0]}. Declare it: Resources(actors_per_trial=[{{"cpu": 1}}]).'
    return Failure.of(type(error).__name__, message, user_traceback(error))


def classify(error: BaseException) -> Failure:
    """Say whether an exception in the user's code is its own fault, or a shortage on the machine."""
    failure = failure_of(error)
    if isinstance(error, MemoryError) or "DefaultCPUAllocator: can't allocate memory" in str(error):
        return InfrastructureFault(**dict(failure), shortage="memory")
    if "CUDA out of memory" in str(error):
        return InfrastructureFault(**dict(failure), shortage="gpu")
    return failure
