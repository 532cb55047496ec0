"""Ready cluster configs, each with the sweepfleet.toml that goes with it."""

import re
from importlib.resources import files

from sweepfleet.base.errors import SweepfleetError, did_you_mean

CHOICES = {
    "aws-efs": "AWS with spot GPU nodes from zero, and the store on EFS",
    "aws-s3": "AWS with spot GPU nodes from zero, and the store on S3",
    "kuberay": "Kubernetes with KubeRay, GPU pods from zero, and the store on a shared volume",
    "local": "Ray's real autoscaler on this machine, with logical GPUs, for rehearsal",
}

_NAME_IN_FILES = "my-project"
# KubeRay adds suffixes to the name, and Kubernetes allows 63 characters in all.
_LONGEST_NAME = 30


def render(choice: str, project_name: str) -> dict[str, str]:
    """Give the text of each file that a project needs to run on the chosen cluster, by file name."""
    if choice not in CHOICES:
        hint = did_you_mean(choice, CHOICES)
        raise SweepfleetError(f'There is no cluster config "{choice}".{hint} Choose from {", ".join(CHOICES)}.')
    name = _cluster_name(project_name)
    sources = {"cluster.yaml": f"{choice}.yaml", "sweepfleet.toml": f"{choice}.toml"}
    return {
        target: files(__name__).joinpath(source).read_text(encoding="utf-8").replace(_NAME_IN_FILES, name)
        for target, source in sources.items()
    }


def _cluster_name(project_name: str) -> str:
    """Make a name that AWS, Ray and Kubernetes all take, and that YAML reads as text."""
    words = re.findall(r"[a-z0-9]+", project_name.lower())
    return "-".join(["sweepfleet", *words])[:_LONGEST_NAME].rstrip("-")
