"""Each mistake ends with status 2 and one message, before Ray or Prefect starts."""

import pytest
import ray

from sweepfleet.flows import following


@pytest.fixture(autouse=True)
def nothing_starts(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.setattr(following, "follow_to_end", lambda *_: pytest.fail("The batch was followed"))


def refusal(command, *arguments):
    printed = command("run", *arguments, "--json", status=2)
    assert printed.json == {"error": printed.err.strip()}
    assert "/sweepfleet/" not in printed.err
    return printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"query": '"select * from sales where region = :regoin"'}, 'Did you mean "region"?'),
        ({"query": '"select * from sales where region = :region and units > :least"'}, "--param least=VALUE"),
        ({"query": '"select * from sails where region = :region"'}, "sales"),
        ({"query": '"select nuts from sales where region = :region"'}, "nuts"),
        ({"subsets": '"select region from sales where false"'}, "no subsets"),
        ({"subsets": '["emea"]'}, "a list of dicts"),
        ({"space": '{"x": tune.uniform(1, 0)}'}, "x"),
        ({"space": '{"x": tune.loguniform(0, 1)}'}, "loguniform"),
        ({"search": '"axe"'}, 'Did you mean "ax"?'),
        ({"scheduler": "lambda: tune.schedulers.HyperBandScheduler()"}, "HyperBandScheduler"),
        ({"mode": '"lowest"'}, '"min" or "max"'),
        ({"trials": 0}, "at least 1"),
        ({"trials": 10**6}, "at most 10,000"),
        ({"train": "lambda config: 1"}, "train(config, data)"),
        ({"max_age": '"a while"'}, "not a duration"),
        ({"resources": "sf.Resources(gpu=1.5)"}, "gpu=1 or gpu=2"),
        ({"resources": "sf.Resources(gpu=64)"}, "Set gpu="),
        ({"resources": "sf.Resources(cpu=4096)"}, "Set cpu="),
        ({"train": "(lambda lock: lambda config, data: lock)(__import__('threading').Lock())"}, "cannot be sent"),
    ],
)
def test_a_wrong_fleet_is_refused(command, workspace, arguments, message):
    workspace.write_fleet(**arguments)

    assert message in refusal(command, "fleet.py")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["flet.py"], 'Did you mean "fleet.py"?'),
        (["plain.py"], "There is no fleet in plain.py"),
        (["broken.py"], "No module named 'xgbost'"),
        (["fleet.py:supply"], "Give one of: fleet.py:fleet"),
        (["fleet.py", "--subset", "emea"], "Write region=emea"),
        (["fleet.py", "--subset", "regoin=emea"], 'Did you mean "region"?'),
        (["fleet.py", "--param", "as_of=1"], 'no ":as_of"'),
        (["fleet.py", "--param", "as_of"], "Write it like"),
        (["fleet.py", "--subsets-file", "list.csv"], "list.csv"),
        (["fleet.py", "--priority", "high"], "priority"),
        (["fleet.py", "--forse"], "--force"),
    ],
)
def test_a_wrong_command_line_is_refused(command, workspace, arguments, message):
    workspace.write_fleet()
    workspace.write("plain.py", "x = 1")
    workspace.write("broken.py", "import xgbost")

    assert message in refusal(command, *arguments)


def test_a_misspelt_setting_gets_the_nearest(command, workspace):
    workspace.write_fleet()
    workspace.configure(limits={"sweps": 2})

    assert 'Did you mean "limits.sweeps"?' in refusal(command, "fleet.py")


def test_a_store_of_a_newer_format_says_upgrade(command, workspace):
    workspace.write_fleet()
    workspace.write(".sweepfleet/format.json", '{"format": 4}')

    assert "upgrade sweepfleet" in refusal(command, "fleet.py")
