import subprocess
import sys

import pytest

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.sql import Query, bind, parameters


@pytest.mark.parametrize(
    ("sql", "names"),
    [
        ("select * from t where b = :b and a=:a or c in (:b,:c_2);", ["b", "a", "c_2"]),
        ("select :date, :order, :région", ["date", "order", "région"]),
        ("select a::date, :day::date", ["day"]),
        ('select v:field, v:a.b[0]:c, "V":d, parse_json(s):e from t', []),
        ("select l[1:n], {'a':b} from t", []),
        ("select ':a', \":b\", $$ :c $$, '12:30' -- :d\n /* :e */", []),
        (r"select 'it\'s', :a", ["a"]),
        (r"select replace(p, '\', '/'), :a, '\'", ["a"]),
        ("select n // 2 = :half", ["half"]),
    ],
)
def test_parameters_are_told_from_other_colons(sql, names):
    assert parameters(sql) == names


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("select 'open", "never closed"),
        (" -- nothing\n", "empty"),
        ("select 1; select 2", "several statements"),
        ("select * from t where a = ?", "Name the parameter"),
    ],
)
def test_unusable_sql_is_refused_with_the_cause(sql, message):
    with pytest.raises(SweepfleetError, match=message):
        parameters(sql)


def test_values_never_enter_the_sql():
    query = Query("select :a, :b, :a like 'x%'", {"a": "'; --", "b": 2, "spare": 3})
    assert bind(query, "snowflake") == ("select ?, ?, ? like 'x%'", ["'; --", 2, "'; --"])
    assert bind(query, "duckdb") == ("select $1, $2, $1 like 'x%'", ["'; --", 2])


def test_only_equality_with_a_null_is_rewritten():
    query = Query("a=:null and :null=b and c=:one and d>=:null and e<=:null and f!=:null", {"null": None, "one": 1})
    assert bind(query, "snowflake")[0] == (
        "a IS NOT DISTINCT FROM ? and ? IS NOT DISTINCT FROM b and c=? and d>=? and e<=? and f!=?"
    )


def test_a_parameter_without_a_value_is_offered_the_nearest():
    with pytest.raises(SweepfleetError, match=r':regoin, which has no value. Did you mean "region"'):
        bind(Query("select :regoin", {"region": 1}), "duckdb")


def test_importing_the_sources_loads_no_engine():
    code = (
        "import sys, sweepfleet.cache.sources, sweepfleet.cache.sql, sweepfleet.cache.text;"
        "print(*{'duckdb', 'snowflake', 'sqlglot', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
