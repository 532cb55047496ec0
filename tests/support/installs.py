"""Installs sweepfleet as users do, but with no package index."""

import subprocess
import sys
import sysconfig
import venv

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(requirement, folder):
    """Install into a new venv, which borrows the libraries of this one, and give its command and a user's folder."""
    venv.create(folder / "venv", symlinks=True)
    [site] = (folder / "venv").glob("lib/python*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    run(*PIP, "--python", folder / "venv/bin/python", "install", "--ignore-installed", *OFFLINE, requirement)
    for name in ("cache", "flows", "orchestrator"):
        (folder / "work" / name).mkdir(parents=True)
        (folder / "work" / name / "__init__.py").write_text("raise ImportError('this is the user\\'s own package')")
    where = run(folder / "venv/bin/python", "-c", "import sweepfleet.flows as f; print(f.__file__)")
    assert where.startswith(str(site))
    return folder / "venv/bin/sweepfleet", site
