"""The shipped configs, against Ray's own schema and launcher. AWS is moto."""

import re
import tomllib
from importlib.metadata import version

import boto3
import pytest
import yaml
from moto import mock_aws
from ray.autoscaler._private import commands
from ray.autoscaler._private.aws import config as aws_config
from ray.autoscaler._private.aws import utils as aws_utils
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cluster_configs import CHOICES, local, render
from sweepfleet.orchestrator.capacity import has_resource, node_types

AWS = ["aws-efs", "aws-s3"]


def write(choice, folder):
    for name, text in render(choice, "Demand").items():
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
def test_with_ray_s_defaults_filled_in_an_aws_cluster_is_pinned_and_closed(choice):
    config = prepare_config(documents(choice)[0])
    validate_config(config)

    for role in ("head", "worker"):
        setup = " ".join(config[f"{role}_setup_commands"])
        assert re.search(r"ray\[.*?\]==(\d+\.\d+)", setup)[1] == version("ray").rpartition(".")[0]
        assert f"sweepfleet-{version('sweepfleet')}-py3-none-any.whl" in setup
        assert "ray-wheels" not in setup
        assert "RAY_AUTH_MODE=token ray start" in config[f"{role}_start_ray_commands"][-1]
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert "~/.ray/auth_token" in config["file_mounts"]
    assert ("lookupcache=positive" in " ".join(config["initialization_commands"])) == (choice == "aws-efs")


@pytest.fixture
def account(tmp_path, monkeypatch):
    """An account that has been set up as docs/clusters.md says. Yields its EC2."""
    # Ray writes the cluster's SSH key under the home folder.
    monkeypatch.setenv("HOME", str(tmp_path))
    # Otherwise the calls would go to the S3 server of other tests, which keeps what they made.
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
    with mock_aws():
        iam, ec2 = boto3.client("iam", "us-west-2"), boto3.client("ec2", "us-west-2")
        iam.create_instance_profile(InstanceProfileName="sweepfleet")
        group = ec2.create_security_group(GroupName="sweepfleet", Description="sweepfleet")["GroupId"]
        among_members = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}
        ec2.authorize_security_group_ingress(GroupId=group, IpPermissions=[among_members])
        yield ec2
    for cached in (aws_utils.resource_cache, aws_utils.client_cache, aws_config._get_subnets_or_die):
        cached.cache_clear()


@pytest.mark.parametrize("choice", AWS)
def test_ray_bootstraps_an_aws_cluster_and_starts_a_spot_node_with_the_profile(choice, account, tmp_path):
    path = write(choice, tmp_path)
    path.write_text(path.read_text().replace("ami-REPLACE", account.describe_images()["Images"][0]["ImageId"]))

    config = commands._bootstrap_config(yaml.safe_load(path.read_text()), no_config_cache=True)
    gpu = config["available_node_types"]["gpu"]
    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    [node] = provider.create_node(gpu["node_config"], {"ray-user-node-type": "gpu"}, 1)

    [instance] = account.describe_instances(InstanceIds=[node])["Reservations"][0]["Instances"]
    assert instance["InstanceLifecycle"] == "spot"
    assert instance["IamInstanceProfile"]["Arn"].endswith("/sweepfleet")
    [group] = account.describe_security_groups(GroupIds=gpu["node_config"]["SecurityGroupIds"])["SecurityGroups"]
    assert group["GroupName"] == "sweepfleet"
    assert not any(rule["IpRanges"] for rule in group["IpPermissions"])
    [ours] = node_types(path, live=False)
    assert ours.size.as_ray() == {name: gpu["resources"][name] for name in ("CPU", "GPU", "memory")}


def test_ray_s_kuberay_autoscaler_reads_the_manifest_as_the_planner_does(tmp_path):
    volume, cluster = documents("kuberay")
    cluster["metadata"]["namespace"] = "default"

    theirs = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]

    [ours] = node_types(write("kuberay", tmp_path), live=False)
    assert (ours.size.as_ray(), ours.maximum) == (theirs["gpu"]["resources"], theirs["gpu"]["max_workers"])
    assert (theirs["headgroup"]["resources"]["CPU"], theirs["pull"]["resources"]["pull"]) == (0, 4)
    for group in (cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        assert pod["volumes"][0]["persistentVolumeClaim"]["requestName"] == volume["metadata"]["name"]
        assert {"name": "RAY_AUTH_MODE", "value": "token"} in pod["containers"][0]["env"]


def test_the_local_launcher_refuses_another_kind_of_config(tmp_path, capsys):
    assert local.main([str(write("aws-s3", tmp_path))]) == 2
    assert "not a local cluster's config" in capsys.readouterr().err
