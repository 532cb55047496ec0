import os
import shutil
import subprocess
import sys
from contextlib import closing
from datetime import date, timedelta
from pathlib import Path

import pyarrow as pa
import pytest

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.store.versioned import VersionedFolder, open_versioned
from sweepfleet.orchestrator.forecasts import Forecast
from tests.forecasts.places import DAY, WRITTEN, Place, as_each_reader_sees, forecast

ROOT = Path(__file__).parents[2]


class Killed(BaseException):
    pass


def before_write(monkeypatch, prefix, action):
    """Do something once, just before the next write of a file whose name starts so."""
    swap, left = VersionedFolder.swap, [action]

    def intercepted(self, name, *more):
        if name.startswith(prefix) and left:
            left.pop()()
        return swap(self, name, *more)

    monkeypatch.setattr(VersionedFolder, "swap", intercepted)


def units_for_each_reader(folder, **how):
    first, *others = (sorted(rows["units"].to_pylist()) for rows in as_each_reader_sees(folder.name, **how))
    assert all(each == first for each in others)
    return first


def test_every_reader_takes_the_folder_as_it_is_after_a_kill(folder):
    folder.write(forecast("a", [1.0, 2.0]), forecast("b", []), forecast("x=y", [3.0]))
    code = (
        "import os\nfrom tests.forecasts.places import *\n"
        f"target = Place({folder.name!r}).open(forecast('a'))\n"
        "os.fsync = lambda _: os.kill(os.getpid(), 9)\ntarget.replace([forecast('a', [9.0])])"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == -9
    (left,) = Path(folder.name).parent.glob(".forecasts.unfinished/.part-*")
    assert units_for_each_reader(folder) == [1.0, 2.0, 3.0]
    os.utime(left, (0, 0))
    folder.write(forecast("a"))
    assert not left.exists()


def test_the_next_batch_finishes_a_change_of_columns_that_was_killed(folder, monkeypatch):
    for days in (1, 2):
        folder.write(forecast("a", [days], DAY - timedelta(days), note=[None]))

    def kill():
        raise Killed

    before_write(monkeypatch, "part-2026-01-29", kill)
    with pytest.raises(Killed):
        folder.write(forecast("a", [0.5], note=["x"], low=[0]))
    assert units_for_each_reader(folder, but_polars=True) == [1, 2]
    folder.open(forecast("a")).close()
    assert units_for_each_reader(folder) == [1, 2]
    assert folder.rows("low") == [(None,), (None,)]


def test_a_batch_that_missed_a_change_of_columns_cannot_write_the_old_ones(folder, monkeypatch):
    folder.write(*(forecast(str(number), [1]) for number in range(64)))
    before_write(monkeypatch, "part-", lambda: folder.write(forecast("a", [0.5], DAY - timedelta(1), low=[0])))
    assert folder.write(forecast("late", [2])) == [WRITTEN]
    assert units_for_each_reader(folder) == [0.5, *[1] * 64, 2]


def test_a_widening_is_undone_if_a_value_that_it_would_round_came_first(folder, monkeypatch):
    folder.write(forecast("a", [1]))
    before_write(monkeypatch, "0-columns", lambda: folder.write(forecast("b", [2**53 + 1])))
    assert "holds whole numbers" in folder.write(forecast("c", [0.5]))[0].error
    assert units_for_each_reader(folder) == [1, 2**53 + 1]


@pytest.mark.parametrize("before", [0, 3, 64])
def test_two_batches_that_add_one_subset_do_not_double_it(folder, monkeypatch, before):
    folder.write(forecast("empty", [0.0], DAY - timedelta(1)), *(forecast(str(n), [0.0]) for n in range(before)))
    rivals = [forecast(f"other {n}", [0.0]) for n in range(200)]
    before_write(monkeypatch, "part-", lambda: folder.write(*rivals, forecast("a", [2.0], as_of=2)))
    kept, written = folder.write(forecast("a", [1.0], as_of=1), forecast("b", [3.0]))
    assert ("newer rows" in kept.kept, written) == (True, WRITTEN)
    assert [units for units in units_for_each_reader(folder) if units] == [2.0, 3.0]


def test_a_large_forecast_has_a_file_to_itself(folder):
    large = pa.repeat(1.0, 2**20)
    folder.write(forecast("a"), forecast("large", large), forecast("b"), forecast("c"))
    files = sorted(Path(folder.name).glob("part-*"))
    before = [file.read_bytes() for file in files]
    folder.write(forecast("b", [2.0]))
    assert [file.read_bytes() == content for file, content in zip(files, before, strict=True)] == [True, True, False]


def test_stored_files_keep_their_names_and_digests(folder):
    folder.write(forecast("emea"))
    head, part = sorted(Path(folder.name).iterdir())
    assert (head.name, part.name) == ("0-columns.parquet", "part-2026-01-31-00000.parquet")
    assert b'"03b594cb125f43c15f460d7e"' in part.read_bytes()


def test_a_data_set_outlives_its_oldest_files(folder):
    folder.write(*(forecast(str(number)) for number in range(130)))
    for name in ("0-columns.parquet", "part-2026-01-31-00000.parquet"):
        Path(folder.name, name).unlink()
    assert folder.write(forecast("0", [2]), forecast("129", [3])) == [WRITTEN] * 2
    assert folder.rows("region", "units") == [("0", 2), ("128", 1.5), ("129", 3)]


def test_a_damaged_file_is_named(folder):
    folder.write(forecast("a"))
    Path(folder.name, "part-2026-01-31-00000.parquet").write_bytes(b"PAR1")
    with pytest.raises(SweepfleetError, match=r"00000\.parquet is damaged"):
        folder.write(forecast("a"))


def test_a_target_of_release_0_2_follows_the_rules_and_widens(folder):
    def served(day, days, region="amer", **more):
        rows = pa.table({"days": [days], "regions": [2], **more})
        return Forecast({"region": region}, {"run_date": date(2026, 1, day)}, "new", rows)

    shutil.copytree(ROOT / "tests/fixtures/format-2/forecasts", folder.name)
    with pytest.raises(SweepfleetError, match='the fleet "served"'):
        folder.open(served(5, 0), witness=lambda: [("served", {"region": "amer", "run_date": "2026-01-04"})])
    kept, written = folder.write(served(3, 7), served(3, 8, "emea"))
    assert ("issued later ones" in kept.kept, written) == (True, WRITTEN)
    assert "without --no-promote" in folder.write(served(4, 7), no_promote=True)[0].kept
    assert folder.write(served(4, 9)) == folder.write(served(2, 0.5, low=[1]), accept=True) == [WRITTEN]
    with pytest.raises(SweepfleetError, match='the fleet "demand"'):
        folder.open(served(5, 0), fleet="other")
    for rows in as_each_reader_sees(folder.name):
        assert sorted(rows["days"].to_pylist()) == [0.5, 2, 8, 9]


def test_check_refuses_a_place_that_is_not_for_forecasts(tmp_path, s3_server):
    (tmp_path / "notes.txt").write_text("mine")
    for name, cause in [
        (tmp_path, "notes.txt"),
        (tmp_path / "notes.txt", "A file is where a folder should be"),
        (tmp_path / "notes.txt" / "below", "A file is where a folder should be"),
        ("s3://no-such-bucket/forecasts", "Create its bucket"),
        ("nothing://bucket/forecasts", "Correct the URL"),
    ]:
        with pytest.raises(SweepfleetError, match=cause):
            Place(str(name)).open(forecast("a"))
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_a_night_on_s3_takes_few_requests_and_files_however_old_the_target_is(bucket, s3_server):
    def night(day, subsets, burst):
        forecasts = [forecast(str(number), day=DAY + timedelta(day)) for number in range(subsets)]
        with closing(bucket.open(*forecasts)) as target:
            for start in range(0, subsets, burst):
                assert set(target.replace(forecasts[start : start + burst])) == {WRITTEN}

    def requests(day, subsets=1000):
        return s3_server.count_requests(bucket, lambda: night(day, subsets, 100))

    bucket.url = bucket.name
    night(0, 1000, 100)
    young = requests(1)
    for day in range(2, 12):
        night(day, 1000 if day == 11 else 1, 1000)
    assert requests(12) <= young < 50
    assert requests(12) < 60
    assert len(open_versioned(bucket.name).names("part-2026-02-12")) == 10
