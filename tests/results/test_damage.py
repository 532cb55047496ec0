"""Whichever one record is empty, cut short or missing, every reader goes on."""

import itertools
import os
import shutil
import time
import warnings
from pathlib import Path

import pytest

import sweepfleet as sf
from sweepfleet.display.status import status_document, status_view
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.records.garbage import find_garbage
from sweepfleet.orchestrator.records.report import page
from sweepfleet.orchestrator.records.results import open_records
from sweepfleet.orchestrator.records.status import StatusReader

DAMAGES = {
    "empty": lambda file: file.write_bytes(b""),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "missing": Path.unlink,
}
AMER = Subset({"region": "amer"}).id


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
    assert len(files) > 30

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
        if "/current/" in path or (damage != "missing" and _is_needed(path, root)):
            assert is_told, path
        shutil.copy2(aside, file)


def _kind(file):
    return file.name if file.name == "opening.json" else file.parent.name if len(file.parent.name) < 32 else ""


def _is_needed(path, root):
    """Nothing reads a pin, or the records of an attempt that has no model."""
    if "/sweeps/" in path:
        return root.joinpath(*path.split("/")[:6], "checkpoints").exists()
    return path.startswith("fleets/") and "/pins/" not in path


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_subset_whose_newest_record_is_lost_twice_over_is_reported_with_the_fix(root, command, damage):
    DAMAGES[damage](root / f"fleets/demand/current/{AMER}.json")
    DAMAGES["empty"](root / f"fleets/demand/history/{AMER}/2.json")

    for reader in ("status", "best"):
        document = command(reader, "demand", "--json").json
        [amer] = (each for each in document["subsets"] if each["subset"] == {"region": "amer"})
        assert (amer["status"], amer["stale"]) == ("failed", True)
        assert "--force" in amer["error"]
        assert f"current/{AMER}.json is damaged or missing" in document["warnings"][0]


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
