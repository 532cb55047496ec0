"""Projects as people lay them out."""

import shutil
import sys
from pathlib import Path

import pytest

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.fleet import bundle
from sweepfleet.orchestrator.fleet.identity import identify
from sweepfleet.orchestrator.fleet.project import load_project

FLEET = """
import sweepfleet as sf
from shop.model import train

fleet = sf.Fleet("demand", query="select 1", subsets=[], train=train, space={}, metric="loss")
"""


@pytest.fixture
def shop(tmp_path, monkeypatch):
    files = {
        "src/shop/__init__.py": "",
        "src/shop/model.py": "def train(config, data):\n    return 7",
        "src/shop/fleet.py": FLEET,
        "fleets/demand.py": FLEET,
    }
    for name, text in files.items():
        (file := tmp_path / "shop" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path / "shop")
    return tmp_path / "shop"


def parts(project):
    return identify(project.fleet, {}, project.root, project.import_paths).parts


@pytest.mark.parametrize("settings", ["sweepfleet.toml", "fleets/sweepfleet.toml"])
@pytest.mark.parametrize("reference", ["fleets/demand.py", "shop.fleet:fleet", "shop.fleet", "fleets.demand:demand"])
def test_a_package_under_src_loads_from_the_folder_and_from_the_bundle(shop, tmp_path, settings, reference):
    (shop / settings).touch()
    here = load_project(reference)
    digests, file = parts(here), here.reference

    bundle.unpack(bundle.pack(here), root := tmp_path / "unpacked")
    there = load_project(root / file, root=root)

    assert there.fleet.train.__code__.co_filename.startswith(str(root))
    assert (there.fleet.train({}, None), parts(there)) == (7, digests)


def test_a_module_that_is_not_there_is_named(shop):
    with pytest.raises(SweepfleetError, match=r"no module shop\.flete"):
        load_project("shop.flete:fleet")


@pytest.mark.parametrize(
    ("reference", "predicts_in", "trains_in"),
    [
        ("lightgbm_forecasts.py",) * 3,
        ("lightning_asha.py",) * 3,
        ("shop/src/shop/fleet.py", "shop/src/shop/forecast.py", "shop/src/shop/model.py"),
    ],
)
def test_editing_an_example_s_predict_trains_nothing(tmp_path, monkeypatch, reference, predicts_in, trains_in):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[2] / "examples", tmp_path / "examples"))

    def parts_with_a_new_helper(file, function):
        helper, text = f"before_{function[:5]}", Path(file).read_text()
        head = f"import math\n\ndef {helper}():\n    return math.pi\n\ndef {function}:\n    {helper}()"
        assert f"def {function}:" in text
        Path(file).write_text(text.replace(f"def {function}:", head))
        return parts(load_project(reference))

    before = parts(load_project(reference))
    assert parts_with_a_new_helper(predicts_in, "predict(model, data)") == before
    assert parts_with_a_new_helper(trains_in, "train(config, data)") != before
