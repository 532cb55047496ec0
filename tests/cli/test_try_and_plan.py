import os

import pytest

from sweepfleet.cluster_configs import CHOICES

LIMITED = '"select units from sales where region = :region and units >= :least"'


def test_the_starter_project_can_be_tried_and_planned_and_init_keeps_what_is_there(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".gitignore").write_text("mine")

    assert "Kept your .gitignore" in command("init").out
    tried = command("try", "fleet.py", "--json").json

    assert (tried["subset"], tried["reports"], tried["error"]) == ({"region": "amer"}, 5, None)
    assert tried["score"] > 0
    assert "3 of 3 subsets would run" in command("plan", "fleet.py").out
    assert (tmp_path / ".gitignore").read_text() == "mine"


@pytest.mark.parametrize("choice", CHOICES)
def test_each_starter_cluster_can_be_planned_for_without_reaching_it(command, tmp_path, monkeypatch, choice):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SWEEPFLEET_STORE", str(tmp_path / "store"))
    command("init", "--cluster", choice)

    planned = command("plan", "fleet.py", "--json").json

    assert planned["concurrent_sweeps"] == planned["concurrent_trials"] > 3
    assert not (tmp_path / "store").exists()


def test_try_runs_in_this_process_with_bound_values_and_stores_no_trial(command, workspace):
    code = """
    def train(config, data):
        note(data, units=sorted(data.table()["units"].to_pylist()))
        print("the user's own output")
        for loss in (0.9, 0.5, 0.7):
            report(loss, saved=loss)
    """
    workspace.write_fleet(code, query=LIMITED, params={"least": 0})

    printed = command("try", "fleet.py", "--subset", "region=emea", "--param", "least=2", "--json")

    [entry] = workspace.journal.read()
    assert (entry["pid"], entry["units"], printed.json["score"]) == (os.getpid(), [2, 4], 0.5)
    assert "the user's own output" in printed.err
    assert workspace.store.names("fleets") == []


def test_try_runs_a_class_until_its_stop_rule(command, workspace):
    code = """
    class train(tune.Trainable):
        def setup(self, config, data):
            self.rows = data.table().num_rows

        def step(self):
            return {"loss": self.rows - self.iteration}
    """
    workspace.write_fleet(code, stop={"training_iteration": 3})

    tried = command("try", "fleet.py", "--json").json

    assert (tried["reports"], tried["score"]) == (3, 1)


def test_try_shows_the_user_s_traceback_with_status_1(command, workspace):
    workspace.write_fleet("def train(config, data):\n    return config['lr']")

    printed = command("try", "fleet.py", status=1)

    assert "KeyError: 'lr'" in printed.err
    assert "orchestrator" not in printed.err


def test_plan_gives_the_arithmetic_of_a_cluster_s_config(command, workspace):
    config = """
    available_node_types:
      gpu: {max_workers: 2, resources: {CPU: 16, GPU: 1, memory: 64000000000}}
    """
    workspace.write("cluster.yaml", config)
    workspace.configure(cluster={"config": "cluster.yaml"})
    workspace.write_fleet(resources='sf.Resources(cpu="auto", gpu="auto", parallel_trials=2)', search='"ax"')
    workspace.write("list.csv", "Regions to redo\n\nRegion\nemea\nNA\nemea\n")

    planned = command("plan", "fleet.py", "--subsets-file", "list.csv", "--json").json

    assert (planned["per_trial"]["cpu"], planned["per_trial"]["gpu"]) == (8, 0.5)
    assert (planned["concurrent_trials"], planned["concurrent_sweeps"]) == (4, 2)
    assert planned["subsets"] == [
        {"subset": {"region": each}, "action": "run", "work": "sweep", "reason": "new", "expected_cost": None}
        for each in ("emea", "NA")
    ]
    assert "learns nothing" in " ".join(planned["explanation"])


def test_keys_of_several_columns_are_typed_by_the_subsets_query(command, workspace):
    keys = "select region, units, date '2026-01-31' as day from sales"
    workspace.write_fleet(query='"select * from sales where region = :region and units = :units"', subsets=repr(keys))
    typed = ["--subset", "units=07,region=007,day=2026-01-31", "--subset", '{"units": 7, "region": "007", "day": null}']

    planned = command("plan", "fleet.py", *typed, "--json").json

    assert [each["subset"] for each in planned["subsets"]] == [
        {"region": "007", "units": 7, "day": "2026-01-31"},
        {"region": "007", "units": 7, "day": None},
    ]
