"""Lanes: slices of one node that run sweeps one after another."""

from sweepfleet.cache.importing import collector_paused

# Ray imports this package as it starts a driver or a host, and Tune is most of what that costs.
with collector_paused():
    import ray.tune  # noqa: F401
