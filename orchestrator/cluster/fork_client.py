"""What a raylet on this machine runs to start a process: it asks a fork server for one, or else does as Ray would.

It is run as a script before Ray's own, and imports next to nothing, since every process waits for it.
"""

import json
import os
import socket
import sys

_SERVER = "SWEEPFLEET_FORK_SERVER"
_CONTEXT = "--serialized-runtime-env-context="


def _is_forked(arguments: list[str]) -> bool:
    context = json.loads(next((each.removeprefix(_CONTEXT) for each in arguments if each.startswith(_CONTEXT)), "{}"))
    variables = context.get("env_vars", {})
    # What follows the script that sets up the runtime environment is the worker's own command, with two more options.
    command = [each for each in arguments[1:] if not each.startswith((_CONTEXT, "--language="))]
    if _SERVER not in variables or context.get("command_prefix") or not command[0].endswith(".py"):
        return False
    request = {"command": command, "environment": {**os.environ, **variables}}
    try:
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(variables[_SERVER])
            server.sendall(json.dumps(request).encode())
            server.shutdown(socket.SHUT_WR)
            return bool(server.recv(1))
    except OSError:
        return False


if __name__ == "__main__" and not _is_forked(sys.argv[1:]):
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
