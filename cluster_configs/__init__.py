"""Ready cluster configs, each with the sweepfleet.toml that goes with it."""

import re
import sys
from importlib.metadata import version
from importlib.resources import files

from sweepfleet.base.errors import SweepfleetError, did_you_mean

CHOICES = {
    "aws-efs": "AWS with spot GPU nodes from zero, and the store on EFS",
    "aws-s3": "AWS with spot GPU nodes from zero, and the store on S3",
    "kuberay": "Kubernetes with KubeRay, GPU pods from zero, and the store on a shared volume",
    "local": "Ray's real autoscaler on this machine, with logical GPUs, for rehearsal",
}

# KubeRay adds suffixes to the name, and Kubernetes allows 63 characters in all.
_LONGEST_NAME = 30


def render(choice: str, project_name: str) -> dict[str, str]:
    """Give the text of each file that a project needs to run on the chosen cluster, by file name.

    The cluster gets this machine's versions of Python, Ray and sweepfleet, since a batch needs the same on both.
    """
    if choice not in CHOICES:
        hint = did_you_mean(choice, CHOICES)
        raise SweepfleetError(f'There is no cluster config "{choice}".{hint} Choose from {", ".join(CHOICES)}.')
    blanks = {
        "my-project": _cluster_name(project_name),
        "PYTHON_VERSION": f"{sys.version_info.major}.{sys.version_info.minor}",
        "RAY_VERSION": version("ray"),
        "SWEEPFLEET_VERSION": version("sweepfleet"),
    }
    texts = {
        "cluster.yaml": re.sub("|".join(blanks), lambda blank: blanks[blank[0]], _read(f"{choice}.yaml")),
        "sweepfleet.toml": _read(f"{choice}.toml"),
    }
    if choice.startswith("aws-"):
        texts["node/node.sh"] = _read("node.sh")
        texts["node/constraints.txt"] = re.sub(r"(?m)^ray==.*", f"ray=={version('ray')}", _read("constraints.txt"))
    return texts


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _cluster_name(project_name: str) -> str:
    """Make a name that AWS, Ray and Kubernetes all take, and that YAML reads as text."""
    words = re.findall(r"[a-z0-9]+", project_name.lower())
    return "-".join(["sweepfleet", *words])[:_LONGEST_NAME].rstrip("-")
