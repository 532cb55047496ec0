"""Which edits make a subset train again."""

import subprocess
import sys

import pytest

from tests.support.workspace import Workspace

FLEET = """
import sweepfleet as sf
from ray import tune
from helpers import scale

EPOCHS = 3
UNUSED = 1
LAYERS = [8]
LAYERS.append(16)

def penalty(x):
    return x * 0.1

def prepare(data):
    return data.table().num_rows

def train(config, data):
    "Fits a model."
    for _ in range(EPOCHS):  # a comment
        tune.report({"loss": scale(config["x"]) + penalty(len(LAYERS)) + len({"a", "b"})})

fleet = sf.Fleet(
    "demand", query="select * from sales where region = :region", subsets=[{"region": "emea"}], prepare=prepare,
    train=train, space={"x": tune.uniform(0, 1)}, metric="loss", trials=5, search="random", stop={"loss": 9},
)
"""
HELPERS = "def scale(x):\n    return x * 2\n"


def parts(folder, *edits):
    workspace, texts = Workspace(folder), {"fleet.py": FLEET, "helpers.py": HELPERS}
    for old, new in edits:
        [name] = [name for name, text in texts.items() if old in text]
        texts[name] = texts[name].replace(old, new)
    for name, text in texts.items():
        workspace.write(name, text)
    return workspace.spec().identity.parts


def changed(one, other):
    return {name for name in one if one[name] != other[name]}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("# a comment", "# another", set()),
        ("Fits a model.", "Trains.", set()),
        ("UNUSED = 1", "\n\nUNUSED = 2", set()),
        ("def train(config, data):", "def train(config: dict, data: sf.Data) -> None:", set()),
        ("def scale(x):", "# scales\ndef scale(x):", set()),
        ('[{"region": "emea"}]', '[{"region": "emea"}, {"region": "apac"}]', set()),
        ("trials=5", "trials=9, warm_start=False, resources=sf.Resources(cpu=2), max_age='1h'", set()),
        ("EPOCHS = 3", "EPOCHS = 4", {"train"}),
        ("append(16)", "append(32)", {"train"}),
        ("x * 0.1", "x * 0.2", {"train"}),
        ("x * 2", "x * 3", {"train"}),
        (".num_rows", ".num_columns", {"prepare"}),
        ("uniform(0, 1)", "uniform(0, 2)", {"space"}),
        ('search="random"', 'search="optuna", seed=1', {"search", "seed"}),
        ('{"loss": 9}', '{"loss": 8}, scheduler="asha", mode="max"', {"stop", "scheduler", "mode"}),
    ],
)
def test_an_edit_in_a_moved_folder_changes_just_these_parts(tmp_path, old, new, expected):
    assert changed(parts(tmp_path / "a"), parts(tmp_path / "b", (old, new))) == expected


def test_uniform_and_loguniform_differ(tmp_path):
    plain, log = (parts(tmp_path, ("uniform(0, 1)", f"{name}(1, 2)")) for name in ("uniform", "loguniform"))

    assert changed(plain, log) == {"space"}


def test_a_version_stands_for_the_code(tmp_path):
    first = parts(tmp_path, ("trials=5", "version=1"))

    assert parts(tmp_path, ("trials=5", "version=1"), ("EPOCHS = 3", "EPOCHS = 4")) == first
    assert changed(first, parts(tmp_path, ("trials=5", "version=2"))) == {"prepare", "train"}


@pytest.mark.parametrize("made", ["make({})", "functools.partial(fit, rate={})"])
def test_a_value_that_a_function_was_made_with_counts(tmp_path, made):
    makers = "import functools\ndef make(rate):\n    return lambda config, data: rate\ndef fit(config, data, rate): ..."
    one, same, other = (
        parts(tmp_path, ("UNUSED = 1", makers), ("train=train", f"train={made.format(rate)}")) for rate in (1, 1, 2)
    )

    assert (changed(one, same), changed(one, other)) == (set(), {"train"})


def test_another_process_finds_the_same_identity(tmp_path):
    program = "import sys, pathlib, tests.fleet.test_identity as t; print(t.parts(pathlib.Path(sys.argv[1])))"

    printed = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, check=True)

    assert printed.stdout.strip() == str(parts(tmp_path))
