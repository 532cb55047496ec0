"""Tonight's rows decide what a batch does, whatever an earlier batch left unfinished."""

import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

import sweepfleet as sf
from sweepfleet.orchestrator.batch.executors.publisher import Publisher
from sweepfleet.orchestrator.batch.spec import Request
from sweepfleet.orchestrator.fleet.project import load_project
from sweepfleet.orchestrator.launch import launched
from tests.nights.shop import january
from tests.support.dying import dying_after
from tests.support.waiting import wait_until

WAITS = 'while rows["units"][-1] == 9999 and Path("tried").exists() and not Path("go").exists(): time.sleep(0.01)'
WAITS += '\n    Path("tried").touch()'


@contextmanager
def stuck_in_its_second_trial(shop, trials, day):
    """A batch on rows that end in 9999. It goes on once there is a file "go"."""
    begun = len(trials)
    Path("tried").unlink(missing_ok=True)
    with launched(load_project("fleet.py"), Request(params={"run_date": january(day)}, predict_to="forecasts")) as slow:
        wait_until(lambda: len(trials) == begun + 2)
        yield slow
        Path("go").touch()


@contextmanager
def held_back_from_publishing(batch):
    release, real = threading.Event(), Publisher.publish

    def publish(publisher, commands):
        if publisher._batch.id == batch.state().id:
            release.wait(60)
        return real(publisher, commands)

    with mock.patch.object(Publisher, "publish", publish):
        yield release


@pytest.fixture
def shop(make_shop):
    shop = make_shop()
    shop.edit(in_train=WAITS, trials=3)
    return shop


@pytest.mark.parametrize("day", [2, 9])
def test_after_an_interrupted_sweep_on_wrong_rows_the_corrected_rows_are_trained_on(shop, trials, day):
    shop.sell(9999, 1)
    with stuck_in_its_second_trial(shop, trials, 2) as slow:
        slow.cancel()
    shop.sell(10, 1)
    trials.clear()

    [emea] = shop.run(day)["subsets"]

    assert (emea["status"], shop.units()) == ("done", {day: 10})
    assert [origin for _, _, origin in trials] == ["own winner", "sampled", "sampled"]


def test_an_interrupted_sweep_on_the_same_rows_goes_on(shop, trials):
    shop.sell(9999, 1)
    with stuck_in_its_second_trial(shop, trials, 2) as slow:
        slow.cancel()
    trials.clear()

    assert (shop.run(2)["subsets"][0]["trials"], len(trials)) == (3, 2)


def test_after_a_kill_at_any_write_the_corrected_rows_are_trained_on(make_shop):
    shop = make_shop(retune="never")
    for writes in range(100):
        shop.sell(1000 + writes, 1)
        with dying_after(writes) as death:
            shop.run(2, status=None)
        shop.sell(writes, 1)

        assert (shop.run(2)["subsets"][0]["status"], shop.units()) == ("done", {2: writes})
        if not death.has_come:
            break

    assert 3 < writes < 99


@pytest.mark.parametrize("is_unchanged", [False, True])
def test_a_slow_batch_on_old_rows_leaves_the_model_and_the_forecast_of_a_quick_one(shop, trials, is_unchanged):
    if is_unchanged:
        shop.sell(100, 1)
        shop.run(2)
    shop.sell(9999, 1)
    with stuck_in_its_second_trial(shop, trials, 2) as slow:
        shop.sell(100, 1)
        [quick] = shop.run(2)["subsets"]
        Path("go").touch()
        assert slow.wait(60)

    assert shop.units() == {2: 100}
    assert sf.results("demand").best({"region": "emea"}).id == quick["model"]
    assert slow.state().subsets[0].forecast.state == "kept"


def test_a_slow_night_that_ends_after_the_next_one_predicts_with_its_own_model_which_does_not_serve(shop, trials):
    shop.sell(9999, 1)
    with stuck_in_its_second_trial(shop, trials, 2) as slow:
        shop.sell(10, 2)
        [later] = shop.run(3)["subsets"]
        Path("go").touch()
        assert slow.wait(60)

    assert shop.units() == {2: 9999, 3: 10}
    assert sf.results("demand").best({"region": "emea"}).id == later["model"]


def test_a_second_batch_on_the_same_rows_does_not_undo_the_rollback_of_the_first_one_s_refit(make_shop, trials):
    shop = make_shop(retune="never")
    shop.edit(in_train='while Path("waits").exists() and not Path("go").exists(): time.sleep(0.01)')
    shop.sell(10, 1)
    [good] = shop.run(2)["subsets"]
    shop.sell(20, 2)
    request = Request(params={"run_date": january(3)}, predict_to="forecasts")
    Path("waits").touch()

    with launched(load_project("fleet.py"), request) as first:
        wait_until(lambda: len(trials) == 3)
        with launched(load_project("fleet.py"), request) as second, held_back_from_publishing(second) as release:
            wait_until(lambda: len(trials) == 4)
            Path("go").touch()
            assert first.wait(60)
            sf.rollback("demand", subset={"region": "emea"})
            release.set()
            assert second.wait(60)

    assert (sf.results("demand").best({"region": "emea"}).id, shop.units()[3]) == (good["model"], 10)


def test_a_subset_that_hangs_holds_up_no_other_forecast(make_shop, trials):
    shop = make_shop("amer", "emea")
    shop.edit(in_train='while rows["units"][-1] == 9999 and not Path("go").exists(): time.sleep(0.01)')
    shop.sell(9999, 1, regions=["amer"])
    shop.sell(10, 1, regions=["emea"])

    with launched(load_project("fleet.py"), Request(params={"run_date": january(2)}, predict_to="forecasts")) as batch:
        wait_until(lambda: any(each.forecast and each.forecast.state == "done" for each in batch.state().subsets))
        written = list(shop.forecasts())
        Path("go").touch()

    assert written == [("emea", 2)]


@pytest.mark.parametrize("verb", ["run", "predict"])
def test_a_mistyped_key_is_named_with_the_nearest_one_and_fails_the_batch(make_shop, command, verb):
    shop = make_shop("emea", "007", "700", "apac", "quiet")
    shop.sell(10, 1, regions=["emea", "007", "700", "apac"])
    shop.sell(10, 5, regions=["quiet"])
    shop.run(2)
    Path("some.csv").write_text("region\nEMEA\n7\napca\nquiet\n700\n")

    subsets = getattr(shop, verb)(2, "--subsets-file", "some.csv", status=1)["subsets"]

    assert [each["status"] for each in subsets[:4]] == ["empty"] * 4
    assert [each["error"] for each in subsets] == [
        *(
            f"region={typed} is not listed by the fleet, and is empty. The nearest listed key is region={key}."
            for typed, key in (("EMEA", "emea"), ("7", "007"), ("apca", "apac"))
        ),
        None,
        None,
    ]
    assert "EMEA" not in str(command("best", "demand", "--json").json)
