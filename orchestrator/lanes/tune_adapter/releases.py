"""The releases of Ray on which the adapter has been tested, and what is said of any other."""

import ray

from sweepfleet.base.errors import SweepfleetError

# `make test-oldest` and `make test-newest` run the tests on these.
OLDEST, NEWEST = (2, 55), (2, 61)

_TESTED = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)


def is_tested() -> bool:
    return OLDEST <= tuple(map(int, ray.__version__.split(".")[:2])) <= NEWEST


def untested() -> str:
    return (
        f"sweepfleet is tested on Ray {_TESTED}, and this is Ray {ray.__version__}. The lanes passed their self-test, "
        "which takes each a few seconds. If anything else misbehaves, upgrade sweepfleet or use a tested Ray."
    )


def unfit(fault: str) -> SweepfleetError:
    return SweepfleetError(
        f"sweepfleet's lanes do not work with Ray {ray.__version__}: {fault}. "
        f"Upgrade sweepfleet, or install a Ray from {_TESTED}, here and on the cluster."
    )
