"""The commands of "AWS, from an empty account", in order. AWS is moto, and the head is a folder."""

import os
import re
import shlex
import shutil
import subprocess
import tomllib
from importlib.metadata import version
from pathlib import Path

import boto3
import pytest
import yaml
from ray.autoscaler._private import commands
from ray.autoscaler._private.aws import config as aws_config
from ray.autoscaler._private.aws import utils as aws_utils
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

from sweepfleet.cli import app
from sweepfleet.orchestrator.capacity import node_types
from tests.support.daemons import BIN

DOCS = Path(__file__).parents[2] / "docs"
STAND_INS = """
set -eu
aws() { command aws --endpoint-url "$AWS_ENDPOINT_URL" "$@"; }
pip() { [ "$1 $2 $3" = "wheel --no-deps --wheel-dir" ] && touch "$4/$WHEEL"; }
ray() {
  case $1 in
    get-auth-token) mkdir -p ~/.ray && echo token > ~/.ray/auth_token ;;
    up) [ "$2" = --yes ] && [ -f "$3" ] ;;
    rsync-up) cp -r "$3" "${4/#\\~/$HEAD}" ;;
    exec) (bash() { :; }; prefect() { :; }; sweepfleet() { echo "$PWD ${*@Q}" >> "$HEAD/ran"; }
      cd "$HEAD"; eval "$3") ;;
    *) false ;;
  esac
}
"""

pytestmark = pytest.mark.skipif(not shutil.which("aws"), reason="needs the AWS CLI")


def blocks(page, heading):
    section = (DOCS / page).read_text().partition(f"\n## {heading}")[2].partition("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


@pytest.fixture(scope="module")
def account(s3_server, tmp_path_factory):
    """Follows the page once, taking both kinds of store. Gives its EC2, and the home folder."""
    home, ec2 = tmp_path_factory.mktemp("home"), boto3.Session().client("ec2", "us-west-2")
    values, project, group, profile, efs, s3, up, run = blocks("clusters.md", "AWS, from an empty account")
    nightly = "".join(blocks("deploying.md", "From an empty AWS account"))
    script = f"{STAND_INS}{values}IMAGE={ec2.describe_images()['Images'][0]['ImageId']}\n{group}{profile}"
    for store, steps in (("efs", efs), ("s3", s3)):
        script += f"STORE={store} HEAD=~/{store}/head; mkdir -p $HEAD; cd ~/{store}\n{project}{steps}{up}{run}{nightly}"
    wheel = f"sweepfleet-{version('sweepfleet')}-py3-none-any.whl"
    environment = os.environ | {"HOME": str(home), "PATH": f"{BIN}:{os.environ['PATH']}", "WHEEL": wheel}

    done = subprocess.run(["bash", "-c", script], env=environment, cwd=home, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    yield ec2, home
    for cached in (aws_utils.resource_cache, aws_utils.client_cache, aws_config._get_subnets_or_die):
        cached.cache_clear()


@pytest.mark.parametrize("store", ["efs", "s3"])
def test_ray_starts_a_spot_node_from_the_config_that_the_page_fills_in(account, store, monkeypatch):
    ec2, home = account
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home / store / "demand")
    written = yaml.safe_load(Path("cluster.yaml").read_text())
    assert "REPLACE" not in f"{written} {tomllib.loads(Path('sweepfleet.toml').read_text())}"
    assert Path(re.search(r"\$HOME/(.*\.whl)", written["head_setup_commands"][0])[1]).is_file()
    assert all(Path(each).expanduser().exists() for each in written["file_mounts"].values())

    config = commands._bootstrap_config(written, no_config_cache=True)
    gpu = config["available_node_types"]["gpu"]
    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    [node] = provider.create_node(gpu["node_config"], {"ray-user-node-type": "gpu"}, 1)

    [instance] = ec2.describe_instances(InstanceIds=[node])["Reservations"][0]["Instances"]
    assert instance["InstanceLifecycle"] == "spot"
    assert instance["IamInstanceProfile"]["Arn"].endswith("/sweepfleet")
    [group] = ec2.describe_security_groups(GroupIds=gpu["node_config"]["SecurityGroupIds"])["SecurityGroups"]
    assert group["GroupName"] == "sweepfleet"
    assert [each["CidrIp"] for rule in group["IpPermissions"] for each in rule["IpRanges"]] == ["203.0.113.7/32"]
    [ours] = node_types(Path("cluster.yaml"), live=False)
    assert ours.size.as_ray() == {name: gpu["resources"][name] for name in ("CPU", "GPU", "memory")}


@pytest.mark.parametrize("store", ["efs", "s3"])
def test_the_head_has_the_fleet_and_the_rows_that_the_page_runs_there(account, store, command, monkeypatch, tmp_path):
    run, deploy = (shlex.split(line) for line in (account[1] / store / "head" / "ran").read_text().splitlines())
    monkeypatch.chdir(run[0])
    if store == "efs":
        monkeypatch.setenv("SWEEPFLEET_STORE", str(tmp_path))

    app.parse_args(deploy[1:], exit_on_error=False, print_error=False)
    assert (run[:2], deploy[2]) == ([deploy[0], "run"], run[2])
    assert len(command("plan", *run[2:], "--json").json["subsets"]) == 3
