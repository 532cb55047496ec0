"""What counts as a score, without a cluster. `try` uses the same code as a lane."""

import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from sweepfleet.base.numbers import as_score
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.journal.attempts import Attempt, download_checkpoint
from sweepfleet.orchestrator.lanes.faults import classify
from sweepfleet.orchestrator.lanes.scoring import limit_is_reached
from tests.search.test_schedulers import iterations, made
from tests.support.workspace import Workspace

HALVES = [0.5, Decimal("0.5"), Fraction(1, 2), pa.scalar(0.5), pa.scalar(Decimal("0.5")), np.float16(0.5)]
HALVES += [np.array([[0.5]]), np.ma.array([0.5]), pd.Series([0.5]), torch.tensor(0.5, requires_grad=True)]
NO_SCORES = [np.ma.masked, np.ma.array([0.0], mask=True), None, pa.scalar(None, pa.float64()), pd.NA, "0.5", 1j, [0.5]]
NO_SCORES += [math.nan, -math.inf, Decimal("NaN"), Decimal("sNaN"), 10**400, np.zeros(2), np.timedelta64(1, "ns")]


@pytest.mark.parametrize("value", HALVES, ids=lambda value: type(value).__name__)
def test_any_kind_of_number_is_a_score(value):
    assert as_score(value) == 0.5


@pytest.mark.parametrize("value", NO_SCORES, ids=lambda value: type(value).__name__)
def test_nothing_else_is_a_score_or_trips_a_stop_rule(value):
    assert as_score(value) is None
    assert not limit_is_reached({"loss": 0}, {"loss": value})


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, np.ma.masked])
def test_asha_stops_a_trial_that_is_not_finite_as_the_worst_and_goes_on_judging_the_others(mode, bad):
    scheduler, sign = made("asha", mode), 1 if mode == "min" else -1

    assert [iterations(scheduler, loss, 20) for loss in (sign, bad, sign / 2, 2 * sign)] == [20, 1, 20, 1]


@pytest.mark.parametrize(
    "error",
    [
        OSError(28, "No space left on device"),
        RuntimeError("[enforce fail at inline_container.cc:664] . unexpected pos 64 vs 0"),
        RuntimeError("PytorchStreamWriter failed writing file data/0: file write failed"),
    ],
)
def test_a_full_disk_is_the_machine_s_fault_however_it_is_wrapped(error):
    wrapped = ValueError("cannot save")
    wrapped.__cause__ = error

    assert classify(error).shortage == classify(wrapped).shortage == "disk"
    assert not hasattr(classify(ValueError("cannot save")), "shortage")


def test_a_checkpoint_keeps_its_empty_and_linked_folders(tmp_path):
    for folder in ("model/assets/empty", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "elsewhere" / "weights").write_text("1")
    (tmp_path / "model" / "linked").symlink_to(tmp_path / "elsewhere")
    store = Store(str(tmp_path / "store"))

    download_checkpoint(store, Attempt(store, "1").save_checkpoint(tmp_path / "model"), tmp_path / "copy")

    assert (tmp_path / "copy/assets/empty").is_dir()
    assert (tmp_path / "copy/linked/weights").read_text() == "1"


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Workspace(tmp_path)


def test_try_scores_a_decimal_before_an_exit_and_warns_of_no_model_and_of_a_misspelt_stop_key(command, workspace):
    code = """
    import decimal, sys
    def train(config, data):
        tune.report({"loss": decimal.Decimal("0.5"), "epoch": 1})
        sys.exit(0)
    """
    workspace.write_fleet(code, stop={"epochs": 3})

    printed = command("try", "fleet.py", "--json")

    misspelt, no_model = printed.json["warnings"]
    assert (printed.json["score"], 'Did you mean "epoch"' in misspelt, "no model" in no_model) == (0.5, True, True)
    assert misspelt in printed.err


def test_plan_and_try_warn_of_a_class_that_nothing_stops(command, workspace):
    code = """
    class train(tune.Trainable):
        def setup(self, config, data): ...
        def step(self):
            assert self.iteration < 3
            return {"loss": 1}
    """
    workspace.write_fleet(code)
    assert "would run for ever" in command("plan", "fleet.py", "--json").json["warnings"][0]
    assert "would run for ever" in command("try", "fleet.py", status=1).err

    workspace.write_fleet(code.replace('"loss": 1', '"loss": 1, "done": True'))
    assert command("plan", "fleet.py", "--json").json["warnings"] == []


def test_try_says_that_a_subset_is_skipped_and_sees_the_params(command, workspace):
    code = """
    def prepare(data):
        raise sf.Skip(f"{data.params['horizon'] + 1} days from {data.params['run_date']:%d %B}")
    """
    workspace.write_fleet(code, train="lambda config, data: None", prepare="prepare", params={"horizon": 7})

    tried = command("try", "fleet.py", "--param", "horizon=14", "--param", "run_date=2026-01-31", "--json").json

    assert (tried["skipped"], tried["error"]) == ("15 days from 31 January", None)


def test_an_error_about_decimal_points_to_the_cast(command, workspace):
    code = "def train(config, data):\n    config['x'] * data.table()['price'].to_numpy()"
    workspace.write_fleet(code, query='"select units::decimal(10, 2) as price from sales where region = :region"')

    assert "::double" in command("try", "fleet.py", "--json", status=1).json["error"]
