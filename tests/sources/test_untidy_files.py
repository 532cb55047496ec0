"""Lists of subsets and CSV tables, as people save them."""

import gzip
import re
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.sources import FilesSource
from sweepfleet.cache.text import read_text
from sweepfleet.orchestrator.fleet.subsets import MAX_SUBSETS
from sweepfleet.orchestrator.fleet.subsets_file import read_subsets_file
from tests.sources.reading import rows

CLEAN = "region,store_id,day,price\nZürich,007,2024-01-05,1234.5\nNA,010,2024-02-17,0.25\n"
BODY = CLEAN.partition("\n")[2]
KINDS = {"region": "text", "store_id": None, "day": "date", "price": "float"}
ROWS = [
    {"region": "Zürich", "store_id": "007", "day": date(2024, 1, 5), "price": 1234.5},
    {"region": "NA", "store_id": "010", "day": date(2024, 2, 17), "price": 0.25},
]


def with_days(first, second):
    return CLEAN.replace("2024-01-05", first).replace("2024-02-17", second)


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "untidy header": " REGION ,Store ID,Day,price \n" + BODY,
    "padded cells": CLEAN.replace(",", " , "),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "spaces before quotes": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "title": 'Stores to refit, "north"\n\n' + CLEAN,
    "padded title": "Stores to refit,,,\r\nExported,2024-05-01,,\r\n,,,\r\n" + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "separators at line ends": CLEAN.replace("\n", ",\n"),
    "separators at the rows' ends": CLEAN.replace(BODY, BODY.replace("\n", ",\n")),
    "repeated header": CLEAN.replace("NA,", "region,store_id,day,price\nNA,"),
    "day first": with_days("05/01/2024", "17/02/2024"),
    "month first": with_days("1/5/24", "2/17/24"),
    "dotted dates": with_days("5.1.2024", "17.02.2024"),
    "year first": with_days("2024/1/5", "2024/02/17"),
    "named months": with_days("5-Jan-24", "17 February 2024"),
    "months before days": with_days('"Jan 5, 2024"', '"Saturday, February 17th, 2024"'),
}


@pytest.fixture
def save(tmp_path):
    def save(content):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "t.csv"

    return save


def as_list(path):
    return read_subsets_file(path, KINDS)


def as_table(path, sql="select * from t"):
    return rows(FilesSource(path.parent), sql)


@pytest.mark.parametrize("read", [as_list, as_table])
@pytest.mark.parametrize("form", SAVED)
def test_any_usual_form_gives_the_clean_files_result(save, read, form):
    assert read(save(SAVED[form])) == ROWS


@pytest.mark.parametrize("read", [as_list, as_table])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_days("03/03/2024", "01/02/2024"), r'line 3, column "day": "01/02/2024" may mean 2024-02-01.*YYYY-MM-DD'),
        (
            "region;store_id;day;price\na;1;2024-01-01;1.234\n",
            r'line 2, column "price": "1.234" may mean 1.234 or 1234',
        ),
        ("region\tstore_id\tday\tprice\na\t1\t2024-01-01\t1,234\n", r'"1,234" may mean 1234'),
        (CLEAN + "a,b\n", r"line 4: 'a,b' does not have the 4 cells"),
        (CLEAN.replace("NA", '"N\nA"') + "\n\na,b\n", "line 7: 'a,b' does not"),
        (CLEAN.replace("NA", "NA\0").replace("ü", "u"), "is not text"),
        (CLEAN.replace("1234.5", '"1234.5'), "line 2: a quote is not closed"),
        (CLEAN + "Total,,,1234.75\n", r'line 4.*"Total" looks like a sum'),
        (CLEAN + "Total,2,2024-02-17,1234.75\n", r'line 4.*"Total" looks like a sum'),
        (CLEAN + "Grand total (2 rows),,,1234.75\n", "line 4.*looks like a sum"),
        (with_days("24/01/15", "24/02/17"), r'line 2, column "day": "24/01/15" may mean 2015-01-24.* or 2024-01-15'),
        (with_days("24.01.15", "24.02.17"), r'"24.01.15" may mean 2015-01-24.* or 2024-01-15'),
        *(
            (
                CLEAN.replace("1234.5", "1.234").replace("0.25", "980").replace(",", separator),
                r'line 2, column "price": "1.234" may mean 1.234 or 1234',
            )
            for separator in "\t|"
        ),
        ("region,store_id,day,price,Price\n", '2 columns are named "price"'),
        ("\n \n", "is empty"),
        (b"PK\x03\x04\x14\0", "a workbook"),
        (CLEAN.encode("utf-16")[:-1], "is damaged"),
    ],
    ids=lambda value: "".join(filter(str.isalpha, str(value)))[-16:],
)
def test_what_is_ambiguous_or_broken_is_refused_with_its_place(save, read, content, message):
    with pytest.raises(SweepfleetError, match=message):
        read(save(content))


@pytest.mark.parametrize(
    ("kind", "texts", "values"),
    [
        (None, ["007", "7", "NA", "Paris, TX", "7", "NULL"], ["007", "7", "NA", "Paris, TX", None]),
        ("integer", ["007", "7.0", "-3", str(10**30 + 1)], [7, -3, 10**30 + 1]),
        ("integer", ["7E+00", "1.2E+01", "1.00E+02"], [7, 12, 100]),
        ("decimal", ["0,10", "1.234,5"], [Decimal("0.1"), Decimal("1234.5")]),
        ("boolean", ["TRUE", "no", "1", r"\N"], [True, False, None]),
        (
            "date",
            ["20240131", "1 Feb 2024", "2024-02-02 00:00:00"],
            [date(2024, 1, 31), date(2024, 2, 1), date(2024, 2, 2)],
        ),
        ("date", ["2024-01-31", "01/01/2024"], [date(2024, 1, 31), date(2024, 1, 1)]),
        (
            "timestamp",
            ["1/31/2024 12:05 AM", "1/2/2024 1:05:09 PM"],
            [datetime(2024, 1, 31, 0, 5), datetime(2024, 1, 2, 13, 5, 9)],
        ),
        ("timestamp", ["2024-01-31T10:00:00.25+01:00"], [datetime(2024, 1, 31, 9, 0, 0, 250_000, UTC)]),
    ],
)
def test_a_list_of_one_key_gives_distinct_values_of_its_kind(save, kind, texts, values):
    subsets = read_subsets_file(save("\n".join(["To refit", "Key", *texts])), {"key": kind})
    assert subsets == [{"key": value} for value in values]
    assert [type(subset["key"]) for subset in subsets] == list(map(type, values))


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("integer", "1", "NA"),
        ("integer", "1", "1.5"),
        ("integer", "1", "1.23457E+11"),
        ("integer", "1", "1E+02"),
        ("integer", "1", "inf"),
        ("boolean", "yes", "maybe"),
        ("date", "2024-02-28", "2024-02-30"),
        ("date", "13/01/2024", "01/13/2024"),
        ("date", "2024-02-28", "2024-02-28 09:30"),
    ],
)
def test_a_listed_value_of_another_kind_is_refused_with_its_line(save, kind, good, bad):
    with pytest.raises(SweepfleetError) as raised:
        read_subsets_file(save(f"key\n{good}\n\n{bad}\n"), {"key": kind})
    assert f'line 4, column "key": "{bad}" is not' in str(raised.value)


def test_a_list_may_have_other_columns_nulls_and_empty_text(save):
    subsets = read_subsets_file(save('note,b,a\nx,1,\ny,,""\nz,1,\n'), {"a": "text", "b": "integer"})
    assert subsets == [{"a": None, "b": 1}, {"a": "", "b": None}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("regoin\nemea\n", 'no column "region". Did you mean "regoin"'),
        ("emea\napac\n", "Put this header above its rows: region"),
        ("region\n\n", "no subsets"),
    ],
)
def test_a_list_needs_its_header_and_a_subset(save, content, message):
    with pytest.raises(SweepfleetError, match=message):
        read_subsets_file(save(content), {"region": None})


def test_a_list_may_be_as_long_as_the_limit_and_no_longer(save):
    full = "n\n" + "".join(f"{n}\n" for n in range(MAX_SUBSETS))
    assert len(read_subsets_file(save(full + "0\n"), {"n": "integer"})) == MAX_SUBSETS
    with pytest.raises(SweepfleetError, match="more than 100,000 subsets"):
        read_subsets_file(save(full + "-1\n"), {"n": "integer"})


def test_a_tables_types_come_from_all_of_its_rows(save):
    path = save("n,code,day\n" + "1,1,01/02/2024\n" * 3000 + "1.5,01,13/02/2024 08:00\n")
    assert as_table(path, "select distinct * from t order by n") == [
        {"n": 1.0, "code": "1", "day": datetime(2024, 2, 1)},
        {"n": 1.5, "code": "01", "day": datetime(2024, 2, 13, 8)},
    ]


@pytest.mark.parametrize("text", ["1" * 25, "1E5", "NO", "1.2.10", "13-02-03", "two\nlines"])
def test_codes_in_a_table_stay_text(save, text):
    assert as_table(save(f'code,n\n"{text}",1\n')) == [{"code": text, "n": 1}]


def test_one_column_settles_the_habit_of_another(save):
    assert as_table(save("a;b;c;d\n13/01/2024;01/02/2024;0,5;1.234\n")) == [
        {"a": date(2024, 1, 13), "b": date(2024, 2, 1), "c": 0.5, "d": 1234}
    ]


def test_an_ambiguous_column_spoils_only_the_queries_that_use_it(save):
    path = save("n,day\n1,01/02/2024\n")
    assert as_table(path, "select n from t") == [{"n": 1}]
    with pytest.raises(SweepfleetError, match="may mean"):
        as_table(path, "select day from t")


@pytest.mark.parametrize("odd", ["NA", "#DIV/0!", "$4"])
def test_a_value_that_keeps_a_column_of_numbers_text_is_warned_of(save, caplog, odd):
    table = as_table(save(f"region,units\nNA,1\nEU,2\nEU,{odd}\n"))
    assert [row["units"] for row in table] == ["1", "2", odd]
    [warning] = caplog.messages
    assert f'line 4, column "units": "{odd}" stays as typed' in warning


@pytest.mark.parametrize("at", [0, 1, 40])
@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ("1/{}/2024", "2024-02-01"),
        ("2024-01-{}", "2/1/2024"),
        ("2024-01-{}", "2024-02-30"),
        ("2024-01-{}", "soon"),
        ("{}.5", "2,5"),
    ],
)
def test_one_value_that_is_spelt_unlike_the_rest_is_refused_with_its_line(save, usual, odd, at):
    values = [usual.format(13 + n % 15) for n in range(40)]
    values.insert(at, odd)
    path = save("n;v\n" + "".join(f"1;{value}\n" for value in values))
    with pytest.raises(SweepfleetError, match=f'line {at + 2}, column "v": "{odd}" is not a .* Write every one as'):
        as_table(path, "select n from t order by v")
    assert len(as_table(path, "select n from t")) == 41


def test_a_mark_for_a_missing_date_is_null(save):
    table = as_table(save("n,day\n1,10/13/2024\n2,N/A\n3,9/13/2024\n"), "select day from t order by day")
    assert [row["day"] for row in table] == [date(2024, 9, 13), date(2024, 10, 13), None]


def test_a_short_year_is_settled_by_a_month_of_days_or_by_a_year_that_is_no_day(save):
    month = as_table(save("day\n" + "".join(f"{day:02}/01/24\n" for day in range(1, 32))))
    assert [row["day"] for row in month] == [date(2024, 1, day) for day in range(1, 32)]
    assert as_table(save("day\n99/12/31\n24/01/15\n")) == [{"day": date(1999, 12, 31)}, {"day": date(2024, 1, 15)}]


@pytest.mark.parametrize(("one", "other"), [("2.1", "2.10"), ("+47", "47"), ("1000", "1e3"), ("7", "7.0")])
@pytest.mark.parametrize(
    "sql",
    [
        "select n from t where k = :k",
        "select n from t where K::varchar in (:k)",
        "with s as (select k as kk, n from t) select n from s where kk = :k",
        "select 1 from t join t as u using (k)",
    ],
)
def test_two_keys_are_never_read_as_one_number_though_measures_may_be(save, one, other, sql):
    path = save(f"k,n\n{one},1\n{other},2\n")
    with pytest.raises(SweepfleetError, match=re.escape(f'line 3, column "k": "{other}" and "{one}" are')) as raised:
        rows(FilesSource(path.parent), sql, k=one)
    advised = re.search(r"read_csv\(.*\)", str(raised.value))[0]
    assert rows(FilesSource(path.parent), f"select n from {advised} where k = :k", k=other) == [{"n": 2}]
    assert rows(FilesSource(path.parent), "select k from t where n = :n", n=2) == [{"k": float(one)}]


def test_numbers_that_stay_text_are_not_sorted_as_text_unless_they_are_labels(save):
    path = save("units\n9\n10\nNA\n")
    for sql in ("select max(units) from t", "select * from t order by units"):
        with pytest.raises(SweepfleetError, match=r'line 4, column "units": "NA".*try_cast'):
            as_table(path, sql)
    assert as_table(path, "select max(try_cast(units as double)) as most from t") == [{"most": 10}]
    assert len(as_table(path, "select distinct units from t order by units")) == 3


def test_total_is_data_where_other_rows_have_that_label_too(save):
    assert len(as_table(save("region,n\nemea,1\nTotal,1\nemea,2\nTotal,2\n"))) == 4


def test_a_tables_column_is_named_as_the_query_spells_it(save):
    path = save(",Unit Price,SKU\n0,2,a\n")
    assert as_table(path, 'select "Unit Price", SKU from t') == [{"Unit Price": 2, "SKU": "a"}]
    assert as_table(path) == [{"column1": 0, "unit_price": 2, "sku": "a"}]


def test_a_table_may_be_compressed_or_have_no_rows(tmp_path):
    (tmp_path / "t.tsv.gz").write_bytes(gzip.compress(SAVED["tabs"].encode("utf-16")))
    (tmp_path / "bare.csv").write_text("a,b")
    assert as_table(tmp_path / "t.tsv.gz") == ROWS
    assert as_table(tmp_path / "bare.csv", "select b from bare") == []


@pytest.mark.parametrize(
    ("head", "columns"),
    [
        ("region,2024\nemea,NA\namer,3\napac,4\n", ["region", "2024"]),
        ("region,2024\nemea,\namer,3\napac,4\n", ["region", "2024"]),
        (",,units\nemea,a,2\namer,b,3\napac,c,4\n", ["column1", "column2", "units"]),
        (",,units\nemea,a,NA\namer,b,3\napac,c,4\n", ["column1", "column2", "units"]),
        ("Sales,,\nregion,2023,2024\nemea,1,2\namer,2,3\napac,3,4\n", ["region", "2023", "2024"]),
    ],
)
def test_an_unusual_header_costs_no_row(save, head, columns):
    table = as_table(save(head))
    assert [row[columns[0]] for row in table] == ["emea", "amer", "apac"]
    assert list(table[0]) == columns


@pytest.mark.parametrize("body", ["0,a,b,Oslo\n1,c,d,Rome\n2,e,f,Bern\n", "x,a,b,Oslo\ny,c,d,Rome\nz,e,f,Bern\n"])
def test_a_header_that_names_only_its_last_column_costs_no_row(save, body):
    assert [row["city"] for row in as_table(save(",,,city\n" + body))] == ["Oslo", "Rome", "Bern"]


@pytest.mark.parametrize(
    "head",
    ["Exported,2024-05-01\nregion,units\n", ",Sold\nregion,units\n", "Exported,2024-05-01,,\nregion,units,2023,2024\n"],
)
def test_of_two_lines_that_could_be_the_header_the_query_must_bear_one_out(save, head):
    years = ",1,2" * ("2023" in head)
    path = save(f"{head}emea,3{years}\napac,4{years}\n")
    assert as_table(path, "select sum(units) as n from t") == [{"n": 7}]
    with pytest.raises(SweepfleetError, match=r"the header may be line 1 .* or line 2 \(region, units"):
        as_table(path)


def test_a_table_with_no_header_is_refused(save):
    with pytest.raises(SweepfleetError, match="looks like data, not a header"):
        as_table(save("1,2.5\n3,4.5\n"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_text_is_read_in_any_usual_encoding_and_a_guess_is_warned_of(save, caplog, encoding):
    assert read_text(save('store = "Café €"\r\nx = 1\r'.encode(encoding))) == 'store = "Café €"\nx = 1\n'
    assert ["is read as Windows-1252" in message for message in caplog.messages] == [True] * (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16-le"])
@pytest.mark.parametrize("word", ["Köln", "São Paulo", "Tromsø", "España", "£5", "Größe"])
def test_a_short_western_list_is_not_taken_for_another_script(save, word, encoding):
    assert read_text(save(f"city\n{word}\n".encode(encoding))) == f"city\n{word}\n"


def test_a_missing_file_or_a_folder_is_the_users_error(tmp_path):
    with pytest.raises(SweepfleetError, match="There is no file"):
        read_text(tmp_path / "absent")
    with pytest.raises(SweepfleetError, match="cannot be read"):
        read_text(tmp_path)
