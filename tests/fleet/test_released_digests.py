"""The digests and labels that the first release stored. If one changes, an upgrade trains every subset again."""

import ast
import sys

import pytest

from sweepfleet.base.values import key_of
from sweepfleet.orchestrator.fleet.identity import identify
from sweepfleet.orchestrator.fleet.project import load_project
from sweepfleet.orchestrator.fleet.unparsing import unparse
from sweepfleet.orchestrator.search import Space

HEAD = """
import dataclasses, functools, math, random
from pathlib import Path
import numpy as np
import sweepfleet as sf
from ray import tune
import helpers

RATE = 0.1
SIZES = [8]
SIZES.append(16)

def relu(x, floor=0):
    return max(x, floor) * RATE

def scaled(factor):
    return lambda x: relu(x) * factor

def prepare(data):
    return helpers.double(data.table().num_rows)

def train(config, data, extra=None):
    return {"loss": sum(size * RATE for size in SIZES)}

@dataclasses.dataclass
class Settings:
    depth: int = 2

class Steps(tune.Trainable):
    def setup(self, config, data):
        self.settings = Settings()

    def step(self):
        return {"loss": self.settings.depth}
"""
BUSY = """
import argparse, json, logging, os, sys
sys.path.insert(0, str(Path(__file__).parent))
HERE, GRID, REGIONS, WEIGHTS = Path(__file__).parent, list(range(3)), ["a"], np.ones(3)
NAMES = {"a": ["x"]}
OTHER = np.arange(3)
QUERY = (HERE / "helpers.py").read_text()
log = logging.getLogger("busy")

class Net:
    depth = 2

    def __init__(self):
        self.width = len(NAMES)

def busy(config, data):
    log.info(os.getpid())
    if (HERE / "stop").exists():
        np.savetxt(HERE / "out.txt", WEIGHTS * GRID[0] * Net().width)

def predict():
    return Net(), json.dumps(NAMES)

def main():
    argparse.ArgumentParser().parse_args()
    log.setLevel("INFO")
    print(sf.run(fleet), predict())

if __name__ == "__main__":
    logging.basicConfig()
    log.info("starting")
    for name in NAMES:
        os.makedirs(name.upper())
    main()
"""
TAIL = """
fleet = sf.Fleet("demand", query="select 1", subsets=[{{"k": 1}}], metric="loss", {})
if __name__ == "__main__":
    sf.run(fleet)
"""
NUMBERS = 'space={"x": tune.uniform(0, 1), "n": {"k": tune.choice([1, "a", (2, 3)])}, "c": np.arange(3)}'
FUNCTIONS = """space={
    "f": tune.choice([relu, scaled(2), lambda x: -x, functools.partial(relu, floor=1), math.sin, np.tanh, dict]),
    "s": tune.sample_from(lambda config: RATE * random.random() + len([size for size in SIZES])),
    "constant": relu,
}"""
FLEETS = {
    "plain": f"train=train, prepare=prepare, {NUMBERS}",
    "class": f"train=Steps, stop={{'training_iteration': 2}}, {NUMBERS}",
    "partial": f"train=functools.partial(train, extra=(Settings(), np.ones(2), Path('a'), scaled(3))), {NUMBERS}",
    "factories": f"train=train, stop=lambda trial, result: RATE, scheduler=tune.schedulers.ASHAScheduler, {NUMBERS}",
    "version": f"train=train, version=3, {NUMBERS}",
    "busy": "train=busy, params={'n': len(GRID)}, space={'g': tune.choice(GRID)}",
    "functions": f"train=train, {FUNCTIONS}",
}
DIGESTS = {
    "plain": "18b40642e20a6450df861880c0e652cd",
    "class": "3a2b877aa9c330d2e49264ba7c55849b",
    "partial": "22dbdc2a6bf227094c8c1069fe28c467",
    "factories": "db5bc1333f911b188dee655fceb54dab",
    "version": "583e3d2ce3698eb2c9a6a5a062a329fa",
    "busy": "229e61d5a0f50e04b7830d1fcb87665b",
    "functions": "3ea545b36c55526c5473870e3cb7aa73",
    "notebook": "dd88dae63e6620f770c74c190254f3a9",
}
LABELS = [
    "relu@cd195539",
    "lambda@950ed622",
    "lambda@f061877a",
    "partial(relu@cd195539, floor=1)",
    "math.sin",
    "<ufunc 'tanh'>",
    "builtins.dict",
]

bytecode_of_the_release = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="It ran on Python 3.11 only.")


def load(folder, name):
    (folder / "helpers.py").write_text("def double(x):\n    return 2 * x\n")
    (folder / "fleet.py").write_text(HEAD + (BUSY if name == "busy" else "") + TAIL.format(FLEETS[name]))
    return load_project(folder / "fleet.py")


def digest(fleet, root):
    return key_of(identify(fleet, Space(fleet.space).describe(), root, [root]).parts)


def in_a_notebook():
    cells = {"__name__": "__main__"}
    exec(HEAD.replace("import helpers", "") + TAIL.format(FLEETS["plain"]).partition("\nif ")[0], cells)
    return cells["fleet"]


@pytest.mark.parametrize("name", [*list(FLEETS)[:-1], pytest.param("functions", marks=bytecode_of_the_release)])
def test_a_fleet_keeps_its_digest(tmp_path, name):
    assert digest(load(tmp_path, name).fleet, tmp_path) == DIGESTS[name]


@bytecode_of_the_release
def test_a_fleet_in_a_notebook_keeps_its_digest(tmp_path):
    assert digest(in_a_notebook(), tmp_path) == DIGESTS["notebook"]


@bytecode_of_the_release
def test_stored_labels_lead_to_their_functions(tmp_path):
    fleet = load(tmp_path, "functions").fleet

    found = [Space(fleet.space).config({"f": label, "s": 0.5})["f"] for label in LABELS]

    assert found == fleet.space["f"].categories


@pytest.mark.parametrize("text", ['''f"{a['k']!r:>{width}}\\n"''', """f'''say "{a}" {b['k']}.'''""", "f'{{{a}}}'"])
def test_every_python_spells_an_f_string_as_the_release_did(text):
    assert unparse(ast.parse(text)) == text
