import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

from sweepfleet.base.errors import CancelledError, SweepfleetError
from sweepfleet.orchestrator.forecasts import Forecast
from sweepfleet.orchestrator.forecasts.snowflake import session as snowflake_session
from sweepfleet.orchestrator.forecasts.snowflake.session import TargetSession
from tests.forecasts.places import DAY, WRITTEN, Place, forecast
from tests.support.waiting import wait_until
from tests.support.warehouse import PASSWORD


class Killed(BaseException):
    pass


def before_statement(monkeypatch, words, action):
    """Do something once, just before the next statement that has these words."""
    run, left = TargetSession.run, [action]

    def intercepted(self, sql, *more, **options):
        if words in sql and left:
            left.pop()()
        return run(self, sql, *more, **options)

    monkeypatch.setattr(TargetSession, "run", intercepted)


def test_a_table_that_the_user_made_works_and_its_constraints_fail_one_forecast(table):
    table.name = 'snowflake:db.public."My ""own"".table"'
    table.warehouse.execute(
        f'create table {table.name[10:]} (model_id text, "units" number(6, 2) not null, run_date text, region text)'
    )
    table.write(forecast("b", [1]))
    problems = table.write(forecast("a", [12.3]), forecast("b", [None]), forecast("c", [0.125]), forecast("d", [4]))
    assert [each == WRITTEN for each in problems] == [True, False, False, True]
    assert sorted(table.rows("region", "units")) == [("a", Decimal("12.3")), ("b", 1), ("d", 4)]


def test_check_refuses_a_table_that_cannot_be_written(table):
    table.warehouse.execute(f"create table {table.name[10:]} (region text, units float)")
    with pytest.raises(SweepfleetError, match=r"lacks \(run_date, model_id\)"):
        table.open(forecast("a"))
    with pytest.raises(SweepfleetError, match="schema exist"):
        Place("snowflake:db.nowhere.t").open(forecast("a"))
    table.warehouse.refuse_logins()
    with pytest.raises(SweepfleetError, match="Signing in") as refused:
        table.open(forecast("a"))
    assert PASSWORD not in str(refused.value)


def test_many_forecasts_share_a_transaction_in_a_session_that_is_renewed(table):
    forecasts = [forecast(str(n)) for n in range(200)]
    target = table.open(*forecasts)
    table.warehouse.reset()
    table.warehouse.expire_sessions()
    assert target.replace(forecasts) == [WRITTEN] * 200
    target.close()
    assert [query.sql for query in table.warehouse.queries()].count("begin") == 1
    assert len(table.rows()) == 200


def test_the_store_keeps_one_file_of_stamps_for_each_run_date(table):
    for region in ("amer", "emea", "amer"):
        table.write(forecast(region))

    assert len(list(Path(table.store).glob("targets/*/*.json"))) == 1
    assert table.write(forecast("emea", as_of=-1))[0].kept


def test_a_table_that_the_user_made_is_never_altered(table):
    columns = "region text, run_date date, units integer, note text, model_id text"
    table.warehouse.execute(f"create table {table.name[10:]} ({columns})")
    wider, extra, narrower = table.write(forecast("a", [1.5]), forecast("b", [1], low=[0]), forecast("c", [2.0]))
    assert ("holds whole numbers" in wider.error, "never alters" in extra.error, narrower) == (True, True, WRITTEN)
    assert table.rows("region", "units", "note") == [("c", 2, None)]
    assert not [each.sql for each in table.warehouse.queries() if each.sql.startswith(("alter", "comment", "update"))]


def test_lists_are_arrays_and_structs_are_objects(table):
    outcomes = table.write(forecast("a", paths=[[1.5, None]], why=[{"on": DAY}]), forecast("b", paths=[None]))
    assert outcomes == [WRITTEN] * 2
    (create,) = (each.sql for each in table.warehouse.queries() if "comment =" in each.sql)
    assert '"PATHS" ARRAY, "WHY" OBJECT' in create
    (paths, why), blank = table.rows("paths", "why")
    assert (json.loads(paths), json.loads(why), blank) == ([1.5, None], {"on": "2026-01-31"}, (None, None))


def test_a_timestamp_is_refused_where_its_column_would_round_it(table):
    def at(since, moment):
        return Forecast({"since": since}, {}, "m1", pa.table({"at": [moment]}))

    table.warehouse.execute(f'create table {table.name[10:]} (since timestamp(0), "at" timestamp(0), model_id text)')
    whole, fraction = datetime(2026, 1, 1, 12), datetime(2026, 1, 1, 12, 0, 0, 500_000)
    with pytest.raises(SweepfleetError, match="whole seconds"):
        table.open(at(fraction, whole))
    assert "whole seconds" in table.write(at(whole, fraction))[0].error
    assert table.write(at(whole, whole)) == table.write(at(whole, whole)) == [WRITTEN]
    assert table.rows("since", "at") == [(whole, whole)]


def test_a_fault_that_is_not_the_rows_blames_no_forecast(table):
    table.write(forecast("a"))
    with closing(table.open(forecast("a"))) as target:
        table.warehouse.refuse("insert", "003001", "42501", times=1)
        with pytest.raises(SweepfleetError, match="003001"):
            target.replace([forecast("a", [2.0]), forecast("b")])
    assert table.rows("units") == [(1.5,)]


def test_a_full_queue_for_the_lock_is_waited_out(table):
    table.write(forecast("a"))
    with closing(table.open(forecast("a"))) as target:
        table.warehouse.refuse("delete", "000625", "57014", times=6)
        assert target.replace([forecast("a", [2.0])]) == [WRITTEN]
    assert table.rows("units") == [(2.0,)]


def test_a_wait_for_the_lock_has_a_limit_and_a_reason_and_is_aborted_by_a_cancel(table, monkeypatch):
    table.write(forecast("a"))
    assert int(table.warehouse.session_parameters()["LOCK_TIMEOUT"]) == 120
    monkeypatch.setattr(snowflake_session, "QUICK", 0.2)
    table.warehouse.slow(600, matching="delete from")
    with closing(table.open(forecast("a"))) as target, ThreadPoolExecutor() as threads:
        writing = threads.submit(target.replace, [forecast("a", [2.0])])
        wait_until(lambda: "using" in table.warehouse.queries()[-1].sql and target.waiting_for)
        assert "whose lock another session may hold" in target.waiting_for
        table.cancel.set()
        with pytest.raises(CancelledError):
            writing.result()
    assert [each.status for each in table.warehouse.queries() if each.sql.startswith("delete")][-2:] == ["aborted"] * 2
    assert table.rows("units") == [(1.5,)]


def test_a_lock_that_is_never_freed_stops_the_batch(table, monkeypatch):
    table.write(forecast("a"))
    monkeypatch.setattr(snowflake_session, "LOCK_PATIENCE", 0)
    with closing(table.open(forecast("a"))) as target:
        table.warehouse.refuse("delete", "000625", "57014", times=1)
        with pytest.raises(SweepfleetError, match="SHOW LOCKS"):
            target.replace([forecast("a")])


def test_a_batch_that_is_overtaken_before_its_transaction_decides_again(table, monkeypatch):
    table.write(forecast("a"))
    before_statement(monkeypatch, "begin", lambda: table.write(forecast("a", [3.0], as_of=3)))
    kept, written = table.write(forecast("a", [2.0], as_of=2), forecast("b", [2.0], as_of=2))
    assert ("newer rows" in kept.kept, written) == (True, WRITTEN)
    assert table.rows("region", "units") == [("a", 3.0), ("b", 2.0)]


@pytest.mark.parametrize("words", ["update", '$SWEEPFLEET_NEW" to', "drop column"])
def test_the_next_batch_finishes_a_change_of_type_that_was_killed(table, monkeypatch, words):
    def kill():
        raise Killed

    table.write(forecast("a", [1]))
    before_statement(monkeypatch, words, kill)
    with pytest.raises(Killed):
        table.write(forecast("b", [0.5]))
    assert table.write(forecast("c", [2.5])) == [WRITTEN]
    assert [row.keys() for row in table.rows()] == [{"region", "run_date", "units", "model_id"}] * 2
    assert table.rows("units") == [(1.0,), (2.5,)]


def test_a_table_of_release_0_2_follows_the_rules_and_learns_its_fleet(table, tmp_path):
    name, yesterday = table.name[10:], DAY - timedelta(1)
    comment = 'Forecasts from sweepfleet, replaced by ["region", "run_date"]'
    columns = "region varchar, run_date date, units number(38, 0), model_id varchar"
    table.warehouse.execute(f"create table {name} ({columns}) comment = '{comment}'")
    table.warehouse.execute(f"insert into {name} values ('a', '{yesterday}', 1, 'm'), ('a', '{DAY}', 2, 'm')")
    assert "issued later ones" in table.write(forecast("a", day=yesterday))[0].kept
    assert table.write(forecast("a", [2.5])) == [WRITTEN]
    with pytest.raises(SweepfleetError, match='the fleet "demand"'):
        Place(table.name, tmp_path / "another store").open(forecast("a"), fleet="other")
    assert table.rows("units") == [(1.0,), (2.5,)]


@pytest.mark.slow
def test_a_kill_between_delete_and_insert_leaves_the_old_rows(table):
    table.write(forecast("a", [1.0, 2.0]))
    code = (
        f"import os, pytest\nfrom {__name__} import *\n"
        "before_statement(pytest.MonkeyPatch(), 'select C0, C1', lambda: os.kill(os.getpid(), 9))\n"
        f"Place({table.name!r}, {table.store!r}).write(forecast('a', [9.0]))"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == -9
    assert table.rows("units") == [(1.0,), (2.0,)]
    assert table.write(forecast("a", [3.0])) == [WRITTEN]
    assert table.rows("units") == [(3.0,)]
