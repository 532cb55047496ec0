import pytest

from tests.nights.shop import Shop


@pytest.fixture
def make_shop(trials, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *regions, **options: Shop(command, regions or ("emea",), **options)
