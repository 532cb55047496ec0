import pytest

from tests.nights.shop import Shop
from tests.support.no_cluster import no_cluster


@pytest.fixture
def trials():
    with no_cluster() as trials:
        yield trials


@pytest.fixture
def make_shop(trials, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *regions, **options: Shop(command, regions or ("emea",), **options)
