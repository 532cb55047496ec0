"""Runs Ray's real autoscaler on this machine: `python -m sweepfleet.cluster_configs.local cluster.yaml`."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from sweepfleet.base.errors import SweepfleetError

_RAY = (sys.executable, "-m", "ray.scripts.scripts")
_READY = "Ray runtime started"
_START_SECONDS = 180


@dataclass(frozen=True)
class LocalCluster:
    address: str
    config: Path
    env: dict[str, str]
    """What another process needs in its environment to join."""
    head: "subprocess.Popen[bytes]"


@contextlib.contextmanager
def running(config: Path, *options: str, env: Mapping[str, str] | None = None) -> Iterator[LocalCluster]:
    """Start the cluster of `config`, with more `options` and `env` for `ray start`, and end all of it afterwards."""
    address, head_id = _read(config)
    client_env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _token(), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    head_env = {
        "PYTHONUNBUFFERED": "1",
        "RAY_CLOUD_INSTANCE_ID": head_id,
        "RAY_FAKE_CLUSTER": "1",
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head_id,
        "RAY_enable_autoscaler_v2": "1",
    }
    # A short path, since Ray keeps its sockets there.
    with tempfile.TemporaryDirectory(prefix="sf", dir="/tmp", ignore_cleanup_errors=True) as folder:
        log = Path(folder, "start.log")
        command = [*_RAY, "start", "--head", "--block", "--num-cpus=0", "--num-gpus=0", "--disable-usage-stats"]
        command += [f"--port={address.rpartition(':')[2]}", f"--autoscaling-config={config.resolve()}"]
        command += [f"--temp-dir={folder}", "--object-store-memory=100000000", *options]
        with log.open("wb") as output:
            head = subprocess.Popen(
                command,
                env={**os.environ, **client_env, **head_env, **(env or {})},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            _await_start(head, log)
            yield LocalCluster(address, config, client_env, head)
        finally:
            # `ray stop` would end every other Ray on this machine too.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(head.pid, signal.SIGKILL)
            head.wait()


def _read(config: Path) -> tuple[str, str]:
    try:
        provider = yaml.safe_load(config.read_bytes())["provider"]
        return str(provider["gcs_address"]), str(provider["head_node_id"])
    except (OSError, yaml.YAMLError, KeyError, TypeError) as error:
        raise SweepfleetError(
            f"{config} is not a local cluster's config ({error}). `sweepfleet init` can write one."
        ) from None


def _token() -> str:
    """The user's own Ray token, made if there is none, so that clients need no setting."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token
    with contextlib.suppress(FileNotFoundError):
        return Path(os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")).expanduser().read_text().strip()
    command = [*_RAY, "get-auth-token", "--generate"]
    env = {**os.environ, "RAY_AUTH_MODE": "token"}
    return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout.split()[-1]


def _await_start(head: "subprocess.Popen[bytes]", log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while _READY not in (output := log.read_text(errors="replace")):
        if head.poll() is not None or time.monotonic() > deadline:
            raise SweepfleetError(f"Ray did not start. If the port is taken, change gcs_address. Ray said:\n{output}")
        time.sleep(0.1)


def main(arguments: list[str]) -> int:
    if len(arguments) != 1:
        print("usage: python -m sweepfleet.cluster_configs.local cluster.yaml", file=sys.stderr)
        return 2
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        with running(Path(arguments[0])) as cluster:
            print(f"The cluster is at {cluster.address}. Ctrl-C ends it.", flush=True)
            return cluster.head.wait()
    except SweepfleetError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
