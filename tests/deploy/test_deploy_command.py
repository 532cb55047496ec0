import json
from importlib.resources import files

import pytest

from tests.deploy.conftest import LIMIT
from tests.support.waiting import free_port, wait_until
from tests.support.workspace import Workspace

POOL_TEMPLATES = "server/api/collections_data/views/aggregate-worker-metadata.json"
NIGHTLY = ("--cron", "0 2 * * *", "--timezone", "Europe/Paris")


@pytest.fixture(scope="module")
def pool(server):
    """A pool without a Prefect worker, so that nothing runs."""
    template = {"job_configuration": {"env": "{{ env }}"}, "variables": {"properties": {"env": {"type": "object"}}}}
    return server.ask("POST", "work_pools/", name="idle", type="process", base_job_template=template)["name"]


def test_deploying_again_changes_only_what_has_changed(tmp_path, server, command, pool):
    workspace = Workspace(tmp_path)
    workspace.write_fleet(name="twice")
    workspace.write("passwords.txt", "swordfish")

    def deploy(*flags):
        return command(workspace, "deploy", "fleet.py", "--pool", pool, "--json", *flags).json

    first, made = deploy(*NIGHTLY), server.deployment("twice")
    assert (first["deployment"], first["id"], first["changed"]) == ("sweepfleet/twice", made["id"], True)
    parameters = "subsets params refresh force priority predict_to no_promote predict_only accept finish_by"
    assert list(made["parameter_openapi_schema"]["properties"]) == parameters.split()
    assert made["entrypoint"] == "sweepfleet.flows.deployed.run_fleet"
    assert made["job_variables"] == {"env": {"SWEEPFLEET_BUNDLE": first["bundle"]}}
    [schedule] = made["schedules"]
    assert (schedule["schedule"]["cron"], schedule["schedule"]["timezone"]) == ("0 2 * * *", "Europe/Paris")
    for subject in ("prefect worker start --pool idle", "passwords.txt", f"{tmp_path}/.sweepfleet", f"{tmp_path}/data"):
        assert sum(subject in warning for warning in first["warnings"]) == 1

    upcoming = wait_until(lambda: server.runs_of("twice"))
    assert deploy(*NIGHTLY) == first | {"changed": False}
    assert server.runs_of("twice")[0]["id"] == upcoming[0]["id"]
    assert len(workspace.store.names("bundles")) == 1

    by_hand = {"env": {"OWNER": "ana", **made["job_variables"]["env"]}}
    defaults = {"priority": 2, "accept": True}
    server.ask("PATCH", f"deployments/{made['id']}", tags=["ml"], parameters=defaults, job_variables=by_hand)
    server.ask("PATCH", f"deployments/{made['id']}", **LIMIT)
    server.ask(
        "PATCH", f"deployments/{made['id']}/schedules/{schedule['id']}", active=False, parameters={"force": True}
    )
    workspace.write_fleet(name="twice", trials=3)
    second, updated = deploy(*NIGHTLY), server.deployment("twice")
    assert (second["id"], second["changed"]) == (first["id"], True)
    assert updated["job_variables"] == {"env": {"OWNER": "ana", "SWEEPFLEET_BUNDLE": second["bundle"]}}
    assert (updated["tags"], updated["parameters"]) == (["ml"], {"priority": 2})
    assert [(each["active"], each["parameters"]) for each in updated["schedules"]] == [(False, {"force": True})]
    assert updated["global_concurrency_limit"]["limit"] == 3
    assert updated["concurrency_options"]["collision_strategy"] == "CANCEL_NEW"
    for subject in ("paused", "accept has been removed", "Remove the limit"):
        assert sum(subject in warning for warning in second["warnings"]) == 1

    weekly = {"schedule": {"cron": "0 4 * * 0"}, "parameters": {"refresh": True}}
    server.ask("POST", f"deployments/{made['id']}/schedules", [weekly])
    assert any("also has 1 schedule" in warning for warning in deploy("--cron", "0 3 * * *")["warnings"])
    kept = {
        each["schedule"]["cron"]: (each["active"], each["parameters"])
        for each in server.deployment("twice")["schedules"]
    }
    assert kept == {"0 3 * * *": (False, {"force": True}), "0 4 * * 0": (True, {"refresh": True})}

    assert any("schedule has been removed" in warning for warning in deploy("--finish-by", "06:00")["warnings"])
    assert server.deployment("twice")["parameters"] == {"priority": 2, "finish_by": "06:00"}
    assert server.deployment("twice")["schedules"] == []


@pytest.mark.parametrize("kind", ["docker", "kubernetes", "ecs", "cloud-run-v2"])
def test_a_pool_of_containers_needs_an_image_and_the_deployment_keeps_it(tmp_path, server, command, kind):
    workspace = Workspace(tmp_path)
    workspace.write_fleet(name=kind)
    kinds = json.loads(files("prefect").joinpath(POOL_TEMPLATES).read_text()).values()
    [template] = [each[kind]["default_base_job_configuration"] for each in kinds if kind in each]
    template["variables"].pop("required", None)
    server.ask("POST", "work_pools/", name=kind, type=kind, base_job_template=template)
    deploy = (workspace, "deploy", "fleet.py", "--pool", kind, "--json")

    assert "lacks sweepfleet. Add --image IMAGE" in command(*deploy, status=2).err
    assert not (tmp_path / ".sweepfleet").exists()
    command(*deploy, "--image", "team/fleets:1")
    again = command(*deploy).json

    assert (again["changed"], again["image"]) == (False, "team/fleets:1")
    assert server.deployment(kind)["job_variables"]["image"] == "team/fleets:1"
    assert command(*deploy, "--image", "team/fleets:2").json["changed"]


def test_a_deployment_predicts_until_it_is_deployed_without_the_flag_and_then_says_so(tmp_path, server, command, pool):
    workspace = Workspace(tmp_path)
    workspace.write_fleet(name="ahead", predict="lambda model, data: data.table()")

    command(workspace, "deploy", "fleet.py", "--pool", pool, "--predict-to", "s3://bucket/forecasts")
    assert server.deployment("ahead")["parameters"] == {"predict_to": "s3://bucket/forecasts"}
    warnings = command(workspace, "deploy", "fleet.py", "--pool", pool, "--json").json["warnings"]

    assert server.deployment("ahead")["parameters"] == {}
    assert any("--predict-to" in warning for warning in warnings)


def test_a_pool_with_an_image_of_its_own_needs_no_flag(tmp_path, server, command):
    workspace = Workspace(tmp_path)
    workspace.write_fleet(name="own-image")
    image = {"image": {"type": "string", "default": "team/fleets"}}
    template = {"job_configuration": {"image": "{{ image }}"}, "variables": {"properties": image}}
    server.ask("POST", "work_pools/", name="ready", type="docker", base_job_template=template)

    assert command(workspace, "deploy", "fleet.py", "--pool", "ready", "--json").json["changed"]


@pytest.mark.parametrize("arguments", [["run"], ["deploy", "--serve"]])
def test_a_ray_client_address_is_refused_with_the_jobs_address(tmp_path, command, arguments):
    workspace = Workspace(tmp_path, cluster={"address": f"ray://127.0.0.1:{free_port()}"})
    workspace.write_fleet(name="refused")

    [line] = command(workspace, *arguments, "fleet.py", status=2).err.splitlines()

    assert 'cluster.address = "http://127.0.0.1:8265"' in line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Give one of --pool POOL"),
        (["--pool", "idle", "--serve"], "Give one of --pool POOL"),
        (["--pool", "idle", "--image", "team/fleets"], 'The process pool "idle" takes no image'),
        (["--serve", "--image", "team/fleets"], "--image is for a Docker or Kubernetes pool"),
        (["--pool", "idel"], 'no work pool "idel". Did you mean "idle"?'),
        (["--pool", "idle", "--cron", "nightly"], '"nightly" is not a cron expression'),
        (["--pool", "idle", "--cron", "0 25 * * *"], '"0 25 * * *" is not a cron expression'),
        (["--pool", "idle", "--cron", "0 2 * * *", "--timezone", "Paris"], '"Paris" is not a time zone'),
        (["--pool", "idle", "--timezone", "UTC"], "--timezone is for a schedule"),
    ],
)
def test_bad_flag_gives_one_message_and_stores_nothing(tmp_path, command, pool, flags, message):
    workspace = Workspace(tmp_path)
    workspace.write_fleet(name="refused")

    [line] = command(workspace, "deploy", "fleet.py", *flags, status=2).err.splitlines()

    assert message in line
    assert not (tmp_path / ".sweepfleet").exists()


def test_missing_prefect_server_gives_one_message(tmp_path, command, monkeypatch):
    workspace, nowhere = Workspace(tmp_path), f"http://127.0.0.1:{free_port()}/api"
    workspace.write_fleet(name="refused")

    [unreachable] = command(workspace, "deploy", "fleet.py", "--serve", api=nowhere, status=2).err.splitlines()
    [unset] = command(workspace, "deploy", "fleet.py", "--serve", api=None, status=2).err.splitlines()
    monkeypatch.setenv("PREFECT_API_URL", nowhere)
    [before_running] = command(workspace, "run", "fleet.py", api=nowhere, status=2).err.splitlines()

    assert f"{nowhere} cannot be reached" in unreachable
    assert before_running == unreachable
    assert not (tmp_path / ".sweepfleet").exists()
    assert "set PREFECT_API_URL" in unset
