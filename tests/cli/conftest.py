import pytest

from tests.support.workspace import Workspace


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    made = Workspace(tmp_path / "project")
    monkeypatch.chdir(made.folder)
    return made
