"""The manual's examples run, its commands and settings are real, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ray import tune

import sweepfleet as sf
from sweepfleet.cli import app
from sweepfleet.orchestrator.fleet.settings import load_settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "src/sweepfleet/demo/project/README.md"]


def blocks(language, having=""):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M))
        if re.search(having, text, re.S)
    ]


@pytest.fixture
def starter(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("init")
    return tmp_path


@pytest.mark.parametrize("code", blocks("python", r"sf\.Fleet\("))
def test_a_fleet_runs_on_the_starter_s_data(starter, command, code):
    (starter / "demand.py").write_text(code)

    assert command("try", "demand.py", "--json").json["score"] > 0


@pytest.mark.parametrize("code", blocks("python", r"tune\.Tuner\("))
def test_a_stock_script_runs(starter, code):
    (starter / "before.py").write_text(code)
    environment = os.environ | {"HOME": str(starter)}

    done = subprocess.run([sys.executable, "before.py", "emea"], capture_output=True, text=True, env=environment)

    assert "'slope': " in done.stdout.splitlines()[-1], done.stderr


@pytest.mark.parametrize("code", blocks("python", r"\A(?!.*(sf\.Fleet|tune\.Tuner|sf\.run)\()"))
def test_a_snippet_runs(format_1, code):
    exec(code, {"sf": sf, "tune": tune, "torch": torch})


@pytest.mark.parametrize("text", blocks("toml", r"\A(?!.*account)"))
def test_settings_are_valid(tmp_path, text):
    (tmp_path / "sweepfleet.toml").write_text(text)

    assert load_settings(tmp_path).store


@pytest.mark.parametrize("script", blocks("sh", r"(?m)^sweepfleet "))
def test_commands_and_their_flags_exist(script):
    for line in re.findall(r"^sweepfleet (.*)", script.replace("\\\n", ""), re.M):
        app.parse_args(shlex.split(line, comments=True), exit_on_error=False, print_error=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    linked = [page.parent / link for link in re.findall(r"\]\((?!http|#)([^)#]+)", text)]
    named = [ROOT / name for name in re.findall(r"`((?:cache|flows|orchestrator|tests|examples)/[\w/.]*)`", text)]

    assert [path for path in (*linked, *named) if not path.exists()] == []
