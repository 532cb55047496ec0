"""The watchdog on real processes. A script stands in for nvidia-smi."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from sweepfleet.orchestrator.lanes.watchdog import Timeout, Watchdog

SPINS = "while True: pass"
SLEEPS = "import time; time.sleep(600)"
HAS_A_CHILD = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {SPINS!r}], env={{}})"


@pytest.fixture
def objection():
    """Watch a call for forty looks, or until the watchdog objects."""

    def watch(code, *, timeout=None, reports=False, gpus=None):
        watchdog = Watchdog(0.5, has_gpu=gpus is not None)
        watchdog.gpus = gpus
        host = psutil.Popen(
            [sys.executable, "-c", code], env=os.environ | watchdog.environment(), stdin=subprocess.DEVNULL
        )
        watchdog.begin("predict", Timeout("prepare_timeout", timeout))
        try:
            for _ in range(40):
                time.sleep(0.05)
                if reports:
                    watchdog.reported()
                if found := watchdog.objection():
                    return found
            return None
        finally:
            for process in (*host.children(recursive=True), host):
                process.kill()
            host.wait()

    return watch


def test_an_idle_call_fails_with_the_setting_that_would_allow_it(objection):
    assert "predict used no CPU or GPU and reported nothing" in (found := objection(SLEEPS))
    assert "set prepare_timeout" in found


@pytest.mark.parametrize(
    ("code", "options"), [(SPINS, {}), (HAS_A_CHILD, {}), (SLEEPS, {"reports": True}), (SLEEPS, {"timeout": 600})]
)
def test_a_call_that_computes_or_reports_or_has_a_timeout_goes_on(objection, code, options):
    assert objection(code, **options) is None


def test_a_timeout_ends_a_busy_call_too(objection):
    assert "predict ran for longer than prepare_timeout" in objection(SPINS, timeout=0.2, reports=True)


def test_only_the_host_s_own_gpu_keeps_its_call_alive(objection, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\nif [ "$3" = --id=1 ]; then echo 0; else echo 85; fi\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    assert objection(SLEEPS, gpus=["0"]) is None
    assert objection(SLEEPS, gpus=["1"])
