"""CI also runs these on the oldest Ray."""

import importlib
import inspect
import re
import sys
from pathlib import Path

import pytest
import ray
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import config_parser

from sweepfleet import SweepfleetError
from sweepfleet.orchestrator.lanes import tune_adapter
from sweepfleet.orchestrator.lanes.tune_adapter import controller, releases

ROOT = Path(__file__).parents[2]


def test_the_tested_releases_are_those_that_the_project_installs():
    oldest, newest = (".".join(map(str, release)) for release in (releases.OLDEST, releases.NEWEST))

    assert f'tune]>={oldest}"' in (ROOT / "pyproject.toml").read_text()
    assert f"OLDEST_RAY := {oldest}." in (ROOT / "Makefile").read_text()
    assert f"\nray=={newest}." in (ROOT / "constraints.txt").read_text()
    assert controller.check() == []


def test_tune_s_controller_asks_nothing_new_of_its_actor_manager():
    asked = set(re.findall(r"\._actor_manager\.(\w+)", inspect.getsource(TuneController)))

    # These serve the reuse of actors and the export of trials, which are switched off.
    assert asked - set(dir(controller._HostLeases)) == {"_actor_task_events", "is_actor_failed"}


def test_tune_parses_only_max_failures_out_of_a_trial_s_command_line():
    parsed = re.findall(r"\bargs\.(\w+)", inspect.getsource(config_parser._create_trial_from_spec))

    assert parsed == ["max_failures"]


@pytest.fixture
def newer_ray(monkeypatch):
    monkeypatch.setattr(releases, "NEWEST", (2, 0))


def test_a_newer_ray_runs_a_tuner_through_the_adapter_and_gives_a_warning(cluster, newer_ray):
    [warning] = controller.check()

    assert f"this is Ray {ray.__version__}. The lanes passed their self-test" in warning


def test_a_newer_ray_that_loses_checkpoints_is_refused(cluster, newer_ray, monkeypatch):
    monkeypatch.setattr(TuneController, "_checkpoint_trial_if_needed", lambda *_, **__: None)

    with pytest.raises(SweepfleetError, match=r"do not work with Ray .* gave \['loss 1', 'loss 2', 'completed'\]"):
        controller.check()


def test_a_newer_ray_that_has_moved_a_module_is_named(newer_ray, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.tune.impl.tuner_internal", None)
    monkeypatch.delitem(sys.modules, controller.__name__)

    with pytest.raises(SweepfleetError, match=r"do not work with Ray .*tuner_internal"):
        importlib.reload(tune_adapter)
