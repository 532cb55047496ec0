import itertools
import shutil
import subprocess
from contextlib import contextmanager
from unittest import mock

import psutil
import pytest

from sweepfleet.base import processes
from sweepfleet.cache.store import StoreError
from sweepfleet.cache.store.backends import Folder
from sweepfleet.orchestrator.lanes.environment import FORK_SERVER
from tests.support import failing_store
from tests.support.workspace import by_region

CODE = """
def prepare(data):
    return sum(data.table()["units"].to_pylist())

def train(config, data):
    note(data, x=config["x"])
    report(data.prepared + config["x"], saved=(data.prepared, config["x"]))
"""
MOST_WRITES = 60


@contextmanager
def as_a_process_that_ends():
    """A batch whose store has failed cannot release its leases. As a command, it would exit, and be seen to be dead."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stand_in:
        born = processes._born(psutil.Process(stand_in.pid))
        current = processes.Process.current().model_copy(update={"pid": stand_in.pid, "born": born})
        with mock.patch.object(processes.Process, "current", return_value=current):
            yield


@pytest.mark.slow
def test_whichever_write_of_a_batch_fails_a_new_batch_completes_it(make_workspace, tmp_path):
    """Subset n is run alone, by a batch whose store fails from its nth write on."""
    workspace = make_workspace(*map(str, range(MOST_WRITES)))
    workspace.write_fleet(CODE, prepare="prepare", warm_start=False)
    shutil.copy(failing_store.__file__, tmp_path / "sitecustomize.py")
    # A forked process would not run that file.
    workspace.configure(cluster={"runtime_env": {"env_vars": {"PYTHONPATH": str(tmp_path), FORK_SERVER: ""}}})
    recorded = {}

    for nth in itertools.count(1):
        (tmp_path / "writes").write_text("")
        (tmp_path / "fail_at").write_text(str(nth))
        with as_a_process_that_ends(), mock.patch.object(Folder, "writer", failing_store.failing_writer(tmp_path)):
            try:
                done = workspace.run(subsets=[{"region": str(nth)}]).counts() == {"done": 1}
            except StoreError:
                done = False
        recorded[str(nth)] = workspace.trials(str(nth))
        if done:
            break

    (tmp_path / "fail_at").write_text("1000000")
    state = workspace.run(subsets=[{"region": region} for region in recorded])

    assert {len(trials) for trials in recorded.values()} == {0, 1, 2}
    for region, subset in by_region(state).items():
        trials, total = workspace.trials(region), 6 + int(region)
        best = min(trial.config["x"] for trial in trials)
        assert (len(trials), subset.score, workspace.saved(region)) == (2, total + best, str((total, best)))
        assert trials[: len(recorded[region])] == recorded[region]
        assert all(len(workspace.journal.read(region=region, x=each.config["x"])) == 1 for each in recorded[region])
