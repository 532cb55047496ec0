"""One fleet's promotions and forecasts through several nights, on a real cluster. The tests run in order."""

import pytest

import sweepfleet as sf
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from tests.support.forecasts import read_forecasts
from tests.support.workspace import by_region, statuses

# A model is the first of its rows' units, and the last row is the truth that it is held to.
CODE = """
import pandas as pd
import pyarrow as pa

def prepare(data):
    units = data.table()["units"].to_pylist()
    data.save(scale=10 * units[0])
    return units

def train(config, data):
    note(data, x=config["x"], day=str(data.params["run_date"]))
    report(100 + config["x"], saved=data.prepared[0] + (0.5 if data.final else 0))

def level(model):
    return float((model.path / "saved").read_text())

def evaluate(model, data):
    note(data, "evaluate", level=level(model))
    assert level(model) != 13, "an unlucky model"
    return abs(level(model) - data.prepared[-1])

def predict(model, data):
    match data.params["mood"] if data.subset["region"] == "emea" else "fine":
        case "raises":
            raise ValueError("no holidays are known")
        case "no table":
            return [1, 2]
        case "other types":
            return pa.table({"units": ["many"]})
        case "prepared":
            return data.prepared
    return pd.DataFrame({"ahead": [1, 2], "units": level(model), "scale": model.saved["scale"]})

def last_week(data):
    return pa.table({"ahead": [1], "units": [0.0], "scale": [0]})
"""
SETTINGS = {name: name for name in ("prepare", "evaluate", "predict")} | {"promote": '"guarded"', "final_fit": True}
SETTINGS |= {"retune": '"never"', "params": {"mood": "fine"}, "warm_start": False}
SETTINGS |= {"query": '"select units from sales where region = :region order by units"'}
EMEA = {"region": "emea"}


@pytest.fixture(scope="module")
def workspace(make_workspace):
    workspace = make_workspace()
    workspace.write_fleet(CODE, **SETTINGS)
    return workspace


@pytest.fixture(autouse=True)
def in_its_folder(workspace, monkeypatch):
    monkeypatch.chdir(workspace.folder)


def night(workspace, day, sales, **request):
    workspace.set_sales(sales)
    return workspace.run(params={"run_date": f"2026-01-{day:02}"}, predict_to="forecasts", **request)


def predict(workspace, day, **request):
    request = {"predict_to": "forecasts", "trains": False, **request}
    return workspace.run(params={"run_date": f"2026-01-{day:02}", **request.pop("params", {})}, **request)


def forecasts(day):
    """The units that each region is forecast on that day."""
    return {row["region"]: row["units"] for row in read_forecasts("forecasts") if row["run_date"].day == day}


def forecast_states(state):
    return {region: each.forecast.state for region, each in by_region(state).items()}


def outcome(workspace):
    return FleetRecords(workspace.store, "demand").latest(Subset(EMEA).id)


def test_the_first_models_serve_unjudged_and_their_final_fits_are_predicted_with_what_prepare_saved(workspace):
    state = night(workspace, 1, {"amer": [5, 20], "emea": [5, 20]})

    model = by_region(state)["emea"].model
    assert [(each.promoted, each.serving == each.model) for each in state.subsets] == [(True, True)] * 2
    assert workspace.journal.read(event="evaluate") == []
    rows = [row for row in read_forecasts("forecasts") if row["region"] == "emea"]
    assert [(row["ahead"], row["units"], row["scale"], row["mood"], row["model_id"]) for row in rows] == [
        (1, 5.5, 50, "fine", model),
        (2, 5.5, 50, "fine", model),
    ]


def test_a_model_that_is_worse_on_tonight_s_rows_is_held_back_and_the_serving_one_is_predicted(workspace):
    state = night(workspace, 2, {"amer": [4, 20], "emea": [1, 20]})

    amer, emea = (each.verdict for each in state.subsets)
    assert (amer.serves, amer.score, amer.rival_score) == (True, 16, 15)
    assert (emea.serves, emea.score, emea.rival_score) == (False, 19, 15)
    assert [each["level"] for each in workspace.journal.read(event="evaluate", region="emea")] == [1, 5]
    assert (forecasts(1), forecasts(2)) == ({"amer": 5.5, "emea": 5.5}, {"amer": 4.5, "emea": 5.5})
    assert workspace.saved("emea") == "5.5"


def test_the_same_night_again_judges_nothing_and_doubles_no_row(workspace):
    before, noted = read_forecasts("forecasts"), workspace.journal.read()

    state = workspace.run(params={"run_date": "2026-01-02"}, predict_to="forecasts")

    assert (set(statuses(state).values()), set(forecast_states(state).values())) == ({"unchanged"}, {"done"})
    assert (read_forecasts("forecasts"), workspace.journal.read()) == (before, noted)


def test_evaluate_that_raises_on_the_new_model_holds_it_back_and_says_so(workspace):
    state = night(workspace, 3, {"emea": [13, 20]})

    assert (statuses(state), state.subsets[0].promoted, forecasts(3)) == ({"emea": "done"}, False, {"emea": 5.5})
    assert "held back" in state.warnings[0]
    assert "an unlucky model" in state.warnings[0]


def test_evaluate_that_raises_only_on_the_serving_model_holds_the_new_one_back_and_says_so(workspace):
    sf.promote("demand", subset=EMEA)

    state = night(workspace, 4, {"emea": [2, 20]})

    assert (state.subsets[0].promoted, forecasts(4)) == (False, {"emea": 13.5})
    assert "the serving model could not be evaluated" in state.warnings[0]


def test_a_rollback_names_the_forecasts_to_replace_and_no_rerun_undoes_it(workspace):
    sf.promote("demand", subset=EMEA)
    predict(workspace, 4)
    serving = outcome(workspace).serving

    done = sf.rollback("demand", subset=EMEA)
    state = workspace.run(params={"run_date": "2026-01-04"}, predict_to="forecasts")

    [forecast] = done.forecasts
    assert (forecast.model, forecast.params["run_date"], forecast.rows) == (serving.model.id, "2026-01-04", 2)
    assert (statuses(state), forecasts(4)) == ({"emea": "unchanged"}, {"emea": 13.5})


def test_a_pinned_subset_is_trained_and_keeps_its_model(workspace):
    pinned = sf.promote("demand", subset=EMEA, model=outcome(workspace).winner.id, pin=True).serving

    [emea] = night(workspace, 5, {"emea": [20, 20]}).subsets

    assert (emea.state, emea.serving, emea.verdict.why) == ("done", pinned, "the subset is pinned")
    sf.promote("demand", subset=EMEA, pin=False)


@pytest.mark.parametrize(("day", "flags"), [(6, {"no_promote": True}), (1, {})])
def test_a_look_at_the_past_changes_neither_what_serves_nor_the_nights(workspace, day, flags):
    before = outcome(workspace)
    workspace.set_sales({"emea": [18, 18 + day]})

    [emea] = workspace.run(params={"run_date": f"2026-01-{day:02}"}, **flags).subsets

    after = outcome(workspace)
    assert (emea.state, emea.promoted, after.backtest.id) == ("done", False, emea.model)
    assert (after.serving, after.winner, after.nights) == (before.serving, before.winner, before.nights)


@pytest.mark.parametrize(
    ("mood", "cause"),
    [("raises", "ValueError: no holidays are known"), ("other types", "has text there")],
)
def test_a_forecast_that_fails_names_the_cause_and_the_others_go_on(workspace, mood, cause):
    workspace.set_sales({"amer": [1, 2], "emea": [1, 2]})

    state = predict(workspace, 7, params={"mood": mood})

    assert forecast_states(state) == {"amer": "done", "emea": "failed"}
    assert cause in by_region(state)["emea"].forecast.error.summary
    assert forecasts(7).keys() == {"amer"}


def test_a_subset_with_no_model_fails_until_the_fleet_has_a_fallback_which_trains_nothing(workspace):
    workspace.set_sales({"amer": [4, 20], "polar": [1]})
    subsets = [{"region": region} for region in ("amer", "polar", "gone")]
    without = predict(workspace, 8, subsets=subsets)

    workspace.write_fleet(CODE.replace('"ahead": [1, 2]', '"ahead": [1, 3]'), **SETTINGS, fallback="last_week")
    trained = workspace.run(params={"run_date": "2026-01-02"}, subsets=subsets[:1])
    state = predict(workspace, 8, subsets=subsets)

    assert forecast_states(without) == {"amer": "done", "polar": "no_model", "gone": "empty"}
    assert forecast_states(state) == {"amer": "done", "polar": "fallback", "gone": "empty"}
    assert statuses(trained) == {"amer": "unchanged"}
    rows = [row for row in read_forecasts("forecasts") if row["run_date"].day == 8]
    assert sorted((row["region"], row["ahead"], bool(row["model_id"])) for row in rows) == [
        ("amer", 1, True),
        ("amer", 3, True),
        ("polar", 1, False),
    ]


def test_a_target_that_cannot_be_written_is_refused_before_anything_is_trained(workspace):
    workspace.write("taken", "a file")
    workspace.set_sales({"emea": [7, 7]})

    with pytest.raises(sf.SweepfleetError, match="taken/forecasts cannot be written"):
        workspace.run(predict_to="taken/forecasts")

    records = FleetRecords(workspace.store, "demand")
    assert records.batch(records.last_batch("training")).lanes == ()


def test_a_function_as_promote_is_given_both_models_with_their_scores_on_tonight_s_rows(workspace):
    rule = "lambda new, old: (new.score, old.score, level(old)) == (19, 18, 2)"
    workspace.write_fleet(CODE, **SETTINGS | {"promote": rule})

    [emea] = night(workspace, 9, {"emea": [1, 20]}).subsets

    assert (emea.promoted, emea.verdict.why) == (True, "promote returned True")


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        (["--config", '{"x": 0.25}'], "loss 100.2"),
        (["--final"], "The final fit saved a model."),
        (["--evaluate"], "loss 19"),
        (["--predict"], "predict gave 2 rows."),
    ],
)
def test_try_runs_each_function_of_the_fleet_in_this_process(workspace, command, flags, shown):
    assert shown in command("try", "fleet.py", "--subset", "region=emea", *flags).out


@pytest.mark.parametrize(("mood", "cause"), [("no table", "a list, which is no table"), ("prepared", "data.save")])
def test_try_names_the_cause_of_a_failed_forecast(workspace, command, mood, cause):
    assert cause in command("try", "fleet.py", "--predict", "--param", f"mood={mood}", status=1).err


def test_try_best_takes_the_serving_model_s_config(workspace, command):
    assert command("try", "fleet.py", "--best", "--json").json["config"] == outcome(workspace).serving.model.config
