import subprocess
import sys
from pathlib import Path

import pytest

from sweepfleet.base.processes import Process
from sweepfleet.orchestrator.journal.batches import SILENCE_SECONDS, BatchState, LaneState, Span, SubsetState
from sweepfleet.orchestrator.journal.models import Failure
from sweepfleet.orchestrator.results.failures import by_cause
from sweepfleet.orchestrator.results.status import RECENT_BATCHES, StatusReader


@pytest.fixture
def status(history, command):
    return lambda: command("status", "demand", "--json").json


def states(document):
    return {each["subset"]["region"]: (each["status"], each["reason"]) for each in document["subsets"]}


def phases(document):
    return {each["batch"]: each["state"] for each in document["batches"]}


def test_on_a_night_of_refits_queued_subsets_are_not_expected_to_get_sweeps():
    subsets = [SubsetState(subset={"store": 0}, state="done", work="refit", trials=1)]
    subsets += [SubsetState(subset={"store": number}) for number in range(1, 4)]
    lane = LaneState(id="lane", hosts=1, opened=0, spans=(Span(subset=0, started=0, ended=10, task="refit"),))

    state = BatchState.model_construct(trials=20, subsets=subsets, lanes=[lane])

    assert state.seconds_left() == 30


def test_each_waiting_subset_says_why(history, status, command):
    batch = history.batch(ago=100).done("amer").running("apac", trials=5).lists("emea", "waiting")
    batch.lists("latam", "queued", reason="waiting to pull").save(waiting_for="limits.nodes is 2")
    document = status()
    assert states(document) == {
        "amer": ("done", None),
        "apac": ("running", None),
        "emea": ("waiting", "limits.nodes is 2"),
        "latam": ("queued", "waiting to pull"),
    }
    assert document["counts"] == {"queued": 1, "waiting": 1, "running": 1, "done": 1}
    assert document["batches"][0]["seconds_left"] == pytest.approx(20 * (7 + 12 + 12))
    lines = [" ".join(line.split()) for line in command("status", "demand").out.splitlines()]
    assert "demand has 4 subsets: 1 queued, 1 waiting, 1 running, 1 done" in lines
    assert "waiting 1 limits.nodes is 2 region=emea" in lines
    assert "running 1 region=apac (5 of 12 trials)" in lines


def test_nightly_batch_and_backfill_are_shown_together(history, status):
    nightly = history.batch(ago=200).running("amer").lists("apac", "queued").lists("emea", "queued").save()
    backfill = history.batch(ago=100).done("emea").running("apac", lane=1)
    backfill.lists("amer", "waiting", reason="another batch is running this sweep").save()
    document = status()
    assert phases(document) == {backfill.id: "running", nightly.id: "running"}
    assert [(each["status"], each["batch"]) for each in document["subsets"]] == [
        ("running", nightly.id),
        ("running", backfill.id),
        ("queued", nightly.id),
    ]


def test_backfill_does_not_hide_the_night_before_it(history, status):
    history.batch(ago=9000).done("amer").done("apac").end()
    nightly = history.batch(ago=5000).unchanged("amer").failed("apac").end()
    backfill = history.batch(ago=1000).done("emea").end()
    document = status()
    assert list(phases(document)) == [backfill.id, nightly.id]
    assert document["counts"] == {"done": 1, "unchanged": 1, "failed": 1}


def test_long_batch_is_seen_behind_many_short_ones(history, status):
    nightly = history.batch(ago=9000).running("amer").save()
    for _ in range(RECENT_BATCHES + 1):
        history.batch(ago=100).empty("emea").end()
    assert phases(status())[nightly.id] == "running"


@pytest.mark.parametrize("sign", ["silence", "process"])
def test_dead_batch_runs_nothing(history, status, command, sign):
    gone = Process.current().model_copy(update={"born": -100})
    batch = history.batch(ago=900, process=gone) if sign == "process" else history.batch(ago=900)
    batch.done("amer").running("apac").save(silent_for=SILENCE_SECONDS + 1 if sign == "silence" else 0)
    document = status()
    assert phases(document) == {batch.id: "died"}
    assert states(document) == {"amer": ("done", None), "apac": ("not_run", "its batch died")}
    assert "died. Run it again" in command("status", "demand", "--watch").out

    resumed = history.batch(ago=100).unchanged("amer").done("apac").end()
    assert phases(status()) == {resumed.id: "finished"}


def test_winner_counts_although_its_batch_died_before_telling(history, status):
    batch = history.batch(ago=900).running("amer").save(silent_for=800)
    batch.done("amer", lane=1)
    assert states(status()) == {"amer": ("done", None)}


def test_cancelled_batch_hides_neither_a_failure_nor_what_another_has_done(history, status):
    history.batch(ago=9000).failed("amer").done("apac").end()
    history.batch(ago=1000).done("emea", seconds=500).end()
    cancelled = history.batch(ago=900)
    for region in ("amer", "apac", "emea"):
        cancelled.lists(region, "not_run")
    cancelled.end(cancelled=True)
    assert states(status()) == {
        "amer": ("failed", None),
        "apac": ("not_run", "its batch was cancelled"),
        "emea": ("done", None),
    }


def test_batch_that_stopped_before_any_subset_says_why(history, status, command):
    history.batch().end(error="The login was refused.")
    assert [(each["state"], each["error"]) for each in status()["batches"]] == [("stopped", "The login was refused.")]
    assert "The login was refused." in command("status", "demand").out


def test_stale_winners_are_named(history, status, command):
    history.batch(ago=900).done("amer").done("apac").done("emea").end()
    history.batch(ago=100).failed("amer").empty("apac").unchanged("emea").end()
    assert [(each["stale"], each["score"]) for each in status()["subsets"]] == [(True, 1), (True, 1), (False, 1)]
    stale = [line for line in command("status", "demand").out.splitlines() if line.startswith("stale")]
    assert [("failed" in line, line.split()[-1]) for line in stale] == [(True, "region=amer"), (False, "region=apac")]


def test_failures_are_grouped_and_each_has_its_log(history, status, command):
    batch = history.batch().failed("latam", "\x1b[2J[bold]full", kind="OSError")
    batch.failed("amer", "amer has 3 rows").failed("apac", "apac has 12 rows").end()
    document = status()
    assert [(each["error"], len(each["subsets"])) for each in document["failures"]] == [
        ("ValueError: amer has 3 rows", 2),
        ("OSError: \x1b[2J[bold]full", 1),
    ]
    out = command("status", "demand").out
    assert r"1 failed: OSError: \x1b[2J[bold]full" in out
    for each in document["subsets"]:
        assert Path(each["log"]).read_text() == f"of region={each['subset']['region']}"
        assert each["log"] in out


def test_key_that_is_a_word_of_the_message_does_not_split_a_cause():
    causes = by_cause(({"country": code}, Failure.of("", "no rows in range")) for code in ("no", "in", "de"))
    assert [len(cause.subsets) for cause in causes] == [3]


def test_watch_follows_a_batch_to_its_end(history, command, monkeypatch):
    batch = history.batch(ago=100).done("amer").save()
    steps = iter([lambda: None, lambda: batch.done("apac").save(), batch.end])
    monkeypatch.setattr("sweepfleet.cli.status.time.sleep", lambda _: next(steps)())
    printed = command("status", "demand", "--watch", "--json")
    assert printed.err.strip().splitlines() == ["demand has 1 subset: 1 done", "demand has 2 subsets: 2 done"]
    assert phases(printed.json) == {batch.id: "finished"}


def test_interrupting_a_watch_does_not_speak_of_the_batch(history, command, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    history.batch().running("amer").save()
    monkeypatch.setattr("sweepfleet.cli.status.time.sleep", interrupt)
    assert "trials are kept" not in command("status", "demand", "--watch", status=130).err


def test_status_reads_no_sweep_and_then_only_what_has_changed(history, files_read):
    history.batch(ago=900).done("amer").done("apac").end()
    batch = history.batch(ago=100).save()
    reader = StatusReader(history.records)
    files_read.clear()
    reader.read()
    assert sorted(path.split("/")[2] for path in set(files_read)) == ["accuracy", "batches", "batches", "journal"]
    batch.failed("apac").save()
    files_read.clear()
    assert reader.read().counts() == {"done": 1, "failed": 1}
    assert sorted(path.split("/")[2] for path in set(files_read)) == ["accuracy", "batches", "journal"]


def test_reading_loads_neither_ray_prefect_nor_torch(history):
    history.batch().done("emea").failed("amer").end()
    program = (
        "import sys; from sweepfleet.cli import main\n"
        "assert [main([command, 'demand']) for command in ('status', 'best', 'report')] == [0, 0, 0]\n"
        "print(sorted({'ray', 'prefect', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()[-1] == "[]"


def test_night_is_running_then_unfinished_and_then_made_good(history, status):
    def night():
        found = status()["night"]
        return found["verdict"], found["counts"]["trained"]

    tonight = {"params": {"run_date": "2026-01-02"}, "is_whole": True}
    history.batch(ago=90000, params={"run_date": "2026-01-01"}, is_whole=True).done("amer").done("apac").end()
    batch = history.batch(ago=900, **tonight).done("amer").running("apac").save()
    assert night() == ("running", 1)
    batch.save(silent_for=SILENCE_SECONDS + 1)
    assert night() == ("unfinished", 1)
    history.batch(ago=400, params=tonight["params"]).unchanged("amer").end()
    assert night() == ("unfinished", 1)
    history.batch(ago=200, **tonight).unchanged("amer").done("apac").end()
    assert night() == ("ok", 2)


def test_night_of_a_date_in_the_future_does_not_hide_those_until_then(history, status):
    history.batch(ago=900, params={"run_date": "2999-01-01"}, is_whole=True).done("amer").end()
    assert status()["night"]["run_date"] == "2999-01-01"
    history.batch(ago=100, params={"run_date": "2026-01-02"}, is_whole=True).done("amer").end()
    assert status()["night"]["run_date"] == "2026-01-02"


def test_night_that_was_rolled_back_is_marked_and_out_of_the_scale(history, command):
    for day, score in enumerate([1.0, 2.0, 900.0], start=1):
        last = history.batch(ago=(4 - day) * 86400).done("amer", [score]).end()
    command("rollback", "demand", "--batch", last.id)
    out = command("status", "demand").out
    assert "•▁•█x" in out
    assert "Since then, 1 subset got another model, by `rollback` or `promote`: region=amer." in out
