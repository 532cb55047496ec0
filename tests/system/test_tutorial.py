"""The tutorial as it is written, outside the checkout, with sweepfleet installed from a wheel and from a git URL.

Only its first step differs: the new environment borrows this one's libraries, so that no package index is needed.
"""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

import sweepfleet as sf
from tests.support.daemons import BIN, daemon
from tests.support.installs import install
from tests.support.manual import as_script, follow, models_in_forecasts, steps
from tests.support.prefect_server import prefect_server
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


class Reader(NamedTuple):
    """Someone who has followed the tutorial up to the schedule."""

    project: Path
    env: dict
    printed: str


@pytest.fixture(scope="module", params=["wheel", "git"])
def reader(request, repository, wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorial")
    command, _ = install(wheel if request.param == "wheel" else f"git+file://{repository}", folder)
    env = {"PATH": f"{command.parent}:{BIN}:{os.environ['PATH']}"}
    printed = follow(as_script(steps("docs/tutorial.md", "## 2.", "## 7.")), folder / "work", env)
    return Reader(folder / "work/demand", env, printed)


def test_it_trains_refits_predicts_and_scores(reader):
    results = sf.results("demand", store=reader.project / ".sweepfleet")
    histories = {region: results.history({"region": region}) for region in ("amer", "apac", "emea")}

    assert [len(histories[region]) for region in ("amer", "apac")] == [1, 1]
    assert histories["emea"][-1].rows == 101
    assert models_in_forecasts(reader.project) == {region: models[-1].id for region, models in histories.items()}
    assert histories["amer"][0].id in reader.printed
    assert results.accuracy().total["rows"] == 1
    assert [path for path in ("model/model.pt", "report.html") if not (reader.project / path).is_file()] == []


def test_its_schedule_writes_forecasts(reader, tmp_path):
    project = shutil.copytree(reader.project, tmp_path / "demand", ignore=shutil.ignore_patterns("forecasts"))
    start, deploy, run = (text for _, text in steps("docs/tutorial.md", "## 7."))
    assert start == "prefect server start\n"

    with prefect_server(tmp_path) as server:
        env = server.env | reader.env
        deploy, run = (text.replace("http://127.0.0.1:4200/api", server.url) for text in (deploy, run))
        with daemon([shutil.which("bash"), "-ec", deploy], log := tmp_path / "deploy.log", env, project):
            wait_until(lambda: "Serving." in log.read_text())
            follow(run, project, env)

    assert sorted(models_in_forecasts(project)) == ["amer", "apac", "emea"]


@pytest.mark.parametrize("reader", ["wheel"], indirect=True)
def test_the_forecasts_page_goes_on_to_roll_back_and_promote(reader, tmp_path):
    project = shutil.copytree(reader.project, tmp_path / "demand")
    results, emea = sf.results("demand", store=project / ".sweepfleet"), {"region": "emea"}
    first, second = (model.id for model in results.history(emea))

    follow(as_script(steps("docs/forecasts.md", "# Forecasts", "## Promote or pin")), project, reader.env)
    assert results.best(emea).id == models_in_forecasts(project)["emea"] == first

    follow(as_script(steps("docs/forecasts.md", "## Promote or pin")), project, reader.env)
    assert [model.serves for model in results.history(emea)] == [False, True, False]
    assert results.best(emea).id == second
