"""The manual's examples run, its commands and settings are real, and its links lead somewhere."""

import dataclasses
import inspect
import os
import re
import shlex
import subprocess
import sys
import tomllib
from unittest import mock

import pytest
import torch
from ray import tune

import sweepfleet as sf
from sweepfleet.cache.sources import SnowflakeSource
from sweepfleet.cli import app
from sweepfleet.orchestrator.fleet.settings import load_settings
from tests.support.manual import ADDITION, PAGES, ROOT, as_addition, code_blocks, follow, models_in_forecasts, steps

BLOCKS = {
    f"{page.stem}-{number}": block for page in PAGES for number, block in enumerate(code_blocks(page.read_text()))
}
COMMAND = r"(?m)(?:^|&& |-- |run )sweepfleet ([a-z][^'\n]*(?:'[^'\n]*'[^'\n]*)*)"
# tests/system/test_tutorial.py runs these.
CHECKED = {name for name in BLOCKS if name.startswith("tutorial-")}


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


@pytest.mark.slow
def test_the_readme_s_fleet_refits_predicts_and_is_scored(starter, command):
    [(_, commands), (_, fleet)] = steps("README.md", "# sweepfleet", "## Limits")
    (starter / "fleet.py").write_text(fleet)
    run = commands.splitlines()[-1] + " --param run_date=2026-04-"

    follow(f"{run}11\necho emea,2026-04-11,7.50,71 >> data/sales.csv\n{run}12", starter)

    status = command("status", "demand", "--json").json
    assert (status["night"]["verdict"], status["night"]["counts"]["refits"], status["accuracy"]["rows"]) == ("ok", 1, 1)
    assert models_in_forecasts(starter) == {each["subset"]["region"]: each["serving"] for each in status["subsets"]}
