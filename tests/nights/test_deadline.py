"""Nights with --finish-by, through the commands."""

import time
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

import sweepfleet as sf
from sweepfleet.orchestrator.batch import batch
from sweepfleet.orchestrator.lanes import messages
from tests.nights.shop import january

DAY = 86_400


@pytest.fixture
def shop(make_shop, tmp_path):
    """One lane, so that the order of the trials is the batch's own."""
    shop = make_shop("a", "b", trials=4, retune="1d")
    (tmp_path / "sweepfleet.toml").write_text("[limits]\nsweeps = 1")
    shop.sell(10, 1)
    return shop


@pytest.fixture
def time_for(trials, monkeypatch):
    """From now on each of a sweep's trials takes a day. Gives the flag that leaves time for so many of them."""

    def flag(count):
        before = len(trials)

        def passed():
            return DAY * sum(task == "sweep" for _, task, _ in trials[before:])

        clock = SimpleNamespace(time=lambda: time.time() + passed(), monotonic=lambda: time.monotonic() + passed())
        for module in (batch, messages):
            monkeypatch.setattr(module, "time", clock)
        return "--finish-by", f"{count * DAY * 1.0075:.0f}s"

    return flag


def just_passed():
    return "--finish-by", f"{datetime.now() - timedelta(minutes=10):%H:%M}"


def taken(trials):
    found, trials[:] = [(label[-1], task) for label, task, _ in trials], []
    return found


def work(result):
    return sorted((each["status"], each["work"], each["trials"]) for each in result["subsets"])


def serving(shop):
    return {each["subset"]["region"]: each["serving"] for each in shop.status()["subsets"]}


def written_by(shop, day):
    return {region: row["model_id"] for (region, on), row in shop.forecasts().items() if on == day}


def test_every_subset_gets_a_model_and_a_forecast_before_any_sweep_and_new_subsets_are_swept_first(shop, trials):
    shop.run(2)
    shop.sales["c"] = {}
    shop.sell(20, 2)
    taken(trials)

    result = shop.run(3, "--finish-by", "1h")

    order = taken(trials)
    assert sorted(order[:3]) == [("a", "refit"), ("b", "refit"), ("c", "sweep")]
    assert order[3:6] == [("c", "sweep")] * 3
    assert (result["deferred"], result["warnings"], work(result)) == (0, [], [("done", "sweep", 4)] * 3)
    assert written_by(shop, 3) == serving(shop)
    assert work(shop.run(3, "--finish-by", "1h")) == [("unchanged", None, 4)] * 3


def test_a_rollback_undoes_the_refit_together_with_the_sweep_that_followed_it(shop, command):
    shop.run(2)
    before = serving(shop)
    shop.sell(20, 2)

    command("rollback", "demand", "--batch", shop.run(3, "--finish-by", "1h")["batch"])

    assert serving(shop) == before


def test_a_first_model_is_its_whole_sweeps_winner_although_promotion_is_manual(shop):
    shop.edit(promote="manual")

    result = shop.run(2, "--finish-by", "1h")

    assert written_by(shop, 2) == {each["subset"]["region"]: each["model"] for each in result["subsets"]}
    assert work(result) == [("done", "sweep", 4)] * 2


@pytest.mark.parametrize("has_new_rows", [False, True])
def test_after_a_deadline_that_has_passed_forecasts_are_made_and_the_next_batch_sweeps(shop, trials, has_new_rows):
    shop.run(2)
    shop.sell(20, 2)

    late = shop.run(3, *just_passed())

    assert (late["deferred"], work(late)) == (2, [("done", "refit", 1)] * 2)
    assert "The deadline passed" in late["warnings"][0]
    assert [row["trained_on"] for (_, day), row in shop.forecasts().items() if day == 3] == [30, 30]
    shop.edit(retune="never")
    if has_new_rows:
        shop.sell(30, 3)
    following = shop.run(4 if has_new_rows else 3)
    assert (following["deferred"], work(following)) == (0, [("done", "sweep", 4)] * 2)
    shop.sell(40, 4)
    assert work(shop.run(5)) == [("done", "refit", 1)] * 2


def test_a_forced_sweep_that_is_put_off_is_taken_up_without_force(shop):
    shop.run(2)

    assert shop.run(2, "--force", *just_passed())["deferred"] == 2
    assert work(shop.run(2)) == [("done", "sweep", 4)] * 2
    assert work(shop.run(2)) == [("unchanged", None, 4)] * 2


def test_a_sweep_that_is_cut_short_serves_its_best_trial_and_goes_on_in_the_next_batch(shop, trials, time_for):
    shop.run(2)
    shop.sell(20, 2)

    result = shop.run(3, *time_for(2))

    assert (result["deferred"], work(result)) == (2, [("done", "refit", 1), ("done", "sweep", 2)])
    assert written_by(shop, 3) == serving(shop)
    taken(trials)
    assert work(shop.run(3)) == [("done", "sweep", 4)] * 2
    assert len(trials) == 2 + 4


def test_the_trials_of_a_sweep_that_is_cut_short_do_not_displace_a_better_refit(shop, trials, time_for):
    shop.edit(
        warm_start=False,
        in_train="config['x'] += 5 * Path('unlucky').exists(); Path('armed').exists() and Path('unlucky').touch()",
    )
    shop.sales.pop("b")
    shop.sell(10, 1)
    shop.run(2)
    shop.sell(20, 2)
    Path("armed").touch()

    result = shop.run(3, *time_for(2))

    assert taken(trials)[-3:] == [("a", "refit"), ("a", "sweep"), ("a", "sweep")]
    assert (result["deferred"], work(result)) == (1, [("done", "refit", 1)])


def test_a_refit_that_got_worse_has_its_forecast_at_once_and_then_its_sweep(shop, trials):
    shop.edit(retune="never", retune_if_worse=0.25, in_train="config['x'] += rows['units'][-1]")
    shop.run(2)
    shop.sell(50, 2, regions=["a"])
    shop.sell(90, 2, regions=["b"])
    taken(trials)

    result = shop.run(3, "--finish-by", "1h")

    assert taken(trials)[2:] == [("b", "sweep")] * 4
    assert (result["deferred"], work(result)) == (0, [("done", "refit", 1), ("done", "sweep", 4)])
    assert written_by(shop, 3) == serving(shop)


def test_a_side_run_keeps_to_a_deadline_and_leaves_no_sweep_due(shop):
    shop.edit(retune="never")
    shop.run(2)
    shop.edit("other.py", train_edit=1)

    assert shop.run(2, "--no-promote", *just_passed(), file="other.py", to="side")["deferred"] == 2
    assert (
        work(shop.run(2, "--no-promote", "--finish-by", "1h", file="other.py", to="side")) == [("done", "sweep", 4)] * 2
    )
    assert work(shop.run(2)) == [("unchanged", None, 4)] * 2


@pytest.mark.parametrize("to", ["forecasts", None])
def test_a_subset_that_the_deadline_leaves_with_nothing_has_failed(shop, to):
    shop.edit(in_train="time.sleep(8)")

    result = shop.run(2, "--finish-by", "6s", to=to, status=1)

    assert "cannot be met" in " ".join(result["warnings"]) or "deadline" in result["error"]
    assert all("the deadline came before" in (each["forecast"] if to else each)["error"] for each in result["subsets"])


def test_python_takes_a_deadline_too(shop):
    result = sf.run("fleet.py", params={"run_date": january(2)}, finish_by=just_passed()[1])

    assert (result.deferred, [each.trials for each in result.subsets]) == (2, [1, 1])
    with pytest.raises(sf.SweepfleetError, match="such as 06:00"):
        sf.run("fleet.py", finish_by=6)


@pytest.mark.parametrize("verb", [("run",), ("deploy", "--serve")])
def test_a_malformed_time_gets_status_2_and_an_example(shop, command, verb):
    assert "such as 06:00" in command(*verb, "fleet.py", "--finish-by", "6am", status=2).err


def test_run_and_status_say_which_sweeps_were_deferred(shop, command, time_for):
    shop.run(2)
    shop.sell(20, 2)

    ran = command("run", "fleet.py", "--param", f"run_date={january(3)}", "--json", *time_for(5))

    status, shown = shop.status(), command("status", "demand").out
    assert "Finishing by " in ran.err
    assert (ran.json["deferred"], ran.json["night"]["counts"]["deferred"], status["deferred"]) == (1, 1, 1)
    [(late, due)] = ((each["subset"], each["next_sweep"]) for each in status["subsets"] if each["deferred"])
    assert ([each["subset"] for each in ran.json["subsets"] if each["deferred"]], due) == ([late], str(january(3)))
    assert all("; 1 sweep deferred by the deadline" in each for each in (ran.err, shown))
    assert f"the deadline left its sweep to the next batch   region={late['region']}" in shown
