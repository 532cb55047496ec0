"""Bad loads and bad forecasts, through the commands."""

from pathlib import Path

import pytest

from tests.nights.grocer import QUERY, Grocer, day, doubled, times

OF_A = lambda row: row["category"] == "a"  # noqa: E731


@pytest.fixture
def make_grocer(trials, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(*categories, **code):
        grocer = Grocer(command, *categories, **code)
        assert grocer.night(0)["objections"] == []
        return grocer

    return make


@pytest.fixture
def grocer(make_grocer):
    return make_grocer()


def checks(result):
    return [each["check"] for each in result["objections"]]


def states(result):
    return [(each["status"], each["forecast"]["status"]) for each in result["subsets"]]


@pytest.mark.parametrize(
    ("spoil", "check", "words"),
    [
        (doubled, "rows", "the number of rows in `query` has risen by a factor of 2.05"),
        (lambda rows: rows[::2], "rows", "the number of rows in `query` has fallen by a factor of"),
        (times(1000), "rows", 'the mean of "units" in `query` has risen by a factor of 998'),
        (times(1000, lambda row: row["day"] == day(0)), "rows", "category=a from 11 to 255; category=b"),
        (times(0), "rows", 'the mean of "units" in `query` is now 0'),
        (lambda rows: [], "coverage", "with 6 no longer listed: category=a; category=b; category=c; and 3 more"),
        (lambda rows: [row for row in rows if row["category"] < "c"], "coverage", "at most 2 (33%) have some now"),
        (lambda rows: [row | {"day": day(9)} for row in rows], "coverage", "without rows in `query`"),
    ],
)
def test_a_bad_load_changes_nothing_until_it_is_corrected(grocer, spoil, check, words):
    before = grocer.issued()

    result = grocer.night(1, spoil, status=1)

    assert checks(result) == [check]
    assert words in result["objections"][0]["message"]
    assert set(states(result)) <= {("suspect", "suspect")}
    assert checks(grocer.predict(1, status=1)) == checks(grocer.run(1, status=1)) == [check]
    assert grocer.issued() == before
    assert checks(status := grocer.status()) == [check]
    assert all(each["listed"] for each in status["subsets"])

    assert states(grocer.night(1)) == [("done", "done")] * 6
    assert checks(grocer.status()) == []


@pytest.mark.parametrize(
    ("factors", "objections"),
    [
        ((1.55,) * 6, ["rows"]),
        ((1, 1, 2, 2, 2, 2), ["rows"]),
        ((1.2, 1.6, 2, 2.4, 3, 4), ["rows"]),
        # Like the delays of flights after a storm. Other subsets might as well have had a median of 1.4.
        ((1.1, 1.3, 1.5, 1.6, 1.9, 2.3), []),
    ],
)
def test_the_median_must_pass_the_limit_by_more_than_its_standard_error(grocer, factors, objections):
    factor = dict(zip(grocer.categories, factors, strict=True))

    def scaled(rows):
        return [row | {"units": round(row["units"] * factor[row["category"]])} for row in rows]

    assert checks(grocer.night(1, scaled, status=len(objections))) == objections


def test_people_are_told_wherever_they_look(grocer, command):
    grocer.load(1, doubled)
    words, date = "has risen by a factor of 2.05", f"run_date={day(1)}"

    assert checks(grocer.ask("plan", 1)) == []
    assert words in command("run", "fleet.py", "--param", date, status=1).out
    assert words in command("plan", "fleet.py", "--param", date).out
    assert words in command("status", "grocer").out
    assert grocer.status()["counts"] == {"suspect": 6}
    command("report", "grocer", "--out", "report.html")
    assert words in Path("report.html").read_text()
    grocer.load(1, lambda rows: list(filter(OF_A, rows)))
    assert checks(grocer.ask("plan", 1)) == ["coverage"]


@pytest.mark.parametrize("change", [doubled, times(1000), lambda rows: list(filter(OF_A, rows))])
def test_a_real_change_passes_with_accept_and_is_then_the_norm(grocer, change):
    grocer.night(1, change, status=1)

    accepted = grocer.run(1, "--accept")

    assert set(states(accepted)) == {("done", "done")}
    assert "--accept has overruled" in accepted["warnings"][0]
    assert set(states(grocer.night(2, change))) == {("done", "done")}


def test_rows_that_were_accepted_without_a_target_need_no_second_accept_for_their_forecasts(grocer):
    grocer.load(1, times(1000))
    grocer.ask("run", 1, "--accept")

    assert checks(grocer.predict(1)) == []


def test_a_side_run_and_a_backfill_leave_the_norm_alone(grocer):
    grocer.night(1)
    norm = (path := next(Path().rglob("norm.json"))).read_bytes()

    grocer.load(2, doubled)
    assert checks(grocer.ask("run", 2, "--no-promote", status=1)) == ["rows"]
    grocer.ask("run", 2, "--no-promote", "--accept")
    assert checks(grocer.status()) == []
    grocer.run(2, status=1)
    # It has half the rows of the latest night, and rightly so.
    assert checks(grocer.night(-20)) == []

    assert path.read_bytes() == norm
    assert checks(grocer.status()) == ["rows"]


def test_rows_of_another_query_are_not_compared_and_do_not_replace_the_norm(make_grocer):
    grocer = make_grocer(query=QUERY.format("and units >= :least"), more="params=dict(least=0)")

    assert checks(grocer.ask("run", 0, "--param", "least=12")) == []
    assert checks(grocer.night(1, doubled, status=1)) == ["rows"]


def test_a_batch_of_some_subsets_objects_only_if_all_are_empty(grocer):
    assert checks(grocer.night(1, doubled, "--subset", "category=a")) == []
    ahead = lambda rows: [row | {"day": day(9)} if OF_A(row) else row for row in rows]  # noqa: E731
    assert checks(grocer.night(1, ahead, "--subset", "category=a", status=1)) == ["coverage"]
    assert states(grocer.run(1))[:2] == [("empty", "empty"), ("done", "done")]


def test_an_empty_predict_query_stops_the_night(make_grocer):
    grocer = make_grocer(more='predict_query="select * from sales where category = :category and day = :run_date - 1"')
    grocer.load(1)

    assert "without rows in `predict_query`" in grocer.run(2, status=1)["objections"][0]["message"]


@pytest.mark.parametrize("window", ["", "and day >= :run_date - 35"])
def test_a_late_load_fails_the_night_but_its_forecasts_are_written(make_grocer, window):
    grocer = make_grocer("ab", query=QUERY.format(window))
    for night in range(1, 7):
        grocer.night(night)
    assert checks(grocer.run(6)) == []

    late = grocer.run(7, status=1)

    assert checks(late) == checks(grocer.run(7, status=1)) == ["late"]
    assert {forecast for _, forecast in states(late)} == {"done"}
    grocer.night(7, lambda rows: rows, "--subset", "category=a", "--subset", "category=b")
    assert checks(grocer.run(7)) == []
    assert checks(grocer.run(8, status=1)) == checks(grocer.run(9, status=1)) == ["late"]
    grocer.run(9, "--accept")
    assert checks(grocer.run(10)) == []


@pytest.mark.parametrize(
    ("forecast", "words", "accepted"),
    [
        ('[level, float("nan")]', 'has NaN or null in "week", in 1 of 2 rows', 1),
        ("[None]", 'has NaN or null in "week", in 1 of 1 row', 1),
        ('[-float("inf")]', 'has an infinity in "week"', 1),
        ("[]", "has no rows", 0),
        ("[level * 1000]", 'has a mean of "week" that is 974 times the largest of its last forecasts', 0),
    ],
)
def test_a_bad_forecast_leaves_its_subset_as_it_was(grocer, forecast, words, accepted):
    before = grocer.issued()
    grocer.edit(forecast=forecast)

    assert grocer.predict(0, status=1)["subsets"][0]["status"] == "suspect"
    result = grocer.night(1, status=1)

    assert states(result) == [("suspect", "suspect")] + [("done", "done")] * 5
    assert f"category=a: its forecast {words}" in result["objections"][0]["message"]
    assert result["objections"][0]["subsets"] == [{"category": "a"}]
    assert grocer.issued()["a"] == before["a"]
    assert checks(grocer.run(1, "--accept", status=accepted)) == ["forecast"] * accepted


def test_a_finished_sweep_is_promoted_only_once_its_forecast_passes(grocer, trials):
    before = grocer.issued()["a"]
    grocer.edit(forecast='[float("nan")]', more="seed=1")
    grocer.run(0, status=1)
    swept = len(trials)

    assert states(grocer.run(0, status=1))[0] == ("suspect", "suspect")
    assert grocer.issued()["a"] == before
    grocer.edit(forecast="[level]")
    assert grocer.run(0)["subsets"][0]["promoted"]
    assert len(trials) == swept


def test_rows_that_prepare_skips_get_no_forecast_but_the_fallback(grocer):
    before = grocer.issued()["a"]

    result = grocer.night(1, times(-1, OF_A), status=1)

    assert states(result)[:2] == [("skipped", "suspect"), ("done", "done")]
    assert "category=a: it has negative units" in result["objections"][0]["message"]
    assert checks(grocer.run(1, status=1)) == checks(grocer.predict(1, status=1)) == ["prepare"]
    assert grocer.issued()["a"] == before
    grocer.edit(more="fallback=fallback")
    assert states(grocer.run(1))[0] == ("skipped", "fallback")
    assert states(grocer.night(2, times(-1, OF_A)))[0] == ("skipped", "fallback")
    assert grocer.issued()["a"][1] == {**before[1], 1: -1, 2: -1}


def test_a_custom_check_stops_its_subset_before_anything_else_and_editing_checks_trains_nothing(grocer, trials):
    before, trained = grocer.issued()["a"], len(trials)
    grocer.edit(more="checks=sf.Checks(custom=custom, rows=3)", most=5)
    assert set(states(grocer.run(0, status=1))) == {("suspect", "suspect")}
    grocer.edit(most=20)
    assert set(states(grocer.run(0))) == {("unchanged", "done")}
    assert len(trials) == trained

    result = grocer.night(1, times(2, OF_A), status=1)

    assert states(result)[:2] == [("suspect", "suspect"), ("done", "done")]
    assert "category=a: ValueError: nobody sells so much" in result["objections"][0]["message"]
    assert "category=a" not in [label for label, _, _ in trials[trained:]]
    assert checks(grocer.predict(1, status=1)) == ["custom"]
    assert grocer.issued()["a"] == before
    assert set(states(grocer.run(1, "--accept"))) == {("done", "done"), ("unchanged", "done")}


def test_checks_can_be_switched_off(grocer):
    grocer.edit(more="checks=sf.Checks(rows=None, coverage=None, late=None, forecast=None)", forecast="[None]")

    assert checks(grocer.night(1, times(1000))) == checks(grocer.night(2, lambda rows: rows[:1])) == []


@pytest.mark.parametrize("content", [None, b"{"])
def test_a_store_without_a_norm_begins_to_keep_one(grocer, content):
    path = next(Path().rglob("norm.json"))
    path.write_bytes(content) if content else path.unlink()

    assert bool(grocer.night(1)["warnings"]) == bool(content)
    grocer.command("gc")
    assert checks(grocer.night(2, doubled, status=1)) == ["rows"]
