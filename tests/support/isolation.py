"""Keeps this process, and every process that it starts, on loopback and out of the user's own folders."""

import atexit
import os
import secrets
import shutil
import tempfile

_HOME = tempfile.mkdtemp(prefix="sweepfleet-tests-")
atexit.register(shutil.rmtree, _HOME, ignore_errors=True)

for name in [name for name in os.environ if name.startswith(("SWEEPFLEET_", "PREFECT_", "RAY_ADDRESS"))]:
    if not name.startswith("SWEEPFLEET_TEST_"):
        del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    PREFECT_HOME=f"{_HOME}/prefect",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    RAY_AUTH_MODE="token",
    RAY_AUTH_TOKEN=secrets.token_hex(16),
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    # At Ray's usual low priority, lanes would starve beside the other tests' processes.
    RAY_worker_niceness="0",
    # A Ray head asks the clouds' metadata addresses where it is, and has no switch for that. This port is closed.
    http_proxy="http://127.0.0.1:1",
    no_proxy="127.0.0.1,localhost",
    SNOWFLAKE_DISABLE_PLATFORM_DETECTION="true",
)
