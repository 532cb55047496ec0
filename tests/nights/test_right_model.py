"""Which model serves, and which one makes a forecast."""

from datetime import UTC, datetime, timedelta

import pytest

import sweepfleet as sf
from tests.nights.shop import LOG

EMEA = {"region": "emea"}
TODAY = datetime.now(UTC).date()


def serving():
    return sf.results("demand").best(EMEA).id


def one(document):
    [subset] = document["subsets"]
    return subset


def two_nights(shop):
    """The night of the 6th forecasts 10, and that of the 11th 30. A model of the 8th would forecast 20."""
    shop.sell(10, 5)
    first = one(shop.run(6))["model"]
    shop.sell(20, 7)
    shop.sell(30, 10)
    return first, one(shop.run(11))["model"]


# No forecast sees the future


@pytest.mark.parametrize("retune", [None, "never"])
@pytest.mark.parametrize("verb", ["run", "predict"])
def test_a_backfill_leaves_issued_rows_unless_accepted_and_never_uses_a_later_model(make_shop, verb, retune):
    shop = make_shop(retune=retune)
    _, latest = two_nights(shop)
    issued = shop.forecasts()
    shop.sell(15, 5)

    again = getattr(shop, verb)(6)
    assert (one(again).get("forecast", one(again))["status"], shop.forecasts()) == ("kept", issued)
    assert "--accept" in " ".join(again["warnings"])

    getattr(shop, verb)(6, "--accept")
    assert (shop.units(), serving()) == ({6: 15 if verb == "run" else 10, 11: 30}, latest)


@pytest.mark.parametrize(("verb", "units"), [("run", 20), ("predict", 10)])
def test_a_date_with_no_rows_gets_a_model_of_its_time(make_shop, verb, units):
    shop = make_shop()
    two_nights(shop)

    getattr(shop, verb)(8)

    assert shop.units() == {6: 10, 8: units, 11: 30}


def test_a_date_before_every_model_gets_no_forecast_from_them(make_shop):
    shop = make_shop()
    shop.sell(5, 1)
    two_nights(shop)

    forecast = one(shop.predict(3, status=1))

    assert (forecast["status"], "trained for a later date" in forecast["error"]) == ("no_model", True)
    assert shop.units().keys() == {6, 11}


@pytest.mark.parametrize("verb", ["run", "predict"])
def test_a_backfill_does_not_bring_back_a_model_that_was_rolled_back(make_shop, verb):
    shop = make_shop()
    two_nights(shop)
    sf.rollback("demand", subset=EMEA)
    shop.sell(40, 12)
    shop.run(13)

    getattr(shop, verb)(11, "--accept")

    assert shop.units() == {6: 10, 11: 10, 13: 40}


def test_a_backfill_does_not_serve_although_the_latest_night_s_model_was_held_back(make_shop):
    shop = make_shop(promote="guarded")
    first, _ = two_nights(shop)
    shop.sell(10, 7)

    shop.run(8)

    assert (serving(), sf.results("demand").best(EMEA).params["run_date"]) == (first, "2026-01-06")


def test_a_date_over_a_day_ahead_needs_accept_and_freezes_nothing(make_shop, command, trials):
    shop = make_shop(retune="7d")
    shop.sell(10, 1)
    assert "--accept" in shop.run("2062-01-04", status=2)["error"]
    assert "--accept" in shop.predict(TODAY + timedelta(2), status=2)["error"]
    assert trials == []

    ahead = one(shop.run("2062-01-04", "--accept"))["model"]
    assert command("status", "demand", "--json").json["batches"][0]["accepted"]
    refused = one(shop.predict(TODAY, status=1))
    healed = one(shop.run(TODAY + timedelta(1)))

    assert "sweepfleet rollback" in refused["error"]
    assert (healed["work"], healed["promoted"], healed["forecast"]["status"]) == ("sweep", True, "done")
    assert ahead != healed["model"] == healed["forecast"]["model"]


# A model meets only code that was written for it


@pytest.mark.parametrize("verb", ["run", "predict"])
def test_a_model_is_not_paired_with_a_predict_that_changed_with_the_training_code(make_shop, verb):
    shop = make_shop()
    shop.sell(35, 1)
    shop.run(2)
    shop.edit(**LOG)
    shop.run(3)
    sf.rollback("demand", subset=EMEA)

    subset = one(getattr(shop, verb)(3, status=1))

    forecast = subset.get("forecast", subset)
    assert (forecast["status"], shop.units()) == ("failed", {2: 35, 3: 35})
    assert "--accept" in forecast["error"]


def test_accept_pairs_them_from_then_on_until_predict_changes_again(make_shop):
    shop = make_shop()
    shop.sell(35, 1)
    shop.run(2)
    sf.promote("demand", subset=EMEA, pin=True)
    shop.edit(train_edit=1, factor=2)
    shop.run(3, status=1)

    shop.predict(3, "--accept")
    shop.run(4)
    shop.edit(factor=3)
    shop.run(5, status=1)

    assert shop.units() == {2: 35, 3: 70, 4: 70}


def test_a_fix_to_predict_alone_applies_at_once_and_outlasts_a_later_edit_to_train(make_shop, trials):
    shop = make_shop()
    shop.sell(35, 1)
    shop.run(2)
    sf.promote("demand", subset=EMEA, pin=True)
    trials.clear()

    shop.edit(factor=2)
    shop.predict(2)
    assert (shop.units(), trials) == ({2: 70}, [])
    shop.edit(train_edit=1)
    shop.run(3)
    assert shop.units() == {2: 70, 3: 70}


def test_the_guard_does_not_compare_a_model_with_code_that_was_not_written_for_it(make_shop):
    shop = make_shop(promote="guarded")
    shop.edit(**LOG)
    shop.sell(2, 1)
    shop.run(2)
    shop.edit(encode="float", decode="float")
    shop.sell(35, 2)

    assert (one(shop.run(3))["promoted"], shop.units()) == (True, {2: 2, 3: 35})


RAISES_ON_THE_FIRST = 'if model.params["run_date"] == "2026-01-02": raise OSError("the disk hiccuped")'


@pytest.mark.parametrize(("edit", "units"), [({}, 10), ({"train_edit": 1}, 500)])
def test_if_evaluate_raises_on_the_serving_model_only_one_of_other_code_is_replaced(make_shop, edit, units):
    shop = make_shop(promote="guarded")
    shop.edit(in_evaluate=RAISES_ON_THE_FIRST)
    shop.sell(10, 1)
    shop.run(2)
    shop.edit(**edit)
    shop.sell(500, 2)

    result = shop.run(3)

    assert shop.units()[3] == units
    assert "the disk hiccuped" in result["warnings"][0]


def test_an_edit_that_saves_no_checkpoint_fails_the_subset_and_its_model_stays(make_shop):
    shop = make_shop()
    shop.sell(10, 1)
    first = one(shop.run(2))["model"]
    shop.edit(checkpoint="None")

    failed = one(shop.run(3, status=1))

    assert (failed["status"], serving(), shop.units()) == ("failed", first, {2: 10, 3: 10})
    assert "saved no checkpoint" in failed["error"]
    assert one(shop.run(3, "--accept", to=None))["promoted"]


# A batch changes only what is its own


def test_a_side_run_predicts_with_its_own_model(make_shop):
    shop = make_shop()
    shop.sell(35, 1)
    production = one(shop.run(2))["model"]
    shop.edit("side.py", **LOG)

    side = one(shop.run(2, "--no-promote", file="side.py", to="side"))

    assert (side["forecast"]["model"], serving()) == (side["model"], production)
    assert (shop.units("side"), shop.forecasts("side")["emea", 2]["scale"]) == ({2: 35}, "math.log1p")


def test_a_side_run_whose_training_fails_does_not_pass_production_s_forecast_off_as_its_own(make_shop):
    shop = make_shop()
    shop.sell(35, 1)
    shop.run(2)
    shop.edit("side.py", in_train="1 / 0")

    side = one(shop.run(2, "--no-promote", file="side.py", to="side", status=1))

    assert (side["forecast"]["status"], shop.forecasts("side")) == ("no_model", {})


@pytest.mark.parametrize(
    ("changes", "flags", "status"),
    [({}, ["--force"], 0), ({"trials": 4}, [], 0), ({"in_train": "1 / 0"}, [], 1), ({"retune": "1d"}, ["--force"], 0)],
)
def test_a_side_run_changes_neither_the_next_batch_nor_status(make_shop, changes, flags, status):
    shop = make_shop(retune="never")
    shop.sell(10, 1)
    production = one(shop.run(2))["model"]
    before = shop.status()
    shop.edit("side.py", **changes)

    shop.run(2, "--no-promote", *flags, file="side.py", to="side", status=status)

    assert shop.status() == before
    assert (one(shop.run(2))["status"], serving()) == ("unchanged", production)


def test_a_side_run_s_keep_and_models_do_not_let_gc_take_production_s(make_shop, command, tmp_path):
    shop = make_shop(keep=5, retune="never")
    models = []
    for day in range(1, 6):
        shop.sell(day, day)
        models.append(one(shop.run(day + 1))["model"])
    for edit in range(1, 4):
        shop.edit("side.py", keep=1, train_edit=edit)
        shop.run(6, "--no-promote", file="side.py", to=None)

    command("gc", "--older-than", "0s")

    for day, model in enumerate(models, 1):
        sf.promote("demand", subset=EMEA, model=model)
        shop.predict(6)
        assert shop.units()[6] == day


def test_a_fleet_cannot_replace_another_s_rows(make_shop, trials):
    shop = make_shop()
    shop.sell(10, 1)
    shop.run(2)
    shop.edit("other.py", name="other", factor=2)
    trials.clear()

    error = shop.run(2, file="other.py", status=2)["error"]

    assert ('"demand"' in error, shop.units(), trials) == (True, {2: 10}, [])
