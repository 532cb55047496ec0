"""promote, rollback and what `best` then gives, on records alone."""

from pathlib import Path

import pytest

import sweepfleet as sf
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.batches import BatchState
from sweepfleet.orchestrator.journal.garbage import find_garbage, remove
from tests.support.played_nights import PlayedNights

STORE, FLAG = {"store": 0}, ("--subset", "store=0")


@pytest.fixture
def nights(tmp_path, monkeypatch):
    """Three nights of two subsets."""
    made = PlayedNights(tmp_path / "project", 9, subsets=2, keep=1, retune="never")
    monkeypatch.chdir(made.folder)
    for _ in range(3):
        made.play()
    return made


def models():
    return [each.id for each in sf.results("demand").history(STORE)]


def serving(subset=STORE):
    return (sf.results("demand").best(subset).download("fetched") / "saved").read_text()


def gc(nights):
    remove(nights.store, find_garbage(nights.store, older_than=0))


def test_each_rollback_goes_one_model_further_back_until_there_is_none(nights, command):
    served = [serving() for _ in range(2) if command("rollback", "demand", *FLAG)]

    assert served == ["2 refit", "1 sweep"]
    assert "no earlier model" in command("rollback", "demand", *FLAG, status=2).err
    assert serving({"store": 1}) == "3 refit"


def test_a_withdrawn_model_s_night_stays_marked_until_the_model_serves_again(nights):
    def marked():
        return [(each.id, each.night) for each in nights.records.history(Subset(STORE).id)[-1].withdrawn]

    _, second, third = models()
    scores = nights.records.latest(Subset(STORE).id).nights
    sf.rollback("demand", subset=STORE)
    sf.rollback("demand", subset=STORE)
    nights.play()
    assert marked() == [(third, scores[2]), (second, scores[1])]

    sf.promote("demand", subset=STORE, model=third)
    assert marked() == [(second, scores[1])]


def test_every_change_is_a_record_of_when_from_to_why_and_both_scores(nights):
    first, _, third = sf.results("demand").history(STORE)

    sf.promote("demand", subset=STORE, model=first.id)

    before, after = (each.serving for each in nights.records.history(Subset(STORE).id)[-2:])
    assert (before.model.id, after.since > before.since) == (third.id, True)
    assert after.verdict.model_dump(include={"model", "rival", "score", "rival_score", "why"}) == {
        "model": first.id,
        "rival": third.id,
        "score": first.score,
        "rival_score": third.score,
        "why": "it was promoted by hand",
    }


def test_a_batch_is_rolled_back_but_for_subsets_that_have_moved_on(nights, command):
    batch = sf.results("demand").best(STORE).batch
    sf.promote("demand", subset={"store": 1}, pin=True)

    done = command("rollback", "demand", "--batch", batch, "--json", status=1).json

    assert [each["subset"] for each in done["subsets"]] == [STORE]
    assert "store=1 is pinned" in done["left_alone"][0]["reason"]
    assert (serving(), serving({"store": 1})) == ("2 refit", "3 refit")
    assert sf.rollback("demand", batch=batch).subsets == []


def test_a_pin_outlasts_nights_and_gc_and_only_a_flag_moves_it(nights, command):
    first = models()[0]
    command("promote", "demand", *FLAG, "--model", first, "--pin")
    for _ in range(3):
        nights.play()
        gc(nights)

    assert "--unpin" in command("promote", "demand", *FLAG, status=2).err
    assert "goes on serving" in command("promote", "demand", *FLAG, "--unpin").out
    assert serving() == "1 sweep"
    nights.play()
    assert serving() == "7 refit"


def test_gc_leaves_the_way_back_and_a_model_that_it_took_cannot_be_made_to_serve(nights, command):
    gc(nights)

    assert "raise `keep`" in command("promote", "demand", *FLAG, "--model", models()[0], status=2).err
    command("rollback", "demand", *FLAG)
    assert "has removed" in command("rollback", "demand", *FLAG, status=2).err
    assert serving() == "2 refit"


def test_refits_after_a_rollback_take_that_model_s_config(nights):
    old = sf.results("demand").best(STORE).config
    nights.edit(retune="never", trials=4)
    nights.play(rows="more trials")
    nights.records.update_all([(Subset(STORE).id, with_another_config)])
    sf.rollback("demand", subset=STORE)
    nights.play()

    assert nights.records.serving_model(Subset(STORE).id).basis.point == old


def with_another_config(last):
    """Every played sweep ends at the same point."""
    winner = last.winner.model_copy(update={"basis": last.winner.basis.model_copy(update={"point": {"x": 0.9}})})
    return last.model_copy(update={"winner": winner, "serving": last.serving.model_copy(update={"model": winner})})


def test_under_manual_only_the_first_model_serves_unasked(nights, command):
    nights.edit(retune="never", promote="manual")
    nights.play()
    assert serving() == "3 refit"

    command("promote", "demand", *FLAG)
    assert serving() == "4 refit"


def test_best_fetches_any_model_by_its_id_and_every_serving_one(nights, command):
    command("best", "demand", "--model", models()[0], "--download", "one")
    sf.rollback("demand", subset=STORE)
    listed = command("best", "demand", "--download", "all", "--json").json["subsets"]

    assert Path("one/saved").read_text() == "1 sweep"
    assert {each["downloaded"]: Path(each["downloaded"], "saved").read_text() for each in listed} == {
        "all/store=0": "2 refit",
        "all/store=1": "3 refit",
    }
    assert sf.results("demand").table()["model"].to_pylist() == [each["model"] for each in listed]


def test_in_a_store_of_format_1_what_is_current_serves_and_can_be_pinned(format_1, command):
    [current] = command("best", "demand", "--subset", "region=amer", "--json").json["subsets"]

    change = sf.promote("demand", subset={"region": "amer"}, pin=True)

    assert (change.before, change.serving, change.pinned) == (current["model"], current["model"], True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("rollback demand", "either one subset, or one batch"),
        ("rollback demand --batch yesterday", "has no batch 'yesterday'. The latest are"),
        ("rollback demand --batch running", "still running"),
        ("promote demand --subset store=7", "store=7"),
        ("promote demand --subset store=0 --model abc", "has no model 'abc'. Its latest are"),
        ("promote demand --subset store=0 --pin --unpin", "not both"),
        ("best demand --model abc", "abc"),
        ("predict fleet.py --to forecasts", "has no `predict`"),
        ("try fleet.py --config [1]", "no JSON object"),
        ("try fleet.py --predict", "has no `predict`"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(nights, command, arguments, cause):
    nights.records.save_batch(BatchState.new(nights.spec.fleet, "running"))
    before = nights.records.outcomes()

    assert cause in command(*arguments.split(), status=2).err
    assert nights.records.outcomes() == before
