"""Pickles that name the fleet's file, on hosts without Ray, with the file run as a script or loaded by the command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

FLEET = """
import multiprocessing, pickle, sys, threading
from pathlib import Path
import cloudpickle
from scipy.special import expit
import sweepfleet as sf
from sweepfleet.cache import mapped

HERE, LOCK, FACTOR = Path(__file__).parent, threading.Lock(), 2
print("the file runs", file=sys.stderr)

class Base:
    def apply(self, x):
        return self.function(x)

class Scaler(Base):
    def __init__(self):
        self.function, self.ufunc = worker, expit

def worker(x):
    return FACTOR * x

def locked():
    return LOCK

def train(step, folder):
    if step == "train":
        with open(HERE / "prepared", "wb") as file:
            mapped.dump(Scaler(), file)
    if step == "save":
        (HERE / "model").write_bytes(pickle.dumps(mapped.load(HERE / "prepared")))
    if step in ("fork", "spawn"):
        with multiprocessing.get_context(step).Pool(1) as pool:
            return pool.map(worker, [1, 2])
    if step == "cloudpickle":
        return pickle.loads(cloudpickle.dumps(worker)) is not worker

def predict(step, folder):
    if step == "constant":
        from fleet import FACTOR
        return FACTOR
    model = pickle.loads((HERE / "model").read_bytes())
    return model.apply(4), isinstance(model, Base)

fleet = sf.Fleet("f", query="q", subsets=[], train=train, predict=predict, space={}, metric="m")

def ship(project):
    from sweepfleet.orchestrator.lanes import shipping

    code = shipping.Code.of(project, {}, same_machine=True).deliver(HERE)
    for name in ("train", "predict"):
        payload = shipping.dump(getattr(fleet, name), project, name)
        (HERE / f"{name}-{__name__}").write_bytes(pickle.dumps((code, payload)))

if __name__ == "__main__":
    from sweepfleet.orchestrator.fleet.project import load_project

    ship(load_project(fleet))
    (loaded := load_project(__file__)).module.ship(loaded)
"""


@pytest.fixture(scope="module")
def on_a_host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "fleet.py").write_text(FLEET)
    subprocess.run([sys.executable, folder / "fleet.py"], check=True)

    def run(payload, *steps):
        command = [sys.executable, Path(__file__).with_name("warm_process.py"), folder / payload, *steps]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        assert ended.returncode == 0, ended.stderr
        return [each["seen"] for each in json.loads(ended.stdout)], ended.stderr.count("the file runs")

    return run


@pytest.mark.parametrize(("trains", "predicts"), [("__main__", "fleet"), ("fleet", "__main__")])
def test_a_model_loads_however_the_file_was_started(on_a_host, trains, predicts):
    seen, runs = on_a_host(f"train-{trains}", "train", "save", "cloudpickle", "fork", "spawn")
    assert (seen[2:], runs) == ([True, [2, 4], [2, 4]], 1), "only the spawned process runs the file"

    assert on_a_host(f"predict-{predicts}", "predict", "predict", "constant") == ([[8, True], [8, True], 2], 1)
