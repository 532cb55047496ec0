"""The shipped configs, against Ray's own schema."""

import tomllib
from importlib.metadata import version

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cluster_configs import CHOICES, local, render
from sweepfleet.orchestrator.capacity import has_resource, node_types

AWS = ["aws-efs", "aws-s3"]


def write(choice, folder):
    for name, text in render(choice, "Demand").items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder / "cluster.yaml"


def documents(choice, project="Demand"):
    return list(yaml.safe_load_all(render(choice, project)["cluster.yaml"]))


@pytest.mark.parametrize("choice", CHOICES)
def test_each_choice_runs_trials_only_on_gpu_nodes_within_its_limit(choice, tmp_path):
    write(choice, tmp_path)
    settings = tomllib.loads((tmp_path / "sweepfleet.toml").read_text())
    config = tmp_path / settings["cluster"]["config"]

    [kind] = node_types(config, live=False)

    assert (kind.name, kind.gpu, kind.autoscaled, kind.maximum) == ("gpu", 1, True, settings["limits"]["nodes"])
    assert has_resource("pull", config, live=False) == (choice != "local")


@pytest.mark.parametrize(
    ("project", "name"),
    [("My Project!", "sweepfleet-my-project"), ("需要", "sweepfleet"), ("a" * 99, "sweepfleet-" + "a" * 19)],
)
def test_any_project_name_gives_a_valid_cluster_name(project, name):
    assert documents("aws-s3", project)[0]["cluster_name"] == name
    assert documents("kuberay", project)[1]["metadata"]["name"] == name


def test_an_unknown_choice_offers_the_nearest():
    with pytest.raises(SweepfleetError, match='Did you mean "kuberay"'):
        render("kubray", "demand")


@pytest.mark.parametrize("choice", AWS)
def test_with_ray_s_defaults_filled_in_an_aws_cluster_runs_only_our_commands_and_is_closed(choice):
    config = prepare_config(documents(choice)[0])
    validate_config(config)

    for role in ("head", "worker"):
        steps = [*config[f"{role}_setup_commands"], *config[f"{role}_start_ray_commands"]]
        assert all(step.startswith("bash ~/node/node.sh ") for step in steps)
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert "~/.ray/auth_token" in config["file_mounts"]


@pytest.mark.parametrize("choice", ["kuberay", "local"])
def test_other_configs_never_ask_for_a_spot_notice(choice):
    assert "spot" not in "".join(render(choice, "Demand").values())


def test_ray_s_kuberay_autoscaler_reads_the_manifest_as_the_planner_does(tmp_path):
    volume, cluster = documents("kuberay")
    cluster["metadata"]["namespace"] = "default"

    theirs = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]

    [ours] = node_types(write("kuberay", tmp_path), live=False)
    assert (ours.size.as_ray(), ours.maximum) == (theirs["gpu"]["resources"], theirs["gpu"]["max_workers"])
    assert (theirs["headgroup"]["resources"]["CPU"], theirs["pull"]["resources"]["pull"]) == (0, 4)
    gpu = cluster["spec"]["workerGroupSpecs"][1]
    limit = gpu["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"]
    assert (
        ours.memory + int(gpu["rayStartParams"]["object-store-memory"]) <= (int(limit.removesuffix("Gi")) - 4) * 2**30
    )
    assert cluster["spec"]["rayVersion"] == version("ray")
    for group in (cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        assert pod["volumes"][0]["persistentVolumeClaim"]["claimName"] == volume["metadata"]["name"]
        assert {"name": "RAY_AUTH_MODE", "value": "token"} in pod["containers"][0]["env"]


def test_the_local_launcher_refuses_another_kind_of_config(tmp_path, capsys):
    assert local.main([str(write("aws-s3", tmp_path))]) == 2
    assert "not a local cluster's config" in capsys.readouterr().err
