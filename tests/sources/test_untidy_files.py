"""Lists of subsets and CSV tables, as people save them."""

import gzip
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
        ("region,store_id,day,price,Price\n", '2 columns are named "price"'),
        ("\n \n", "is empty"),
        (b"PK\x03\x04\x14\0", "a workbook"),
        (CLEAN.encode() + BODY.encode("cp1252"), "mixes encodings"),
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


@pytest.mark.parametrize("above", ["Exported,2024-05-01\nregion,units\n", ",,Sold\nregion,shop,units\n"])
def test_a_skipped_line_that_could_be_the_header_is_warned_of(save, caplog, above):
    shop = "a," * ("shop" in above)
    assert as_table(save(f"{above}emea,{shop}3\napac,{shop}4\n"), "select sum(units) as n from t") == [{"n": 7}]
    [warning] = caplog.messages
    assert "line 2: 'region," in warning


def test_a_table_with_no_header_is_refused(save):
    with pytest.raises(SweepfleetError, match="looks like data, not a header"):
        as_table(save("1,2.5\n3,4.5\n"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_text_is_read_in_any_usual_encoding_and_a_guess_is_warned_of(save, caplog, encoding):
    assert read_text(save('store = "Café €"\r\nx = 1\r'.encode(encoding))) == 'store = "Café €"\nx = 1\n'
    assert ['Read as cp1252, it has "Café"' in message for message in caplog.messages] == [True] * (
        encoding == "cp1252"
    )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\n".join(["город", "Москва", "Новосибирск", "Екатеринбург", ""]), "cp1251"),
        ("地域\n東京都\nさいたま市\nおおさか\n", "cp932"),
    ],
)
def test_code_pages_of_other_scripts_are_recognised(save, text, encoding):
    assert read_text(save(text.encode(encoding))) == text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16-le"])
@pytest.mark.parametrize("word", ["Köln", "São Paulo", "Tromsø", "España", "£5", "Größe"])
def test_a_short_western_list_is_not_taken_for_another_script(save, word, encoding):
    assert read_text(save(f"city\n{word}\n".encode(encoding))) == f"city\n{word}\n"


def test_a_missing_file_or_a_folder_is_the_users_error(tmp_path):
    with pytest.raises(SweepfleetError, match="There is no file"):
        read_text(tmp_path / "absent")
    with pytest.raises(SweepfleetError, match="cannot be read"):
        read_text(tmp_path)
