"""The journal: many subsets in a commit, folds, and gc of packs, also under races and kills."""

import random
from collections import Counter
from itertools import pairwise

import pytest
from greenlet import getcurrent, greenlet

import sweepfleet as sf
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.journal import journal, saved_batches, serving
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords, UnchangeableError
from sweepfleet.orchestrator.journal.garbage import find_garbage, remove
from sweepfleet.orchestrator.journal.outcomes import ServingChangedError, SubsetUpdate, SupersededError, unasked
from tests.support import block_nights as nights
from tests.support.memory_store import Killed, intercepted


@pytest.fixture
def records(history):
    return history.records


@pytest.fixture
def folds_often(monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_TO_FOLD", 150)


def gc(store):
    return remove(store, find_garbage(store, older_than=0))


def packs(records):
    return {file.path for file in records.store.walk(records.models_folder)}


def test_one_commit_answers_each_subset_by_itself(records):
    subsets = nights.stores(3)
    first, second = (nights.refits(records, subsets, night, "batch") for night in range(2))
    records.publish_all(
        [
            SubsetUpdate(subset, "done", "batch", model, verdict=unasked(None, model), as_of=10)
            for subset, model in zip(subsets, first, strict=True)
        ]
    )
    news = [
        SubsetUpdate(
            subsets[0], "done", "late", second[0], verdict=unasked(records.latest(subsets[0].id).serving, second[0])
        ),
        SubsetUpdate(subsets[1], "done", "late", second[1], as_of=5),
        SubsetUpdate(subsets[2], "done", "late", second[2], verdict=unasked(None, second[2])),
    ]

    published, *refused = FleetRecords(records.store, "demand").publish_all(news)

    assert (published.serving.model, list(map(type, refused))) == (second[0], [SupersededError, ServingChangedError])
    assert [each.sequence for each in records.outcomes().values()] == [2, 1, 1]
    assert records.journal.number == 2


def test_a_whole_batch_is_rolled_back_in_one_commit(records):
    subsets = nights.stores(120)
    first, second = (nights.play_night(records, subsets, night) for night in range(2))
    number = records.journal.number

    done = sf.rollback("demand", batch=second)

    assert {each.serving.model.batch for each in records.outcomes().values()} == {first}
    assert (len(done.subsets), len(done.forecasts), records.journal.number) == (120, 120, number + 1)


def test_opening_reads_no_history_and_no_fold_rewrites_all_of_it(records, folds_often, monkeypatch):
    monkeypatch.setattr(journal, "ROWS_IN_A_TABLE", 100)
    subsets, read = nights.stores(10), []
    batches = [nights.play_night(records, subsets, night) for night in range(60)]

    reader = FleetRecords(intercepted(records.store, lambda _, path: read.append(str(path))), "demand")

    assert {each.winner.batch for each in reader.outcomes().values()} == {batches[-1]}
    assert not any("/tables" in path for path in read)
    assert len(records.store.names("fleets/demand/journal")) <= 5
    assert 6 <= len(records.store.names("fleets/demand/tables")) <= 12
    found = reader.newest_entries([subsets[3].id], lambda outcome: outcome.winner.batch == batches[-8])
    assert found[subsets[3].id].sequence == 53
    assert len({path for path in read if "/tables" in path}) <= 2
    histories = reader.histories(each.id for each in subsets).values()
    assert [[each.winner.batch for each in history] for history in histories] == [batches] * 10


def test_a_refit_in_a_pack_needs_no_other_file(records, command, tmp_path):
    nights.play_night(records, nights.stores(2), 0)
    results = sf.results("demand")

    winner = results.best({"store": 1})

    assert (winner.download(tmp_path / "model") / "model").read_text().endswith("-refit-00000000/1")
    assert results.trials()["score"].to_pylist() == results.table()["score"].to_pylist()
    assert {each["checkpoint"] for each in command("best", "demand", "--json").json["subsets"]} == {
        records.store.locate(*packs(records))
    }


def test_a_pack_goes_with_the_last_of_its_models(records):
    subsets = nights.stores(2)
    records.update_summary(keep=2)
    nights.play_night(records, subsets, 0)
    first = packs(records)
    sf.promote("demand", subset={"store": 0}, pin=True)
    for night in range(1, 5):
        nights.play_night(records, subsets, night)
        gc(records.store)

    assert (len(packs(records)), first <= packs(records)) == (3, True)
    with pytest.raises(sf.SweepfleetError, match="gc` has removed this model"):
        sf.results("demand").history({"store": 1})[1].download("model")
    # Its pack is still there, so it can serve again, and is then kept as the way back.
    sf.promote("demand", subset={"store": 1}, model=sf.results("demand").history({"store": 1})[0].id)
    sf.promote("demand", subset={"store": 0}, pin=False)
    nights.play_night(records, subsets[:1], 5), nights.play_night(records, subsets, 6), gc(records.store)
    assert first <= packs(records)
    nights.play_night(records, subsets, 7), gc(records.store)
    assert not first & packs(records)


@pytest.mark.parametrize("keep", [None, 5])
def test_a_pack_that_no_commit_names_goes_once_no_batch_runs(records, keep):
    subsets, batch = nights.stores(2), nights.begun(records)
    records.update_summary(keep=keep)
    nights.play_night(records, subsets, 0), gc(records.store), nights.play_night(records, subsets, 1)
    named = packs(records)
    records.save_batch(batch)
    late = nights.refits(records, subsets, 2, batch.id)

    gc(records.store)
    assert len(packs(records)) == 3
    records.save_batch(nights.ended(batch, []))
    gc(records.store)

    assert packs(records) == named
    assert all("gc removed the model" in str(each) for each in nights.publish(records, subsets, late))


def test_a_night_of_1000_subsets_and_its_gc_take_few_requests_and_objects(s3_server):
    store, subsets = Store(s3_server.new_store_url()), nights.stores(1000)
    store.initialise()
    FleetRecords(store, "demand").update_summary(keep=1)

    def night(number):
        return nights.play_night(FleetRecords(store, "demand"), subsets, number, block=250), gc(store)

    night(0)
    before = len(store.walk(""))

    assert s3_server.count_requests(store, lambda: night(1)) < 150
    assert len(store.walk("")) - before < 15


def test_status_says_the_same_of_a_batch_whose_subsets_are_in_a_table(history, command, monkeypatch):
    history.batch(ago=900, to="out").done("amer").done("apac").forecast("amer").forecast(
        "apac", "failed", error="x"
    ).end()
    batch = history.batch(ago=100).failed("amer").skipped("apac", "few").running("emea").done("latam", lane=1).save()
    inline = command("status", "demand", "--json").json
    monkeypatch.setattr(saved_batches, "MOST_SUBSETS_INLINE", 0)
    states = list(map(history.records.batch, history.records.batch_ids()))
    for state in states:
        history.records.save_batch(state)

    assert list(map(history.records.batch, history.records.batch_ids())) == states
    assert command("status", "demand", "--json").json == inline
    history.records.store.replace(table := f"fleets/demand/batches/{batch.id}.parquet", b"PAR1")
    assert table in command("status", "demand", "--json").json["warnings"][0]


class Chaos:
    """Two writers, gc, and people who promote and roll back. Each is paused before every use of the store, or killed.

    The writers do not say that they run, so only the journal keeps gc from their packs.
    """

    def __init__(self, store, seed):
        self.store, self.draw, self.seen = store, random.Random(seed), Counter()
        self.subsets, self.told, self.batches = nights.stores(3), [], []
        self.reader = FleetRecords(store, "demand")
        self.reader.update_summary(keep=1)
        self.batches += (nights.play_night(self.reader, self.subsets, night) for night in range(2))

    def run(self, steps):
        parts = [self.write, self.write, self.collect, self.change_by_hand]
        actors = [greenlet(self.living(part)) for part in parts]
        while steps > 0:
            at = self.draw.randrange(len(parts))
            for _ in range(self.draw.choice([1, 1, 3, 10, 25])):
                steps -= 1
                actors[at].switch()
                if actors[at].dead:
                    actors[at] = greenlet(self.living(parts[at]))
        for actor in filter(None, actors):
            actor.throw(Killed)

    def living(self, part):
        def before(operation, path):
            getcurrent().parent.switch()
            if self.draw.random() < {"put": 0.1, "writer": 0.15, "delete": 0.03}.get(operation, 0):
                self.seen[f"killed in {part.__name__} at {operation} in {path.split('/')[2]}"] += 1
                raise Killed

        def live():
            try:
                part(FleetRecords(intercepted(self.store, before), "demand"))
            except (Killed, UnchangeableError) as error:
                self.seen["refused, since gc came first"] += "has removed" in str(error)
            self.check_what_serves()

        return live

    def write(self, records):
        batch = nights.begun(records)
        models = nights.refits(records, self.subsets, 2, batch.id)
        for subset, answer in zip(self.subsets, nights.publish(records, self.subsets, models), strict=True):
            self.seen[type(answer).__name__] += 1
            if not isinstance(answer, Exception):
                self.told.append((subset.id, answer))
        records.save_batch(nights.ended(batch, map(nights.shown, self.subsets, models)))
        self.batches.append(batch.id)

    def collect(self, records):
        self.seen["removed"] += len(gc(records.store))

    def change_by_hand(self, records):
        if self.draw.random() < 0.5:
            self.seen["rolled back"] += len(serving.rollback_batch(records, self.batches[-1]).subsets)
        else:
            subset = self.draw.choice(self.subsets).id
            serving.promote(records, subset, self.draw.choice(records.history(subset)[-5:]).winner.id)
            self.seen["promoted"] += 1

    def check_what_serves(self):
        outcomes, stored = self.reader.outcomes().values(), packs(self.reader)
        assert {place for each in outcomes for model in each.models for place in model.places} <= stored

    def check_history(self):
        histories = FleetRecords(self.store, "demand").histories(each.id for each in self.subsets)
        assert all(histories[subset][told.sequence - 1] == told for subset, told in self.told)
        for history in histories.values():
            assert [each.sequence for each in history] == list(range(1, len(history) + 1))
            for before, after in pairwise(history):
                assert after.serving.model.id != before.serving.model.id == after.serving.verdict.rival


def test_whoever_races_or_is_killed_nothing_is_lost_or_doubled_and_what_serves_stays_whole(store, folds_often):
    is_folder = not store.url.startswith("s3:")
    chaos = Chaos(store, seed=0)

    chaos.run(8000 if is_folder else 500)

    chaos.check_history()
    for night in range(3, 5):
        nights.play_night(chaos.reader, chaos.subsets, night)
    gc(store)
    chaos.check_what_serves()
    assert (len(packs(chaos.reader)), chaos.reader.journal.removing) == (2, set())
    seen = (+chaos.seen).keys()
    assert "SubsetOutcome" in seen
    assert any(each.startswith("killed") for each in seen)
    assert not is_folder or seen >= {
        *("ServingChangedError", "RemovedModelError", "removed", "rolled back", "promoted"),
        "refused, since gc came first",
        "killed in write at put in journal",
        "killed in write at writer in tables",
        "killed in write at delete in journal",
        "killed in collect at put in journal",
        "killed in collect at delete in models",
    }
