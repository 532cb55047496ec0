import pytest

from tests.support.history import History


@pytest.fixture
def history(tmp_path, monkeypatch):
    """The fleet "demand", in the default store of the current folder."""
    monkeypatch.chdir(tmp_path)
    return History(tmp_path / ".sweepfleet")


@pytest.fixture
def files_read(monkeypatch):
    from sweepfleet.cache.store.backends import Folder

    paths, read = [], Folder.read
    monkeypatch.setattr(Folder, "read", lambda folder, path: paths.append(path) or read(folder, path))
    return paths
