from unittest import mock

import pytest

from sweepfleet.orchestrator.cluster.preflight import Preflight
from tests.support.cluster import open_groups, ray_cluster
from tests.support.waiting import wait_until
from tests.support.workspace import Workspace


@pytest.fixture(scope="package")
def cluster():
    """Two nodes. The first suits lanes with one GPU or none, and the second has four."""
    # The check of each node costs a batch seconds. tests/deploy and tests/system run with it.
    with (
        ray_cluster({"cpu": 16, "gpu": 1}, {"cpu": 8, "gpu": 4}, forked=True) as nodes,
        mock.patch.object(Preflight, "check"),
    ):
        yield nodes


@pytest.fixture(scope="module")
def make_workspace(cluster, tmp_path_factory):
    def make(*regions, sweeps=1, **settings):
        workspace = Workspace(tmp_path_factory.mktemp("project"), regions or ("emea",), limits={"sweeps": sweeps})
        workspace.configure(**settings)
        return workspace

    yield make
    wait_until(lambda: not open_groups(), timeout=30)
