"""Ray's Jobs API, over its REST interface.

Ray's own client has no timeouts, and lets RAY_ADDRESS override the address that it is given.
"""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.cluster.runtime_secrets import checked, redacted
from sweepfleet.orchestrator.fleet.settings import ClusterSettings

_SECONDS = 60
_LOOK_SECONDS = 3
# Ray would kill the job 3 s after asking it to stop, perhaps before its queries are aborted.
_JOB_ENVIRONMENT = {"RAY_JOB_STOP_WAIT_TIME_S": "11"}


def is_jobs_api(address: str | None) -> bool:
    return (address or "").lower().startswith(("http://", "https://"))


@dataclass(frozen=True)
class JobExit:
    stopped: bool
    exit_code: int | None
    environment_failed: bool
    message: str

    def raise_if_it_could_not_start(self, tail: str) -> None:
        """`tail` is the end of the job's output."""
        if self.environment_failed:
            raise SweepfleetError(f"cluster.runtime_env cannot be set up on the cluster's head. Mend it:\n{tail}")
        if self.exit_code == 127 or "Error while finding module specification for 'sweepfleet" in tail:
            raise SweepfleetError(
                "`python` on the cluster's head has no sweepfleet of this version. Install it there, and start Ray "
                f"with that environment first on its PATH.\n{tail}"
            )


class JobsApi:
    """Making one checks the address and the token."""

    def __init__(self, cluster: ClusterSettings) -> None:
        self._address, self._runtime_env = str(cluster.address).rstrip("/"), checked(cluster.runtime_env)
        require_no_login(self._address)
        token = _token()
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._insist("GET", "version")

    def submit(self, job: str, module_and_arguments: Sequence[str]) -> None:
        variables = {**_JOB_ENVIRONMENT, **self._runtime_env.get("env_vars", {})}
        request = {
            "submission_id": job,
            # -P keeps the head's current folder, which may hold anything, off the path.
            "entrypoint": f"exec python -P -m {shlex.join(module_and_arguments)}",
            "runtime_env": {**self._runtime_env, "env_vars": variables},
        }
        self._insist("POST", "jobs/", json=request)

    def ending(self, job: str) -> tuple[bool, JobExit | None]:
        """Say whether the API knows of the job just now, and how the job ended, if it has."""
        if (found := self._try("GET", f"jobs/{job}")) is None:
            return False, None
        if found["status"] in ("PENDING", "RUNNING"):
            return True, None
        return True, JobExit(
            stopped=found["status"] == "STOPPED",
            exit_code=found.get("driver_exit_code"),
            environment_failed=found.get("error_type") == "RUNTIME_ENV_SETUP_FAILURE",
            message=found.get("message") or "",
        )

    def stop(self, job: str) -> bool:
        return self._try("POST", f"jobs/{job}/stop") is not None

    def output(self, job: str, ending: JobExit) -> str:
        found = None if ending.exit_code is None else self._try("GET", f"jobs/{job}/logs")
        return redacted((found or {}).get("logs") or ending.message, self._runtime_env)

    def _try(self, method: str, path: str) -> dict[str, Any] | None:
        with suppress(httpx.HTTPError, ValueError):
            return dict(self._send(method, path, timeout=_LOOK_SECONDS).raise_for_status().json())
        return None

    def _insist(self, method: str, path: str, **options: Any) -> None:
        where = f'Ray\'s Jobs API at cluster.address = "{self._address}"'
        try:
            response = self._send(method, path, timeout=_SECONDS, **options)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise SweepfleetError(
                f"{where} cannot be reached ({type(error).__name__}). Start the cluster or the tunnel to it, "
                "or correct the address: it is the dashboard's, usually on port 8265."
            ) from None
        if response.status_code in (401, 403):
            raise SweepfleetError(
                f"{where} {'refused the' if self._headers else 'needs a'} token. "
                "Set RAY_AUTH_TOKEN, or RAY_AUTH_TOKEN_PATH, to the cluster's; if it has none, RAY_AUTH_MODE=disabled."
            )
        if not response.is_success:
            said = redacted(response.text.strip().rpartition("\n")[2], self._runtime_env)
            fix = "Check cluster.runtime_env." if options else "Is that the address of Ray's dashboard?"
            raise SweepfleetError(f"{where} answered {response.status_code}: {said:.300} {fix}")

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        # Loading the certificates takes far longer than a request, and plain HTTP has no use for them.
        verify = self._address.lower().startswith("https")
        return httpx.request(method, f"{self._address}/api/{path}", headers=self._headers, verify=verify, **options)


def require_no_login(address: str | None) -> None:
    if is_jobs_api(address) and "@" in urlsplit(str(address)).netloc:
        raise SweepfleetError("cluster.address has a login in it. Take that out, and set RAY_AUTH_TOKEN instead.")


def _token() -> str | None:
    """Look where Ray does."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return None
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return token
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    try:
        return Path(named or "~/.ray/auth_token").expanduser().read_text().strip()
    except OSError as error:
        if named:
            raise SweepfleetError(f"RAY_AUTH_TOKEN_PATH is {named}, which cannot be read: {error.strerror}.") from None
        return None
