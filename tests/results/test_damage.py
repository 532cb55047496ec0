"""A damaged commit stops every command with its name. Whichever other record is damaged, every reader goes on."""

import itertools
import os
import shutil
import time
import warnings
from pathlib import Path

import pytest

import sweepfleet as sf
from sweepfleet.display.status import status_document, status_view
from sweepfleet.orchestrator.journal.garbage import find_garbage
from sweepfleet.orchestrator.results.report import page
from sweepfleet.orchestrator.results.results import open_records
from sweepfleet.orchestrator.results.status import StatusReader

DAMAGES = {
    "empty": lambda file: file.write_bytes(b""),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "missing": Path.unlink,
}


@pytest.fixture
def root(format_1):
    open_records("demand", None).update_summary(keep=2)
    for file in (format_1 / "store").rglob("*"):
        os.utime(file, (time.time() - 7200,) * 2)
    return format_1 / "store"


def test_whichever_record_is_damaged_the_winners_stay_and_gc_takes_no_model(root, monkeypatch):
    records, results = open_records("demand", None), sf.results("demand")
    # Compiling the template would be most of this test's time.
    monkeypatch.setattr(page, "_environment", lambda environment=page._environment(): environment)  # noqa: B008
    winners = results.table().to_pylist()
    files = [
        file for file in sorted(root.rglob("*.json")) if file.relative_to(root).parts[0] in ("fleets", "snapshots")
    ]
    assert len(files) > 20

    # Records of one kind are neighbours in this order, so each kind meets each damage.
    for file, damage in zip(sorted(files, key=_kind), itertools.cycle(DAMAGES), strict=False):
        path, aside = file.relative_to(root).as_posix(), shutil.copy2(file, root.parent / "aside")
        DAMAGES[damage](file)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            assert results.table().to_pylist() == winners, path
            results.trials()
            for region in ("amer", "emea"):
                results.history({"region": region})
        status, found = StatusReader(records).read(), find_garbage(records.store, older_than=10**9)
        list(status_view(status, records.store))
        told = [
            *status_document(status, records.store)["warnings"],
            *found.warnings,
            *(each.message for each in warned),
        ]
        is_told = path in page._render(records) or any(path in str(each) for each in told)

        assert {each.kind for each in found} <= {"snapshots", "prepared values", "leftovers"} or (
            damage == "missing" and "/progress/" in path
        ), path
        if damage != "missing" and _is_needed(path, root):
            assert is_told, path
        shutil.copy2(aside, file)


def _kind(file):
    return file.name if file.name == "opening.json" else file.parent.name if len(file.parent.name) < 32 else ""


def _is_needed(path, root):
    """No reader needs a note of an unfinished sweep, or the records of an attempt that has no model."""
    if "/sweeps/" in path:
        return root.joinpath(*path.split("/")[:6], "checkpoints").exists()
    return path.startswith("fleets/") and "/unfinished/" not in path


@pytest.mark.parametrize("damage", DAMAGES)
def test_once_the_newest_commit_is_lost_no_command_gives_the_answer_from_before_it(root, command, damage):
    first = sf.results("demand").history({"region": "amer"})[0]
    sf.promote("demand", subset={"region": "amer"}, model=first.id)
    newest, models = max(root.glob("fleets/demand/journal/*.commit")), set(root.rglob("model.txt"))
    backup = newest.read_bytes()
    DAMAGES[damage](newest)

    for line in (
        "best demand",
        "best demand --subset region=amer",
        "status demand",
        "report demand",
        "plan fleet.py",
        "run fleet.py",
        "promote demand --subset region=amer",
        "rollback demand --subset region=amer",
    ):
        assert str(newest) in command(*line.split(), status=2).err, line
    assert str(newest) in command("gc", "--older-than", "0s").err
    assert set(root.rglob("model.txt")) == models
    newest.write_bytes(backup)
    assert sf.results("demand").best({"region": "amer"}).id == first.id


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_history_table_is_named_and_what_serves_is_still_known(root, command, damage):
    [table] = root.glob("fleets/demand/tables/*")
    served = command("best", "demand", "--json").json
    DAMAGES[damage](table)

    assert str(table) in command("best", "demand", "--subset", "region=amer", "--history", status=2).err
    assert command("best", "demand", "--json").json == served


def test_gc_leaves_an_attempt_without_its_opening_and_says_so_each_time(root, command):
    kept = next(root.glob("fleets/*/sweeps/*/*/*/checkpoints/*"))
    orphan = shutil.copytree(kept, kept.with_name("orphan"))
    (kept.parents[1] / "opening.json").unlink()

    for _ in range(2):
        assert "opening.json is damaged or missing" in command("gc").err
    assert orphan.exists()


def test_a_file_that_a_file_browser_leaves_in_every_folder_is_no_damage(root, command):
    for folder in [each for each in root.glob("fleets/**/") if "checkpoints" not in each.parts]:
        (folder / ".DS_Store").touch()

    for line in ("status demand", "best demand", "gc", "gc"):
        assert command(*line.split(), "--json").json["warnings"] == []
