"""Bringing the stores of earlier releases to today's format."""

import itertools
import json
import shutil
import time
from pathlib import Path

import pytest

import sweepfleet as sf
from sweepfleet.base.processes import Process
from sweepfleet.cache.store import FORMAT, Store
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal import migration
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.garbage import migrate
from sweepfleet.orchestrator.journal.unfinished import UnfinishedSweeps
from tests.support.memory_store import Killed, intercepted

FIXTURES = Path(__file__).with_name("fixtures")
AMER = Subset({"region": "amer"}).id
OLD = {"pulls", "scans", "hints", "history", "current", "pins", "fleet.json"}


@pytest.fixture(params=["format-1", "format-2"])
def root(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / request.param, tmp_path / "project"))
    return Path("store").absolute()


def contents(store):
    fleets = [FleetRecords(store, name) for name in store.names("fleets")]
    return {each.fleet: (each.histories(each.outcomes()), each.summary()) for each in fleets}


def files(root):
    return {file: file.read_bytes() for file in root.rglob("*") if file.is_file()}


def old_names(store):
    return OLD.intersection(part for file in store.walk("") for part in file.path.split("/"))


def test_commands_that_only_look_write_nothing_and_say_the_same_after_the_migration(root, command):
    lines = ["status demand", "best demand", "best demand --subset region=amer --history"]
    before = files(root)

    said = [command(*line.split(), "--json").json for line in lines]
    for line in ("report demand", "plan fleet.py", "gc --dry-run"):
        command(*line.split())

    assert files(root) == before
    command("gc")
    assert [command(*line.split(), "--json").json for line in lines] == said
    assert (Store(str(root)).check_format(), old_names(Store(str(root)))) == (FORMAT, set())


def test_every_entry_comes_along_also_in_several_tables(root, store, monkeypatch):
    monkeypatch.setattr(migration, "ROWS_IN_A_TABLE", 1)
    for file, content in files(root).items():
        if "checkpoints" not in file.parts and "trials" not in file.parts:
            store.replace(file.relative_to(root).as_posix(), content)

    migrate(store)

    found = contents(store)
    for file in root.glob("fleets/*/history/*/*.json"):
        old, new = json.loads(file.read_text()), found[file.parts[-4]][0][file.parent.name][int(file.stem) - 1]
        assert (new.sequence, new.status, new.time) == (old["sequence"], old["status"], old["time"])
        serving = old["promoted"]["model"] if old.get("promoted") else old["winner"]
        assert (new.serving and new.serving.model.attempt) == (serving and serving["attempt"])
    assert old_names(store) == set()


def test_a_kill_at_any_step_changes_no_answer_and_the_next_writer_finishes(root, tmp_path):
    whole = contents(Store(str(root)))
    cut_off = {file.parents[1].relative_to(root).as_posix() for file in root.rglob("progress/*.json")}
    for writes in itertools.count():
        store, left = Store(str(shutil.copytree(root, tmp_path / str(writes)))), iter(range(writes))

        def before(operation, _, left=left):
            if operation in ("put", "writer", "delete", "delete_tree") and next(left, None) is None:
                raise Killed

        try:
            migrate(intercepted(store, before))
        except Killed:
            assert contents(store) == whole
        else:
            break
        migrate(store)
        assert (contents(store), old_names(store)) == (whole, set())
        assert cut_off <= set(UnfinishedSweeps(store, "fleets/demand").attempts.values())
    assert writes > 8


def test_a_reader_that_a_migration_overtakes_gives_the_whole_history(root):
    store = Store(str(root))
    reader, whole = FleetRecords(store, "demand"), FleetRecords(store, "demand").history(AMER)
    reader.catch_up()
    migrate(store)

    assert reader.entries({AMER: 1}) == {AMER: whole[0]}


@pytest.mark.parametrize("lost", [f"history/{AMER}/2.json", f"current/{AMER}.json", "the copy lags"])
def test_one_lost_record_of_a_subset_changes_no_answer(root, lost):
    store, fleet = Store(str(root)), root / "fleets" / "demand"
    whole = contents(store)
    if lost == "the copy lags":
        shutil.copy(fleet / f"history/{AMER}/1.json", fleet / f"current/{AMER}.json")
    else:
        (fleet / lost).unlink()

    assert contents(store) == whole
    migrate(store)
    assert contents(store) == whole


def test_a_damaged_record_with_no_copy_is_named_and_nothing_is_deleted(root, command):
    (damaged := root / f"fleets/demand/history/{AMER}/1.json").write_text("{")

    assert str(damaged) in command("promote", "demand", "--subset", "region=amer", "--pin", status=2).err
    assert str(damaged) in command("gc").err
    assert (damaged.parent / "2.json").exists()


def test_it_waits_for_a_batch_of_an_earlier_release(root, command):
    file = max(root.glob("fleets/demand/batches/*"))
    running = {"ended": None, "updated": time.time(), "process": Process.current().model_dump()}
    file.write_text(json.dumps(json.loads(file.read_text()) | running))
    before = files(root)

    assert f"running the batch {file.stem}" in command("gc", status=2).err
    assert files(root) == before


def test_the_winners_of_format_1_can_be_rolled_back_in_their_order(format_1):
    first, second = sf.results("demand").history({"region": "amer"})

    [change] = sf.rollback("demand", subset={"region": "amer"}).subsets

    assert (change.before, change.serving) == (second.id, first.id)
    with pytest.raises(sf.SweepfleetError, match="no earlier model"):
        sf.rollback("demand", subset={"region": "amer"})
