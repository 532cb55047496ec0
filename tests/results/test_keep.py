"""`keep`, and what gc costs as the nights go by."""

import shutil
import time
from collections import Counter

import pytest

import sweepfleet as sf
from sweepfleet.cache.store.backends import Folder
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.batches import BatchState
from sweepfleet.orchestrator.journal.garbage import find_garbage, remove
from sweepfleet.orchestrator.journal.journal import Journal
from tests.support.history import publish
from tests.support.played_nights import PlayedNights

STORE = {"store": 0}


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    def make(nights=9, name="project", **options):
        made = PlayedNights(tmp_path / name, nights, **options)
        monkeypatch.chdir(made.folder)
        return made

    return make


def gc(nights):
    return remove(nights.store, find_garbage(nights.store, older_than=0))


def stored_models(nights):
    return sorted(file.read_text() for file in nights.folder.glob(".sweepfleet/**/checkpoints/*/saved"))


def current_model():
    return (sf.results("demand").best(STORE).download("fetched") / "saved").read_text()


def start_batch(nights):
    nights.records.save_batch(BatchState.new(nights.spec.fleet, "running"))


def test_the_newest_models_stay_and_the_rest_keep_their_scores_and_say_why_they_are_gone(fleet, command):
    nights = fleet(keep=2, retune="never", final_fit=True)
    for night in range(5):
        nights.play()
        if night in (2, 4):
            command("gc")

    assert stored_models(nights) == ["4 final fit", "4 refit", "5 final fit", "5 refit"]
    history = sf.results("demand").history(STORE)
    assert [each.work for each in history] == ["sweep", *["refit"] * 4]
    assert all(each.score and each.config for each in history)
    with pytest.raises(sf.SweepfleetError, match=r"gc` has removed this model of store=0.*raise `keep`"):
        history[2].download("fetched")
    listed = command("best", "demand", "--subset", "store=0", "--history", "--json").json["subsets"]
    assert [bool(each["checkpoint"]) for each in listed] == [False, False, False, True, True]


def test_without_keep_every_model_stays_until_it_is_set(fleet, command):
    nights = fleet()
    for _ in range(3):
        nights.play()
        gc(nights)
    nights.records.update_summary(keep=1)

    listed = command("gc", "--dry-run", "--json").json["files"]
    assert (len(stored_models(nights)), [each["kind"] for each in listed]) == (3, ["models"])
    gc(nights)
    assert stored_models(nights) == ["2 sweep", "3 sweep"]


def test_a_held_out_model_that_gets_its_final_fit_later_counts_once(fleet):
    nights = fleet(keep=2)
    nights.play("a"), nights.play("b")
    nights.edit(keep=2, final_fit=True)
    assert nights.play("b") == ["final fit"]

    gc(nights)

    assert stored_models(nights) == ["a sweep", "b final fit", "b sweep"]


def test_the_current_model_stays_however_old_and_so_does_an_unpublished_one(fleet):
    nights = fleet(keep=1)
    assert [nights.play(rows) for rows in "abda"] == [["sweep"], ["sweep"], ["sweep"], []]
    nights.play("c", publish=False)

    gc(nights)

    assert (stored_models(nights), current_model()) == (["a sweep", "c sweep", "d sweep"], "a sweep")
    assert nights.play("c") == []


def test_an_old_model_stays_while_its_sweep_is_being_topped_up(fleet):
    nights = fleet(keep=1)
    nights.play("a")
    [trial] = nights.folder.glob(".sweepfleet/**/trials/0.json")
    further = shutil.copy(trial, trial.with_name("3.json"))
    nights.play("b"), nights.play("c")

    gc(nights)
    assert stored_models(nights) == ["a sweep", "b sweep", "c sweep"]
    further.unlink()
    gc(nights)
    assert stored_models(nights) == ["b sweep", "c sweep"]


@pytest.mark.parametrize("meanwhile", [None, "a batch starts"])
def test_an_unfinished_sweep_loses_its_checkpoints_once_it_is_old_and_its_subset_has_moved_on(fleet, meanwhile):
    nights = fleet()
    nights.play("a", publish=False)
    [result] = nights.folder.glob(".sweepfleet/**/conclusions/*.json")
    result.unlink()
    gc(nights)
    nights.play("b")
    remove(nights.store, find_garbage(nights.store, older_than=30 * 86400))
    assert stored_models(nights) == ["a sweep", "b sweep"]

    found = find_garbage(nights.store, older_than=0)
    if meanwhile:
        start_batch(nights)
    remove(nights.store, found)

    assert stored_models(nights) == (["a sweep", "b sweep"] if meanwhile else ["b sweep"])
    assert (nights.play("a"), current_model()) == (["sweep"], "a sweep")
    assert not result.exists(), "The closed attempt was resumed."


def test_an_old_model_stays_though_its_sweep_has_lost_its_result(fleet):
    nights = fleet()
    nights.play("a")
    next(nights.folder.glob(".sweepfleet/**/conclusions/*.json")).unlink()
    nights.play("b")

    gc(nights)

    assert stored_models(nights) == ["a sweep", "b sweep"]


def test_a_refit_that_a_sweep_replaced_goes_with_that_sweep(fleet):
    nights = fleet(keep=1, retune="never")
    nights.play()
    assert nights.play(among_worst=True) == ["refit", "sweep"]
    nights.play(), nights.play()

    gc(nights)

    assert stored_models(nights) == ["3 refit", "4 refit"]


@pytest.mark.parametrize(
    ("options", "again"),
    [
        ({}, ["sweep"]),
        ({"retune": "never"}, ["refit"]),
        ({"retune": "never", "final_fit": True}, ["refit", "final fit"]),
    ],
)
def test_rows_that_come_back_after_their_model_was_removed_are_trained_again(fleet, options, again):
    nights = fleet(keep=1, **options)
    for rows in "abcd":
        nights.play(rows)
    gc(nights)

    assert nights.play("b") == again
    assert nights.play("b") == []
    gc(nights)
    assert current_model() == f"b {again[-1]}"


@pytest.mark.parametrize("meanwhile", ["starts", "publishes the old winner", "does so just before gc commits"])
def test_no_model_is_removed_under_a_batch(fleet, monkeypatch, meanwhile):
    nights = fleet(keep=1)
    nights.play("a"), nights.play("b"), nights.play("c")
    found, commit = find_garbage(nights.store, older_than=0), Journal.commit
    assert [each.kind for each in found].count("models") == 1

    def late_commit(*arguments, **options):
        monkeypatch.setattr(Journal, "commit", commit)
        nights.play("a")
        return commit(*arguments, **options)

    if meanwhile == "does so just before gc commits":
        monkeypatch.setattr(Journal, "commit", late_commit)
    else:
        start_batch(nights) if meanwhile == "starts" else nights.play("a")
    removed = remove(nights.store, found)

    assert "models" not in {each.kind for each in removed}
    assert stored_models(nights) == ["a sweep", "b sweep", "c sweep"]
    assert current_model() == ("c sweep" if meanwhile == "starts" else "a sweep")


def test_side_runs_with_another_keep_cost_production_no_model(fleet, command):
    nights = fleet(keep=3)
    nights.play("a"), nights.play("b"), nights.play("c")
    status = command("status", "demand", "--json").json
    nights.edit(keep=1)
    for rows in "wxyz":
        nights.play(rows, no_promote=True)

    command("gc")

    assert stored_models(nights) == [f"{rows} sweep" for rows in "abcxyz"]
    after = command("status", "demand", "--json").json
    assert [each["no_promote"] for each in after["batches"]] == [True, False]
    assert [each | {"backtest": None} for each in after["subsets"]] == status["subsets"]


def test_a_batch_that_slept_through_gc_cannot_publish_a_removed_model(fleet):
    nights = fleet(keep=1)
    nights.play("a")
    chosen = nights.records.latest(Subset(STORE).id).winner
    nights.play("b"), nights.play("c")
    gc(nights)

    with pytest.raises(sf.SweepfleetError, match="gc removed the model of store=0"):
        publish(nights.records, Subset(STORE), "done", "asleep", winner=chosen)
    assert current_model() == "c sweep"


def test_an_orphan_that_one_gc_had_to_leave_is_found_by_the_next(fleet):
    nights = fleet()
    nights.play(), gc(nights), nights.play("b")
    [saved] = (each for each in nights.folder.glob(".sweepfleet/**/saved") if each.read_text() == "b sweep")
    orphan, opening = shutil.copytree(saved.parent, saved.parent.with_name("orphan")), saved.parents[2] / "opening.json"

    opening.rename(opening.with_name("aside"))
    gc(nights)
    assert orphan.exists()
    opening.with_name("aside").rename(opening)
    gc(nights)
    assert not orphan.exists()


@pytest.mark.parametrize("dated", [False, True], ids=["one query", "a query a night"])
def test_commands_ask_no_more_of_the_store_as_the_nights_go_by(fleet, command, monkeypatch, dated):
    asked = Counter()

    def counting(name, real):
        def operation(*arguments, **options):
            answer = real(*arguments, **options)
            asked[name] += 1
            if name == "walk":
                asked["walked files"] += len(answer)
            return answer

        return operation

    for name in ("read", "exists", "names", "walk", "delete"):
        monkeypatch.setattr(Folder, name, counting(name, getattr(Folder, name)))

    def costs(count):
        nights = fleet(count, str(count), dated=dated, keep=2, retune="never")
        for _ in range(count - 1):
            nights.play()
        remove(nights.store, find_garbage(nights.store, older_than=time.time() - nights.time + 2.5 * 86400))
        nights.records.catch_up()
        assert nights.records.journal.fold()
        nights.play()
        found = {}
        plan = f"plan fleet.py --param run_date={nights.run_date}"
        for line in (plan, "status demand", "best demand", "gc --dry-run", "gc --older-than 60h"):
            asked.clear()
            command(*line.split())
            found[line] = dict(asked)
        tops = [nights.folder / ".sweepfleet" / top for top in ("snapshots", "prepared", "leases")]
        return found, len(stored_models(nights)), [len(list(top.rglob("*"))) for top in tops]

    assert costs(11) == costs(15)
