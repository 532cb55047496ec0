"""A Prefect work pool, and whether the runs that it starts will have sweepfleet."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import WorkPool
from prefect.exceptions import ObjectNotFound

from sweepfleet.base.errors import SweepfleetError, did_you_mean

_PREFECTS_OWN_IMAGE = re.compile(r"(^|/)prefecthq/")


@dataclass(frozen=True)
class Pool:
    found: WorkPool

    @property
    def takes_image(self) -> bool:
        """Whether its runs are containers whose image a deployment may choose, as with Docker, Kubernetes and ECS."""
        return "image" in self._variables

    def with_image(self, job_variables: Mapping[str, Any], image: str | None) -> dict[str, Any]:
        """Give a deployment's job variables, with `image` if there is one. Refuse those that cannot start a run."""
        name, kind = self.found.name, self.found.type
        if image and not self.takes_image:
            raise SweepfleetError(f'The {kind} pool "{name}" takes no image. Leave out --image.')
        if image:
            return {**job_variables, "image": image}
        defaults = {key: variable.get("default") for key, variable in self._variables.items()}
        if self.takes_image and not _may_have_sweepfleet(defaults | dict(job_variables)):
            raise SweepfleetError(
                f'The {kind} pool "{name}" would start each run in Prefect\'s own image, which lacks sweepfleet. '
                "Add --image IMAGE, for one that has sweepfleet and the libraries that your fleet's file imports."
            )
        return dict(job_variables)

    def warnings(self) -> list[str]:
        pool = self.found
        if pool.is_push_pool or pool.is_managed_pool or (pool.status and pool.status.value == "READY"):
            return []
        return [
            f'No Prefect worker is taking runs from "{pool.name}". Start one: prefect worker start --pool {pool.name}'
        ]

    @property
    def _variables(self) -> dict[str, Any]:
        return dict(self.found.base_job_template.get("variables", {}).get("properties", {}))


def find_pool(client: SyncPrefectClient, name: str) -> Pool:
    pools = {each.name: each for each in client.read_work_pools()}
    try:
        return Pool(pools.get(name) or client.read_work_pool(name))
    except ObjectNotFound:
        raise SweepfleetError(
            f'Prefect has no work pool "{name}".{did_you_mean(name, pools)} '
            f"To make it: prefect work-pool create --type process {name}"
        ) from None


def _may_have_sweepfleet(variables: Mapping[str, Any]) -> bool:
    """Prefect's images install `pip_packages` and EXTRA_PIP_PACKAGES, and a task definition on ECS names an image."""
    image = variables.get("image")
    return bool(
        (image and not _PREFECTS_OWN_IMAGE.search(image))
        or variables.get("task_definition_arn")
        or variables.get("pip_packages")
        or (variables.get("env") or {}).get("EXTRA_PIP_PACKAGES")
    )
