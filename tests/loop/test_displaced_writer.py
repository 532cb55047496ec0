"""A batch stalls, loses its lease to another, and wakes up."""

from types import SimpleNamespace

import pytest

from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.journal.attempts import Attempt, download_checkpoint
from sweepfleet.orchestrator.lanes.hosted_trial import TrialStep
from sweepfleet.orchestrator.lanes.messages import SweepSettings
from sweepfleet.orchestrator.lanes.recorder import Recorder
from sweepfleet.orchestrator.lanes.trial_checkpoints import TrialCheckpoints
from sweepfleet.orchestrator.search import Proposal

SETTINGS = SweepSettings("demand", "loss", "min", trials=2, patience=None, trial_timeout=None, checkpoint_every=0)


class Holder:
    def __init__(self, attempt, folder):
        self.folder, self.recorder = folder, Recorder(attempt, SETTINGS, batch="batch", node="node")
        self.begin()

    def begin(self):
        self.checkpoints = TrialCheckpoints(self.recorder.writer, "min", self.recorder.begin(Proposal({}, "random")))
        self.checkpoints.resume(self.folder / "resumed")

    def report(self, score):
        (folder := self.folder / str(score)).mkdir(parents=True)
        (folder / "model").write_text(str(score))
        self.checkpoints.add(TrialStep({}, score, folder))
        self.checkpoints.save_progress()

    def record(self):
        live = SimpleNamespace(checkpoints=self.checkpoints, failure=None, output=bytes, started=0, ended=1)
        live.slot = SimpleNamespace(peak=0)
        return self.recorder.record(live, {})


@pytest.fixture
def attempt(tmp_path):
    return Attempt(Store(str(tmp_path / "store")), "sweep/1")


def model(attempt, trial, folder):
    download_checkpoint(attempt.store, trial.checkpoint, folder)
    return (folder / "model").read_text()


def test_a_displaced_holder_neither_deletes_its_successor_s_winner_nor_records_anything(attempt, tmp_path):
    stalled = Holder(attempt, tmp_path / "stalled")
    stalled.report(5)
    successor = Holder(attempt, tmp_path / "successor")
    winner = successor.record()

    stalled.report(4)
    assert stalled.record() is None
    stalled.begin()
    stalled.report(3)

    assert (stalled.record(), stalled.recorder.finish("trials")) == (None, None)
    assert (attempt.trials(), attempt.progress()) == ([winner], [])
    assert model(attempt, winner, tmp_path / "model") == "5"


def test_the_holder_keeps_only_the_leader_s_checkpoint(attempt, tmp_path):
    holder = Holder(attempt, tmp_path)
    for scores in ((5, 4), (3, 6)):
        for score in scores:
            holder.report(score)
        trial = holder.record()
        holder.begin() if trial.number == 0 else None

    assert len(attempt.store.walk("sweep/1/checkpoints")) == 1
    assert model(attempt, trial, tmp_path / "model") == "3"
