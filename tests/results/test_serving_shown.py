"""What `status` and the terminal say of serving and forecasts."""

import io
from datetime import UTC, datetime
from pathlib import Path

import pytest
from rich.console import Console

from sweepfleet.display.ending import print_ending
from sweepfleet.display.progress import live_view, showing
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.batches import SILENCE_SECONDS, ForecastState
from sweepfleet.orchestrator.results.status import RECENT_BATCHES

WHY = "it is over 10% worse on the same rows"


@pytest.fixture
def night(history):
    """The second night: amer is promoted, apac is held back, and the forecast of emea fails."""
    history.batch(ago=3 * 86400, params={"run_date": "2026-01-01"}).done("amer").done("apac").done("emea").end()
    batch = history.batch(ago=900, to="/out", params={"run_date": "2026-01-02"})
    batch.done("amer").done("apac", held=(1.5, 1.25)).unchanged("emea")
    return batch.forecast("amer").forecast("apac").forecast("emea", "failed", error="'price'").end()


@pytest.fixture
def status(command):
    def read():
        document = command("status", "demand", "--json").json
        return document, {each["subset"]["region"]: each for each in document["subsets"]}

    return read


def outcome(history, region):
    return history.records.history(Subset({"region": region}).id)[-1]


def lines_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def printed(show):
    out = Console(file=io.StringIO(), width=200, markup=False)
    show(out)
    return lines_of(out.file.getvalue())


def predicted(history, run_date="2026-01-02", to="/out"):
    return history.batch(ago=100, trains=False, to=to, params={"run_date": run_date})


def test_status_says_what_serves_since_when_and_what_was_held_back(history, night, status, command):
    command("promote", "demand", "--subset", "region=emea", "--pin")
    apac, emea = outcome(history, "apac"), outcome(history, "emea").serving
    old, new = apac.serving.model.id, apac.winner.id

    document, subsets = status()
    assert document["serving"] == {"latest": 2, "held_back": 1, "none": 0, "pinned": 1}
    assert [(each["serving"] == each["model"], each["pinned"]) for each in subsets.values()] == [
        (True, False),
        (False, False),
        (True, True),
    ]
    assert subsets["apac"]["serving_since"] == datetime.fromtimestamp(apac.serving.model.time, UTC).isoformat()
    scores = {"model": new, "score": 1.5, "rival": old, "rival_score": 1.25, "evaluated": True}
    assert subsets["apac"]["held_back"] == {**scores, "why": WHY, "error": None, "log": None}
    lines, since = lines_of(command("status", "demand").out), f"{datetime.fromtimestamp(emea.since):%Y-%m-%d %H:%M}"
    assert "Serving: 2 by the latest winner, 1 by an earlier model; 1 pinned." in lines
    assert f"region=emea {emea.model.id} 1 {since} pinned it is the first model" in lines
    assert f"region=apac {new} (1.5) {old} (1.25) the same rows {WHY}" in lines


def test_model_that_was_rolled_back_shows_as_held_back(history, night, status, command):
    withdrawn = outcome(history, "amer").winner.id
    command("rollback", "demand", "--batch", night.id)
    amer = status()[1]["amer"]
    assert (amer["held_back"]["model"], amer["held_back"]["rival"]) == (withdrawn, amer["serving"])
    assert amer["promotion"]["why"] == "it was rolled back to"


def test_status_gives_forecasts_and_why_one_failed(night, status, command):
    document, subsets = status()
    assert document["forecasts"] == [
        {"to": "/out", "batch": night.id, "run_date": "2026-01-02", "counts": {"done": 2, "failed": 1}, "rows": 14}
    ]
    assert [(each["to"], each["error"]) for each in document["failures"]] == [("/out", "KeyError: 'price'")]
    [made], [failed] = subsets["apac"]["forecasts"], subsets["emea"]["forecasts"]
    assert (made["status"], made["rows"], made["model"]) == ("done", 7, subsets["apac"]["serving"])
    assert Path(failed["log"]).read_text() == "oops"
    lines = lines_of(command("status", "demand").out)
    assert lines[3] == "Forecasts 2 written, 0 suspect, 1 failed; 14 rows to /out"
    assert lines[-2:] == ["1 forecast to /out failed: KeyError: 'price'", f"region=emea {failed['log']}"]


def test_batches_that_only_predict_leave_the_night_s_training_in_sight(history, night, status):
    for _ in range(RECENT_BATCHES + 1):
        last = predicted(history).forecast("amer", "failed", error="'day'").forecast("new", "no_model").end()
    document, subsets = status()
    assert [(each["batch"], each["trains"]) for each in document["batches"]] == [(last.id, False), (night.id, True)]
    assert {region: (each["status"], each["forecasts"][0]["status"]) for region, each in subsets.items()} == {
        "amer": ("done", "failed"),
        "apac": ("done", "done"),
        "emea": ("unchanged", "failed"),
        "new": ("not_run", "no_model"),
    }


@pytest.mark.parametrize(
    ("later", "shown"),
    [
        ({}, ["done"]),
        ({"run_date": "2026-01-03"}, ["done"]),
        ({"run_date": "2026-01-01"}, ["failed"]),
        ({"to": "/elsewhere"}, ["failed", "done"]),
    ],
)
def test_failed_forecast_stays_in_sight_until_it_is_made_good(history, night, status, later, shown):
    predicted(history, **later).forecast("emea").end()
    assert [each["status"] for each in status()[1]["emea"]["forecasts"]] == shown


def test_forecasts_of_a_dead_batch_were_not_run(history, night, status, command):
    predicted(history).lists("amer", "running", forecast=ForecastState(state="running")).save(
        silent_for=SILENCE_SECONDS + 1
    )
    amer = status()[1]["amer"]
    assert (amer["status"], amer["forecasts"][0]["status"]) == ("done", "not_run")
    assert "forecast not run 1 its batch died region=amer" in lines_of(command("status", "demand").out)


def test_ending_of_a_night_has_promotions_held_back_models_and_forecasts(history, night):
    state, held = history.records.batch(night.id), outcome(history, "apac").held_back
    lines = printed(lambda out: print_ending(out, state, history.records.store))
    assert any(line.startswith("Promoted: 1 model") and f"demand --batch {night.id}`" in line for line in lines)
    assert f"region=apac {held.model} (1.5) {held.rival} (1.25) the same rows {WHY}" in lines
    assert "Forecast failed: region=emea" in lines
    assert "Forecasts 2 written, 0 suspect, 1 failed; 14 rows to /out" in lines


def test_batch_that_only_predicts_tells_of_each_forecast_and_of_no_training(history, night, capfd):
    batch = predicted(history).forecast("amer").forecast("emea", "failed", error="'price'").end()
    state, model = history.records.batch(batch.id), outcome(history, "amer").winner.id
    with showing(lambda: state):
        pass
    assert lines_of(capfd.readouterr().err)[1:] == [
        "region=amer: forecast done, 7 rows",
        "region=emea: forecast failed: KeyError: 'price'",
    ]
    assert printed(lambda out: out.print(live_view(state)))[1] == "forecasts to /out: 1 done, 1 failed"
    lines = printed(lambda out: print_ending(out, state, history.records.store))
    assert (lines[0], lines[2]) == ("subset forecast rows model", f"region=amer done 7 {model}")
    assert [line for line in lines if "ailed:" in line] == ["Forecast failed: region=emea"]


def test_kept_forecasts_are_shown_with_their_reason_and_are_no_failure(history, command, tmp_path):
    history.batch(ago=900, params={"run_date": "2026-01-02"}).done("amer").end()
    batch = predicted(history).forecast("amer").end()
    kept = ForecastState(state="kept", reason="The fleet has issued later ones.")
    state = history.records.batch(batch.id)
    state = state.model_copy(update={"subsets": (state.subsets[0].model_copy(update={"forecast": kept}),)})
    history.records.save_batch(state)

    ending = printed(lambda out: print_ending(out, state, history.records.store))
    assert "Forecasts 0 written, 1 kept, 0 suspect, 0 failed; 0 rows to /out" in ending
    assert "forecast kept 1 The fleet has issued later ones. region=amer" in lines_of(command("status", "demand").out)
    command("report", "demand", "--out", str(tmp_path / "report.html"))
    assert '<li class="kept"><b>1</b> kept</li>' in (tmp_path / "report.html").read_text()


def test_a_rollback_adds_accept_only_to_the_commands_for_earlier_dates(history, command):
    history.batch(ago=3 * 86400).done("amer").end()
    history.batch(ago=900, to="/out", params={"run_date": "2026-01-02"}).done("amer").forecast("amer").end()
    predicted(history, "2026-01-03").forecast("amer").end()

    out = command("rollback", "demand", "--subset", "region=amer").out

    assert [line for line in lines_of(out) if line.startswith("sweepfleet")] == [
        "sweepfleet predict FLEET.py --to /out --param=run_date=2026-01-02 --accept --subset=region=amer",
        "sweepfleet predict FLEET.py --to /out --param=run_date=2026-01-03 --subset=region=amer",
    ]
