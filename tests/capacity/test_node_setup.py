"""The AWS configs' commands, run in scratch folders. uv is real. `sudo` writes below the folder, or takes a note."""

import configparser
import platform
import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import with_envs

from sweepfleet.cluster_configs import render
from tests.support.daemons import BIN

SUDO = r"""#!/bin/bash
[[ $1 = -n && ($2 = tee || /dev/stdin -ef /dev/null) ]] || { echo "$* could ask a question" >&2; exit 1; }
shift
case $1 in
  env | loginctl | systemctl) echo "$*" >>"$ROOT/notes" ;;
  install | mkdir | sed | tee) set -- "${@/#\/etc\//$ROOT/etc/}" && exec "${@/#\/mnt\//$ROOT/mnt/}" ;;
  *) exit 1 ;;
esac
"""
RAY = '#!/bin/bash\necho "$RAY_AUTH_MODE $RAY_NODE_TYPE_NAME $RAY_OVERRIDE_RESOURCES $*"'


def publish(folder, name, number, *needs):
    info = f"{name}-{number}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{number}-py3-none-any.whl", "w") as wheel:
        needed = "".join(f"Requires-Dist: {each}\n" for each in needs)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {number}\n{needed}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


class Machine:
    def __init__(self, root, choice):
        self.root, self.home = root, root / "home"
        for folder in ("etc/systemd/system", "bin", "index", "home/node", "home/uv/bin"):
            (root / folder).mkdir(parents=True)
        (root / "etc/fstab").write_text("LABEL=root / ext4 defaults 0 1\n")
        for name, text in {"sudo": SUDO, "ray": RAY}.items():
            (root / "bin" / name).write_text(text)
            (root / "bin" / name).chmod(0o755)
        (self.home / "uv/bin/uv").symlink_to(BIN / "uv")
        for name, text in render(choice, "demand").items():
            (self.home / name).write_text(text)
        self.config = yaml.safe_load((self.home / "cluster.yaml").read_text())
        self.env = {
            "HOME": str(self.home),
            "PATH": f"{root}/bin:{Path(sys.executable).resolve().parent}:/usr/bin:/bin",
            "ROOT": str(root),
            "UV_FIND_LINKS": str(root / "index"),
            "UV_OFFLINE": "1",
            "UV_PYTHON_PREFERENCE": "only-system",
        }

    def run(self, section, **variables):
        for command in with_envs(self.config[section], variables):
            self.shell(command)

    def shell(self, command):
        done = subprocess.run(
            ["bash", "-c", command], env=self.env, cwd=self.home, input="", capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def notes(self):
        return (self.root / "notes").read_text().splitlines()

    def units(self):
        found = {}
        for file in (self.root / "etc/systemd/system").iterdir():
            found[file.stem] = configparser.ConfigParser(strict=False, interpolation=None)
            found[file.stem].read(file)
            assert f"systemctl enable {file.name}" in self.notes()
        return found


def test_a_node_that_joins_next_month_gets_the_head_s_versions_and_pip(tmp_path):
    machine = Machine(tmp_path, "aws-efs")
    index, installed = tmp_path / "index", "~/uv/bin/uv pip list --python ~/venv --format freeze; ~/venv/bin/python -V"
    publish(machine.home / "node", "sweepfleet", version("sweepfleet"), "ray", "unpinned")
    for name in ("boto3", "ray"):
        publish(index, name, version(name))
        publish(index, name, "999")
    for name in ("pip", "unpinned"):
        publish(index, name, "1")

    machine.run("head_setup_commands")
    on_head = machine.shell(installed).splitlines()
    publish(index, "unpinned", "2")
    shutil.rmtree(machine.home / "venv")
    machine.run("worker_setup_commands")

    assert {f"ray=={version('ray')}", "pip==1", "unpinned==1", f"Python {platform.python_version()}"} < set(on_head)
    assert machine.shell(installed).splitlines() == on_head
    (machine.home / "node/head-python").write_text("3.11.999")
    with pytest.raises(AssertionError, match=r"3\.11\.999"):
        machine.run("worker_setup_commands")


@pytest.mark.parametrize("choice", ["aws-efs", "aws-s3"])
def test_set_up_can_ask_nothing_and_a_second_one_leaves_one_lasting_mount(tmp_path, choice):
    machine = Machine(tmp_path, choice)

    machine.run("initialization_commands")
    machine.run("initialization_commands")

    apt = [set(note.split()) for note in machine.notes() if "apt-get" in note]
    assert [{"DEBIAN_FRONTEND=noninteractive", "NEEDRESTART_SUSPEND=1", "--yes"} < each for each in apt] == [True] * 4
    root, *added = (line.split() for line in (tmp_path / "etc/fstab").read_text().splitlines())
    assert root[1] == "/"
    assert [line[1] for line in added] == (["/mnt/efs"] if choice == "aws-efs" else [])
    assert all({"_netdev", "nofail", "lookupcache=positive"} < set(line[3].split(",")) for line in added)


def test_after_a_reboot_the_head_starts_ray_as_the_launcher_did_and_prefect_too(tmp_path):
    machine = Machine(tmp_path, "aws-efs")
    (machine.home / "venv/bin").mkdir(parents=True)
    for program in (machine.home / "venv/bin/prefect", tmp_path / "bin/curl"):
        program.symlink_to("/bin/true")

    machine.run("head_start_ray_commands", RAY_NODE_TYPE_NAME="head", RAY_OVERRIDE_RESOURCES=shlex.quote('{"CPU":0}'))
    machine.shell("bash ~/node/node.sh prefect fleets")

    units = machine.units()
    assert units.keys() == {"sweepfleet-ray", "sweepfleet-prefect-server", "sweepfleet-prefect-worker"}
    assert {unit["Unit"]["RequiresMountsFor"] for unit in units.values()} == {"/mnt/efs"}
    assert machine.shell(units["sweepfleet-ray"]["Service"]["ExecStart"]).startswith(
        'token head {"CPU":0} start --head'
    )
    if shutil.which("systemd-analyze"):
        assert machine.shell(f"systemd-analyze verify {tmp_path}/etc/systemd/system/* 2>&1") == ""


@pytest.mark.parametrize("choice", ["aws-efs", "aws-s3"])
@pytest.mark.parametrize("section", ["head_start_ray_commands", "worker_start_ray_commands"])
def test_rays_user_lingers_before_ray_starts_so_a_logout_leaves_shared_memory_alone(tmp_path, choice, section):
    machine = Machine(tmp_path, choice)

    machine.run(section, RAY_HEAD_IP="head")

    notes = machine.notes()
    user = machine.shell("id -un").strip()
    assert notes.index(f"loginctl enable-linger {user}") < notes.index("systemctl restart sweepfleet-ray.service")


@pytest.mark.parametrize("choice", ["aws-efs", "aws-s3"])
def test_the_aws_configs_nodes_watch_for_a_spot_notice(tmp_path, choice):
    machine = Machine(tmp_path, choice)

    machine.run("worker_start_ray_commands", RAY_HEAD_IP="head")

    watcher = machine.units()["sweepfleet-spot-notice"]["Service"]["ExecStart"]
    assert watcher.endswith("-m sweepfleet.cluster_configs.spot_notice http://169.254.169.254 head:6379")
