import os
import shutil
import time

import pytest

from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.garbage import migrate


@pytest.fixture
def root(format_1):
    """Its batches ended long ago. It has an unfinished sweep."""
    migrate(Store(str(format_1 / "store")))
    for file in (format_1 / "store").rglob("*"):
        os.utime(file, (time.time() - 7200,) * 2)
    return format_1 / "store"


def files(root):
    return {file.relative_to(root).as_posix() for file in root.rglob("*") if file.is_file()}


def orphan_checkpoint(root):
    kept = next(root.glob("fleets/*/sweeps/*/*/*/checkpoints/*"))
    return shutil.copytree(kept, kept.with_name("orphan")) / "model.txt"


def test_a_dry_run_lists_what_a_real_one_then_frees(root, command):
    orphan, before = orphan_checkpoint(root), files(root)

    listed = command("gc", "--older-than", "9999w", "--dry-run", "--json").json["files"]
    assert files(root) == before
    command("gc", "--older-than", "9999w")

    assert before - files(root) == {each["path"] for each in listed}
    assert [root / each["path"] for each in listed if each["kind"] == "checkpoints"] == [orphan]
    assert {name for name in before - files(root) if name.startswith("fleets/")} == {str(orphan.relative_to(root))}


def test_an_unfinished_sweep_keeps_its_checkpoint_when_all_else_has_expired(root, command):
    checkpoints = {name for name in files(root) if "/checkpoints/" in name}

    command("gc", "--older-than", "0s")

    assert checkpoints <= files(root)


def test_a_checkpoint_that_is_not_recorded_yet_is_left_while_its_sweep_is_held(root, command):
    orphan = orphan_checkpoint(root)
    lease = FleetRecords(Store(str(root)), "demand").sweep_lease(*orphan.parts[-6:-4])
    assert lease.try_acquire()

    command("gc")
    lease.release()

    assert orphan.exists()
