"""Lanes: slices of one node that run sweeps one after another."""

import sys

from sweepfleet.base.importing import lasting_imports

# Ray imports this package as it starts a runner or a host. Elsewhere the fleet's space has brought Tune in already.
if "ray.tune" not in sys.modules:
    with lasting_imports():
        import ray.tune  # noqa: F401
