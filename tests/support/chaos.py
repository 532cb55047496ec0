"""Runs a fleet on three nodes while killing its parts at random, then checks what the trials themselves wrote."""

import itertools
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import ray

from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from tests.support.cluster import open_groups, ray_cluster
from tests.support.waiting import wait_until
from tests.support.workspace import Workspace, finish_command

VICTIMS = ("host", "runner", "node", "dispatcher", "flow")
TRIALS = 6
NODE = {"cpu": 1}

CODE = """
def prepare(data):
    return data.table()["region"].to_pylist()

def train(config, data):
    note(data, x=config["x"], rows=data.prepared + data.table()["region"].to_pylist())
    for epoch in range(2):
        # Trials are slow while the killing lasts, so that there is always something to kill.
        time.sleep(0 if Path(__file__).with_name("calm").exists() else 0.4)
        report(config["x"] - epoch, saved=(data.subset["region"], config["x"]))
"""


class Chaos:
    def __init__(self, workspace, nodes, seed):
        self._workspace, self._nodes, self._random = workspace, nodes, random.Random(seed)
        self._flow = workspace.start("run", "fleet.py", "--json")
        self.kills = Counter()
        self.seen_recorded = {}

    def kill(self, count):
        """Each round of five kills has every kind of victim once."""
        rounds = (self._random.sample(VICTIMS, len(VICTIMS)) for _ in itertools.count())
        for victim in itertools.islice(itertools.chain.from_iterable(rounds), count):
            # Most kills wait for trials to run again. The others may strike the recovery itself.
            if self._random.random() < 0.7 or not self.kills:
                self._workspace.journal.wait_for(len(self._workspace.journal.read()) + 1)
            time.sleep(self._random.uniform(0, 1.5))
            assert self._flow.poll() is None, self._flow.communicate()
            self._note_records()
            wait_until(getattr(self, f"_kill_{victim}"))
            self.kills[victim] += 1

    def finish(self):
        self._workspace.write("calm", "")
        return finish_command(self._flow).json

    def close(self):
        self._flow.kill()

    def _note_records(self):
        store = self._workspace.store
        for file in store.walk(f"{FleetRecords(store, 'demand').folder}/sweeps"):
            if "/trials/" in file.path and file.path.endswith(".json") and file.path not in self.seen_recorded:
                self.seen_recorded[file.path] = store.read_bytes(file.path)

    def _kill_actor(self, kind):
        actors = ray._private.state.actors(actor_state_name="ALIVE").values()
        pids = sorted(actor["Pid"] for actor in actors if actor["ActorClassName"] == kind)
        with suppress(ProcessLookupError, IndexError):
            os.kill(self._random.choice(pids), signal.SIGKILL)
            return True

    def _kill_host(self):
        return self._kill_actor("Host")

    def _kill_runner(self):
        return self._kill_actor("Runner")

    def _kill_dispatcher(self):
        return self._kill_actor("Dispatcher")

    def _kill_node(self):
        busy = {node for group in open_groups() for node in group["bundles_to_node_id"].values()}
        if candidates := sorted(busy.intersection(self._nodes.ids())):
            self._nodes.kill(self._random.choice(candidates))
            self._nodes.add(**NODE)
        return candidates

    def _kill_flow(self):
        self._flow.kill()
        self._flow.communicate()
        self._flow = self._workspace.start("run", "fleet.py", "--json")
        return True


def survive(folder, store, *, kills, seed):
    """Raise AssertionError unless every promise held. Returns the counts of kills, recorded trials and trial starts."""
    regions = [f"r{n}" for n in range(2 + kills * 3 // 2)]
    with ray_cluster(NODE, NODE, NODE) as nodes:
        workspace = Workspace(folder, regions, store=store, cluster={"address": nodes.address}, limits={"sweeps": 2})
        workspace.write_fleet(CODE, prepare="prepare", trials=TRIALS, checkpoint_every=0.3)
        chaos = Chaos(workspace, nodes, seed)
        try:
            chaos.kill(kills)
            result = chaos.finish()
        finally:
            chaos.close()
        wait_until(lambda: not open_groups())

    assert [subset["status"] in ("done", "unchanged") for subset in result["subsets"]] == [True] * len(regions)
    assert {path: workspace.store.read_bytes(path) for path in chaos.seen_recorded} == chaos.seen_recorded
    starts = workspace.journal.read()
    for region in regions:
        _check_sweep(workspace, region, [entry for entry in starts if entry["region"] == region])
    return dict(chaos.kills), len(regions) * TRIALS, len(starts)


def _check_sweep(workspace, region, starts):
    trials = workspace.trials(region)
    assert len({trial.config["x"] for trial in trials}) == len(trials) == TRIALS
    assert {row for entry in starts for row in entry["rows"]} == {region}
    for trial in trials:
        began = [entry["time"] for entry in starts if entry["x"] == trial.config["x"]]
        assert began, f"{region}: trial {trial.number} is recorded, and never ran"
        assert max(began) < trial.ended, f"{region}: trial {trial.number} ran again after it was recorded"
    best = min(trial.config["x"] for trial in trials if trial.score is not None)
    assert workspace.saved(region) == str((region, best))
