"""Keeps the secrets in `cluster.runtime_env` out of the store and out of messages."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ray.runtime_env import RuntimeEnv

from sweepfleet.base.errors import SweepfleetError

_SECRET_NAME = re.compile(r"secret|token|pass|pwd|key|credential|auth|dsn|private|cookie|webhook", re.IGNORECASE)
_SWITCH = re.compile(r"true|false|yes|no|on|off|\d{0,3}", re.IGNORECASE)
# pip fills in ${NAME} on the node, so a login that ends in one holds no secret.
_LOGIN_IN_URL = re.compile(r"(?<!ssh)://[^/\s@\"]*[^/\s@\"}]@|[?&](token|key|sig\w*|x-amz-\w+)=(?!\$\{)", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"PRIVATE KEY|(?i:password|pwd)=|(?=\w*\d)(?=\w*[A-Za-z])[^\W_]{20}")


def checked(runtime_env: Mapping[str, Any]) -> dict[str, Any]:
    """Give it in Ray's own form, in which a requirements file has been read, so that it holds on another machine."""
    secret_variables(runtime_env)
    try:
        return dict(RuntimeEnv(**runtime_env).to_dict())
    except (OSError, TypeError, ValueError) as error:
        raise SweepfleetError(f"Ray refuses cluster.runtime_env: {redacted(str(error), runtime_env)}") from None


def secret_variables(runtime_env: Mapping[str, Any]) -> dict[str, str]:
    """The `env_vars` that look like secrets, by their name or by their value."""
    variables = runtime_env.get("env_vars", {})
    if not isinstance(variables, Mapping) or not all(isinstance(value, str) for value in variables.values()):
        raise SweepfleetError('cluster.runtime_env.env_vars takes names and text, such as { OMP_NUM_THREADS = "1" }.')
    return {
        name: value
        for name, value in variables.items()
        if not _SWITCH.fullmatch(value)
        and (_SECRET_NAME.search(name) or _SECRET_VALUE.search(value) or _LOGIN_IN_URL.search(value))
    }


def without_secrets(runtime_env: Mapping[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Give what may be stored, and the names of the variables that were taken out."""
    rest, secrets = checked(runtime_env), secret_variables(runtime_env)
    if secrets:
        rest["env_vars"] = {name: value for name, value in rest["env_vars"].items() if name not in secrets}
    for key, value in rest.items():
        if _LOGIN_IN_URL.search(json.dumps(value, default=str)):
            raise SweepfleetError(
                f"cluster.runtime_env.{key} has a URL with a login in it, which a deployment would store. "
                "Write ${NAME} in place of the secret, and set NAME on the nodes."
            )
    return rest, tuple(sorted(secrets))


def with_secrets(runtime_env: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Put back what `without_secrets` took out, from this process's environment."""
    secrets = {name: os.environ.get(name, "") for name in names}
    if missing := [name for name, value in secrets.items() if not value]:
        raise SweepfleetError(
            f"The fleet needs {', '.join(missing)} for cluster.runtime_env.env_vars, and a deployment stores no "
            "secrets. Add that to the Prefect worker's environment."
        )
    return {**runtime_env, "env_vars": {**runtime_env.get("env_vars", {}), **secrets}} if secrets else dict(runtime_env)


def redacted(text: str, runtime_env: Mapping[str, Any]) -> str:
    """Ray's errors may quote the whole runtime environment."""
    for value in secret_variables(runtime_env).values():
        text = text.replace(value, "***")
    return re.sub(r"://[^/\s@]+@", "://***@", text)
