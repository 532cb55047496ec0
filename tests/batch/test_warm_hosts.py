"""What one task leaves for the next on a real host. tests/lanes has the whole list, without Ray."""

import pytest

CODE = """
import functools, threading, torch
from helpers import first_region

def prepare(data):
    os.environ["LEFT"] = "by prepare"
    return first_region(data)

def train(config, data, used):
    units = torch.from_numpy(data.table()["units"].chunk(0).to_numpy())
    units -= 1
    compilations = []
    backend = lambda graph, inputs: compilations.append(1) or graph
    torch.compile(torch.nn.Linear(1, 1), backend=backend)(torch.ones(1))
    note(
        data, units=units.sum().item(), regions=[data.prepared, first_region(data)], compilations=len(compilations),
        inherited=[used, os.environ.get("LEFT"), str(torch.get_default_dtype())],
        gpus=os.environ["CUDA_VISIBLE_DEVICES"], cache=os.environ["TORCHINDUCTOR_CACHE_DIR"],
    )
    used.append(1)
    os.environ["LEFT"] = "by train"
    torch.set_default_dtype(torch.float64)
    return {"loss": 1}
"""
HELPERS = """
SEEN = []

def first_region(data):
    SEEN.append(data.subset["region"])
    return SEEN[0]
"""


@pytest.fixture(scope="module")
def trials(make_workspace):
    workspace = make_workspace("amer", "emea")
    workspace.write("helpers.py", HELPERS)
    workspace.write_fleet(CODE, train="functools.partial(train, used=[])", prepare="prepare", trials=6)
    assert workspace.run().counts() == {"done": 2}
    entries = workspace.journal.read()
    assert (len(entries), len({entry["pid"] for entry in entries})) == (12, 1)
    return entries


def test_no_trial_inherits_from_an_earlier_task(trials):
    for entry in trials:
        assert entry["inherited"] == [[], None, "torch.float32"]
        assert entry["regions"] == [entry["region"]] * 2


def test_a_write_to_the_table_stays_the_trial_s_own(trials):
    assert {(entry["region"], entry["units"]) for entry in trials} == {("amer", 3), ("emea", 4)}


def test_each_of_twelve_trials_compiles_with_one_cache(trials):
    assert [entry["compilations"] for entry in trials] == [1] * 12
    assert len({entry["cache"] for entry in trials}) == 1


def test_a_trial_that_asks_for_no_gpu_sees_none(trials):
    assert {entry["gpus"] for entry in trials} == {""}
