import os

import ray
from ray._private import ray_constants, services

from sweepfleet.orchestrator.capacity.ray_internals import on_loopback


def test_ray_takes_the_loopback_address_only_inside_the_block(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda _: "the network's address")
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")

    with on_loopback("launcher.py", {}):
        assert ray.util.get_node_ip_address() == "127.0.0.1"
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"

    assert ray.util.get_node_ip_address() == "the network's address"
    assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ
