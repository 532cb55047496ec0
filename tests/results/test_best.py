import base64
import csv
import gzip
import re
import shutil
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import sweepfleet as sf
from sweepfleet.orchestrator.fleet.subsets import Subset, make_subsets
from sweepfleet.orchestrator.fleet.subsets_file import read_subsets_file
from tests.support.history import History

MODEL = {"model.pt": b"weights", "extra/vocabulary.txt": b"words"}


def test_winner_names_its_trial_and_what_it_was_made_from(history):
    batch = history.batch().done("emea", [3.0, 1.0, 2.0]).end()
    winner = sf.results("demand").best({"region": "emea"})
    record = next(iter(history.records.outcomes().values())).winner
    assert (winner.metric, winner.score, winner.trial, winner.trials, winner.stale) == ("loss", 1.0, 1, 3, False)
    assert winner.config == {"lr": 0.002, "epochs": 6}
    assert (winner.snapshot, winner.code, winner.batch) == (record.parts["rows"], record.code, batch.id)
    assert winner.time == datetime.fromtimestamp(record.time, UTC)


def test_json_has_every_subset_with_or_without_a_winner(history, command):
    history.batch(ago=900).done("emea", model=MODEL).done("apac").end()
    history.batch().failed("apac").failed("amer").empty("latam").end()
    rows = command("best", "demand", "--json").json["subsets"]
    assert [(row["subset"]["region"], row["status"], row["stale"], row["score"], row["error"]) for row in rows] == [
        ("amer", "failed", False, None, "ValueError: no good"),
        ("apac", "failed", True, 1.0, "ValueError: no good"),
        ("emea", "done", False, 1.0, None),
        ("latam", "empty", False, None, None),
    ]
    assert Path(rows[2]["checkpoint"], "model.pt").read_bytes() == b"weights"
    assert len({tuple(row) for row in rows}) == 1


def test_table_on_the_terminal_marks_stale_winners_and_keeps_markup(history, command):
    history.batch(ago=900).done("[red]x[/red]").done("apac").end()
    history.batch().failed("apac").end()
    lines = [line.split() for line in command("best", "demand").out.splitlines()]
    assert ["region=[red]x[/red]", "done", "1"] in [line[:2] + line[3:4] for line in lines]
    assert ["region=apac", "stale", "1"] in [line[:2] + line[3:4] for line in lines]
    assert lines[-1][:3] == ["1", "subset", "failed."]


def test_scores_of_unlike_metrics_are_told_apart(history, command):
    history.batch(ago=900).done("emea").done("apac").end()
    history.batch(metric="auc", mode="max").done("emea").end()
    out = command("best", "demand").out
    assert "auc 3" in out
    assert "loss 1" in out
    assert [each.previous_score for each in history.records.outcomes().values()] == [None, None]


def test_earlier_winners_stay_readable_and_each_is_listed_once(history, command, tmp_path):
    history.batch(ago=4000).done("emea", [5.0], model={"model.pt": b"old"}).end()
    history.batch(ago=3000).failed("emea").end()
    history.batch(ago=2000).unchanged("emea").end()
    history.batch(ago=1000).done("emea", [4.0], model=MODEL).end()
    winners = sf.results("demand").history({"region": "emea"})
    assert [winner.score for winner in winners] == [5.0, 4.0]
    assert (winners[0].download(tmp_path / "old") / "model.pt").read_bytes() == b"old"
    listed = command("best", "demand", "--subset", "region=emea", "--history", "--json").json["subsets"]
    assert [row["score"] for row in listed] == [5.0, 4.0]


def test_model_is_downloaded_beside_what_the_folder_holds(history, command):
    history.batch().done("emea", model=MODEL).end()
    Path("model").mkdir()
    Path("model/notes.txt").write_bytes(b"mine")
    assert "Wrote model." in command("best", "demand", "--subset", "region=emea", "--download", "model").out
    found = {str(file.relative_to("model")): file.read_bytes() for file in Path("model").rglob("*") if file.is_file()}
    assert found == {**MODEL, "notes.txt": b"mine"}


def test_damaged_model_does_not_replace_a_good_copy(history):
    history.batch().done("emea", model={"model.pt": b"weights"}).end()
    winner = sf.results("demand").best({"region": "emea"})
    winner.download("model")
    next(Path(".sweepfleet").rglob("model.pt")).write_bytes(b"wei")
    with pytest.raises(sf.SweepfleetError, match="damaged"):
        winner.download("model")
    assert [file.read_bytes() for file in Path("model").iterdir()] == [b"weights"]


@pytest.mark.parametrize(
    ("key", "typed"),
    [
        ({"store": 7}, "STORE=7.0"),
        ({"day": date(2026, 1, 31), "price": Decimal("1.50")}, "price=1.5,day=2026-01-31"),
        ({"open": True}, "open=yes"),
        ({"region": None}, '{"region": null}'),
        ({"region": "a, b"}, '{"region": "a, b"}'),
    ],
)
def test_subset_is_found_as_it_is_typed_and_keeps_its_types(history, command, key, typed):
    history.batch().done(key).end()
    assert command("best", "demand", "--subset", typed, "--json").json["subsets"][0]["score"] == 1.0
    results = sf.results("demand")
    assert results.table().select(list(key)).to_pylist() == [key]
    assert results.best(key).score == 1.0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("demand --subset region=emae", "no subset region=emae. The nearest: region=emea;"),
        ("demand --subset regoin=emea", 'Did you mean "region"?'),
        ("demand --subset emea", "Write region=emea"),
        ("demnad", 'Did you mean "demand"?'),
        ("demand --store nowhere", "There is no store at"),
        ("demand --subset region=apac --download model", "has no checkpoint"),
        ("demand --subset region=amer --download model", "no winner, since it failed: ValueError: no good"),
        ("demand --subset region=emea --download taken", "Choose another folder"),
        ("demand --out winners.xlsx", "must end in .csv or .parquet"),
        ("demand --out missing/winners.parquet", "cannot be written"),
    ],
)
def test_bad_input_gets_one_message(history, command, arguments, message):
    history.batch().done("emea", model=MODEL).done("apac").failed("amer").end()
    Path("taken").touch()
    printed = command("best", *arguments.split(), status=2)
    assert message in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)


def test_csv_keeps_formulas_as_text_and_numbers_as_numbers(history, command):
    batch, keys = history.batch(), ["\t=1+1", "+49", "-x", "=SUM(A1)", "@home", "Zürich"]
    for key in keys:
        batch.done({"=name": key}, [-0.5])
    command("best", "demand", "--out", "winners.csv")
    with Path("winners.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["'=name"] for row in rows] == [*(f"'{key}" for key in keys[:-1]), "Zürich"]
    assert {row["score"] for row in rows} == {"-0.5"}


def test_parquet_is_the_table_with_a_column_per_parameter(history, command):
    batch = history.batch()
    batch.done({"score": 10}, [1.0], configs=[{"net": {"sizes": [8, 8]}, "depth": 3}])
    batch.done({"score": 9}, [2.0], configs=[{"net": {"sizes": [4]}, "depth": "auto"}])
    command("best", "demand", "--out", "winners.parquet")
    table = pq.read_table("winners.parquet")
    assert table.equals(sf.results("demand").table())
    assert table.select(["subset.score", "score", "config.net.sizes", "config.depth"]).to_pydict() == {
        "subset.score": [9, 10],
        "score": [2.0, 1.0],
        "config.net.sizes": ["[4]", "[8, 8]"],
        "config.depth": ["auto", "3"],
    }


def test_columns_have_the_same_types_whatever_the_outcomes(history):
    def schema():
        fields = sf.results("demand").table().schema
        return {field.name: field.type for field in fields if field.name != "region" and "." not in field.name}

    history.batch(ago=3000).save()
    before_any = schema()
    history.batch(ago=2000).failed("emea").end()
    all_failed = schema()
    history.batch(ago=1000).done("emea").end()
    assert before_any == all_failed == schema()
    assert (str(before_any["score"]), str(before_any["error"])) == ("double", "string")


def test_trials_are_those_behind_the_current_winners(history):
    history.batch(ago=900).done("emea", [9.0]).done("apac", [8.0]).end()
    history.batch().done("emea", [2.0, None]).failed("amer").end()
    assert sf.results("demand").trials().select(["region", "trial", "score", "error"]).to_pydict() == {
        "region": ["apac", "emea", "emea"],
        "trial": [0, 0, 1],
        "score": [8.0, 2.0, None],
        "error": [None, None, "RuntimeError: the loss is <nan>"],
    }


def test_winners_outlast_their_sweeps_files(history, command):
    history.batch().done("emea").end()
    shutil.rmtree(".sweepfleet/fleets/demand/sweeps")
    results = sf.results("demand")
    with pytest.warns(UserWarning, match="conclusions/3.json is damaged or missing"):
        assert (results.table().num_rows, results.trials().num_rows) == (1, 0)
    assert "report.html" in command("report", "demand").out


def test_the_winners_are_read_from_the_journal_alone_and_each_commit_once(history, files_read):
    history.batch().done("emea").done("apac").done("amer").end()
    results = sf.results("demand")
    files_read.clear()
    results.best({"region": "emea"})
    results.table()
    assert {path.split("/")[2] for path in files_read} == {"journal"}
    assert sum(path.endswith(".commit") for path in files_read) == 3


def test_all_is_read_from_s3(s3_server, command, tmp_path):
    url = s3_server.new_store_url()
    History(url).batch().done("emea", model=MODEL).failed("amer").end()
    winner = sf.results("demand", store=url).best({"region": "emea"})
    assert (winner.download(tmp_path) / "model.pt").read_bytes() == b"weights"
    status = command("status", "demand", "--store", url, "--json").json
    assert status["counts"] == {"done": 1, "failed": 1}
    assert status["subsets"][0]["log"].startswith(url)
    command("report", "demand", "--store", url, "--out", tmp_path / "report.html")
    packed = re.search(r'<script id="data" type="text/plain">(.*?)<', (tmp_path / "report.html").read_text())[1]
    assert b"region=emea" in gzip.decompress(base64.b64decode(packed))


def test_csv_gives_the_same_subsets_back_as_a_subsets_file(history, command):
    names = ["-x", "'-x", "'tis", "=1+1", "+49", "@home", "007", 'a,"b"', "Zürich", None]
    more = {"store": -3, "share": -0.25, "open": True, "day": date(2026, 1, 2), "at": datetime(2026, 1, 2, 8, 30)}
    keys, batch = [Subset({"name": name, "code": "-c", **more}) for name in names], history.batch()
    for key in keys:
        batch.done(key)
    batch.failed(keys[0], "two\nlines, and a comma")
    command("best", "demand", "--out", "winners.csv")
    read = make_subsets(read_subsets_file(Path("winners.csv"), keys[0].kinds), keys[0].kinds)
    assert sorted(each.label for each in read) == sorted(each.label for each in keys)


def test_skip_s_reason_stands_under_why_and_one_model_s_facts_under_each_other(history, command):
    history.batch().done("amer").skipped("apac", "it has too few rows").end()
    heading, _, _, skipped = command("best", "demand").out.splitlines()
    assert skipped.index("it has too few rows") == heading.index("why")
    lines = [line.split() for line in command("best", "demand", "--subset", "region=amer").out.splitlines()]
    assert (lines[0], lines[3]) == (["subset", "region=amer"], ["loss", "1"])
