"""The manual's examples run, its commands and settings are real, and its links lead somewhere."""

import dataclasses
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from unittest import mock

import pyarrow.parquet as pq
import pytest
import torch
from ray import tune

import sweepfleet as sf
from sweepfleet.cache.sources import SnowflakeSource
from sweepfleet.cli import app
from sweepfleet.orchestrator.fleet.settings import load_settings
from tests.support.daemons import BIN, daemon
from tests.support.manual import ADDITION, PAGES, ROOT, as_addition, as_script, code_blocks
from tests.support.prefect_server import prefect_server
from tests.support.waiting import wait_until

BLOCKS = {
    f"{page.stem}-{number}": block for page in PAGES for number, block in enumerate(code_blocks(page.read_text()))
}
COMMAND = r"(?m)(?:^|&& |-- |run )sweepfleet ([a-z][^'\n]*(?:'[^'\n]*'[^'\n]*)*)"
CHECKED = set()


def blocks(language, having=""):
    found = {name: text for name, (kind, text) in BLOCKS.items() if kind == language and re.search(having, text, re.S)}
    assert found, f"The manual has no {language} block like {having}, so its test would be skipped."
    CHECKED.update(found)
    return [pytest.param(text, id=name) for name, text in found.items()]


def test_no_example_escapes_these_tests():
    examples = {name for name, (kind, text) in BLOCKS.items() if kind in ("python", "toml") or re.search(COMMAND, text)}

    assert examples - CHECKED == set()
    assert {kind for kind, _ in BLOCKS.values()} <= {"", "python", "sh", "sql", "toml", "json", "yaml"}


@pytest.fixture
def starter(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("init")
    return tmp_path


@pytest.mark.parametrize("code", blocks("python", r'sf\.Fleet\(\s*"'))
def test_a_fleet_runs_on_the_starter_s_data(starter, command, code):
    (starter / "demand.py").write_text(code)

    assert command("try", "demand.py", "--json").json["score"] > 0


@pytest.mark.parametrize("code", blocks("python", ADDITION))
def test_the_starter_s_fleet_takes_an_addition(starter, command, code):
    """tests/batch/test_starter.py calls the functions that these add."""
    (starter / "fleet.py").write_text((starter / "fleet.py").read_text() + as_addition(code))

    assert len(command("plan", "fleet.py", "--json").json["subsets"]) == 3


@pytest.mark.parametrize("code", blocks("python", r"tune\.Tuner\("))
@pytest.mark.slow
def test_a_stock_script_runs(starter, code):
    (starter / "before.py").write_text(code)
    environment = os.environ | {"HOME": str(starter)}

    done = subprocess.run([sys.executable, "before.py", "emea"], capture_output=True, text=True, env=environment)

    assert "'slope': " in done.stdout.splitlines()[-1], done.stderr


@pytest.mark.parametrize("code", blocks("python", r"\A(?!.*(sf\.Fleet|tune\.Tuner|sf\.run|read_parquet)\()"))
def test_a_snippet_runs(format_1, code):
    exec(code, {"sf": sf, "tune": tune, "torch": torch})


@pytest.mark.parametrize("text", blocks("toml", r"\A(?!.*account)"))
def test_settings_are_valid(tmp_path, text):
    (tmp_path / "sweepfleet.toml").write_text(text)

    assert load_settings(tmp_path).store


@pytest.mark.parametrize("text", blocks("toml", "account"))
def test_a_connection_is_read(tmp_path, monkeypatch, text):
    monkeypatch.setenv("SNOWFLAKE_HOME", str(tmp_path))
    (tmp_path / "connections.toml").touch(0o600)
    (tmp_path / "connections.toml").write_text(text)
    [(name, written)] = tomllib.loads(text).items()

    assert SnowflakeSource(name).identity()["account"].lower() == written["account"]


@pytest.mark.parametrize("code", blocks("python", r"sf\.run\("))
def test_a_flow_of_the_user_s_own_calls_run_as_it_is_declared(code):
    run = mock.create_autospec(sf.run)
    names = {"sf": mock.Mock(run=run), "flow": lambda body: body(), "load_sales": mock.Mock(), "publish": mock.Mock()}

    exec(code, names)

    run.assert_called_once()


@pytest.mark.parametrize("script", blocks("sh", COMMAND))
def test_commands_and_their_flags_exist(script):
    for line in re.findall(COMMAND, script.replace("\\\n", "")):
        app.parse_args(shlex.split(line, comments=True), exit_on_error=False, print_error=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    linked = [page.parent / link for link in re.findall(r"\]\((?!http|#)([^)#]+)", text)]
    named = [ROOT / name for name in re.findall(r"`((?:cache|flows|orchestrator|tests|examples)/[\w/.]*)`", text)]

    assert [path for path in (*linked, *named) if not path.exists()] == []
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", text):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (file or page.name)).read_text())
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], file


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text().partition("## Manual")[2])

    assert sorted(linked) == sorted(page.name for page in (ROOT / "docs").glob("*.md"))


def test_the_reference_names_every_argument_and_the_manual_every_flag():
    reference, manual = (ROOT / "docs/reference.md").read_text(), "".join(page.read_text() for page in PAGES)
    arguments = [field.name for kind in (sf.Fleet, sf.Resources) for field in dataclasses.fields(kind)]
    commands = [app[name] for name in app if not name.startswith("-")]
    flags = {argument.name for each in commands for argument in each.assemble_argument_collection()}

    assert [name for name in arguments if name != "name" and f"`{name}`" not in reference] == []
    assert [flag for flag in flags if flag.startswith("--") and not re.search(rf"{flag}(?![\w-])", manual)] == []
    for function in (sf.run, sf.predict, sf.backtest, sf.promote, sf.rollback, sf.results):
        signature = inspect.signature(function)
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        assert f"`{function.__name__}{inspect.Signature(bare)}`" in reference


def follow(script, folder, env=None):
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"} | (env or {})
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def steps(page, first, last=None):
    """The blocks of a page, from one heading to another."""
    text = (ROOT / page).read_text()
    return code_blocks(text[text.index(first) : text.index(last) if last else None])


def models_in_forecasts(project):
    """By region. A test that runs past midnight writes two days' forecasts, of which the later counts."""
    rows = pq.read_table(project / "forecasts").sort_by("run_date").to_pylist()
    return {row["region"]: row["model_id"] for row in rows}


@pytest.fixture(scope="module")
def after_the_tutorial(tmp_path_factory):
    """tests/system/test_packaging.py stands for its first step, the install."""
    folder = tmp_path_factory.mktemp("tutorial")
    return folder / "demand", follow(as_script(steps("docs/tutorial.md", "## 2.", "## 7.")), folder)


@pytest.mark.slow
@pytest.mark.parametrize("reading", blocks("python", "read_parquet"))
def test_the_tutorial_trains_refits_and_predicts(after_the_tutorial, reading):
    project, printed = after_the_tutorial
    results = sf.results("demand", store=project / ".sweepfleet")

    assert "1 done, 2 unchanged" in printed
    assert models_in_forecasts(project) == {row["region"]: row["model"] for row in results.table().to_pylist()}
    assert results.history({"region": "amer"})[0].id in follow(as_script([("python", reading)]), project)
    assert [path for path in ("model/model.pt", "report.html") if not (project / path).is_file()] == []


@pytest.mark.slow
def test_the_tutorial_s_schedule_writes_forecasts(after_the_tutorial, tmp_path):
    project = shutil.copytree(after_the_tutorial[0], tmp_path / "demand", ignore=shutil.ignore_patterns("forecasts"))
    start, deploy, run = (text for _, text in steps("docs/tutorial.md", "## 7."))
    assert start == "prefect server start\n"

    with prefect_server(tmp_path) as server:
        deploy, run = (text.replace("http://127.0.0.1:4200/api", server.url) for text in (deploy, run))
        with daemon([shutil.which("bash"), "-ec", deploy], log := tmp_path / "deploy.log", server.env, project):
            wait_until(lambda: "Serving." in log.read_text())
            follow(run, project, server.env)

    assert sorted(models_in_forecasts(project)) == ["amer", "apac", "emea"]


@pytest.mark.slow
def test_the_forecasts_page_rolls_back_and_promotes(after_the_tutorial, tmp_path):
    project = shutil.copytree(after_the_tutorial[0], tmp_path / "demand")
    results, emea = sf.results("demand", store=project / ".sweepfleet"), {"region": "emea"}
    first, second = (model.id for model in results.history(emea))

    follow(as_script(steps("docs/forecasts.md", "# Forecasts", "## Promote or pin")), project)
    assert results.best(emea).id == models_in_forecasts(project)["emea"] == first

    follow(as_script(steps("docs/forecasts.md", "## Promote or pin")), project)
    assert [model.serves for model in results.history(emea)] == [False, True, False]
    assert results.best(emea).id == second


@pytest.mark.slow
def test_the_readme_s_fleet_judges_a_refit_and_predicts(starter, command):
    [(_, commands), (_, fleet)] = steps("README.md", "# sweepfleet", "## Limits")
    (starter / "fleet.py").write_text(fleet)
    run = commands.splitlines()[-1]

    follow(f"{run}\necho emea,2026-04-11,7.50,71 >> data/sales.csv\n{run}", starter)

    subsets = command("status", "demand", "--json").json["subsets"]
    assert [(each["held_back"] or each["promotion"])["evaluated"] for each in subsets] == [False, False, True]
    assert models_in_forecasts(starter) == {each["subset"]["region"]: each["serving"] for each in subsets}
