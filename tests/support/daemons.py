"""Programs that run beside a test, and end with it."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent


@contextmanager
def daemon(command, log, env, cwd=None):
    """Run a program of this environment. Afterwards, kill it and all that it has started."""
    environment = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **env}
    with Path(log).open("ab") as output:
        process = subprocess.Popen(
            [BIN / command[0], *map(str, command[1:])],
            cwd=cwd or Path(log).parent,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            for each in (process, *descendants(process.pid)):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()


def descendants(pid):
    return psutil.Process(pid).children(recursive=True)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
