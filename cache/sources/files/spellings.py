"""Tells what a column of text holds, from the ways in which people write numbers, dates and booleans.

A column has one spelling. Each value rules out the spellings that it does not fit, so 13/02/2024
settles what 01/02/2024 means. Where those that are left disagree, the column is ambiguous.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import pyarrow as pa
import pyarrow.compute as pc

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.sources.files.delimited import DelimitedFile

_DAYS_IN_EVERY_MONTH = 28


@dataclass(frozen=True)
class Spelling:
    """One way to write values. `standard` rewrites them so that Arrow can cast them to `type`."""

    type: pa.DataType
    pattern: str
    standard: Callable[[pa.Array], pa.Array]
    # The habit that it presumes, such as "day first". Other columns of the file may bear it out.
    habit: str | None = None

    def read(self, texts: pa.Array) -> pa.Array:
        return self.standard(texts).cast(self.type)

    def matches(self, texts: pa.Array) -> pa.Array:
        return pc.match_substring_regex(texts, f"(?i)^(?:{self.pattern})$")

    def fits(self, texts: pa.Array) -> bool:
        if not pc.all(self.matches(texts), min_count=0).as_py():
            return False
        try:
            values = self.read(texts)
        except pa.ArrowInvalid:
            return False
        # A first field that takes as many values as a month has days is the day.
        return self.habit != "year first" or pc.count_distinct(pc.year(values)).as_py() < _DAYS_IN_EVERY_MONTH


class Candidates:
    """The spellings that fit all of a column's `texts`, the plainest first, and a text that they read differently."""

    def __init__(self, file: DelimitedFile, name: str, texts: pa.Array, spellings: Iterable[Spelling]) -> None:
        self._file, self._name, self.texts = file, name, texts
        # A few values rule out most spellings, at a fraction of the cost.
        likely = [spelling for spelling in spellings if spelling.fits(texts[:16])]
        distinct = texts.unique() if likely else texts
        self.left = [spelling for spelling in likely if spelling.fits(distinct)]
        rivals = (pair for pair in combinations(self.left, 2) if pair[0].habit != pair[1].habit)
        self.doubt = next(filter(None, (_disagreement(*pair, distinct) for pair in rivals)), None)

    def choose(self, habits: set[str | None]) -> Spelling:
        """Give the column's spelling. `habits` are those that the file has shown."""
        borne_out = [spelling for spelling in self.left if not self.doubt or spelling.habit in habits]
        if not self.doubt or len({spelling.habit for spelling in borne_out}) == 1:
            return borne_out[0]
        text, readings = self.doubt
        fix = "dates as YYYY-MM-DD" if pa.types.is_temporal(self.left[0].type) else "numbers as 1234 or 1.2340"
        raise SweepfleetError(f'{self._file.locate(self._name, text)}: "{text}" may mean {readings}. Write {fix}.')


def usual_habits(file: DelimitedFile, columns: Collection[Candidates]) -> set[str | None]:
    """Give the habits that a file's columns prove, or that its separator implies."""
    habits = {column.left[0].habit for column in columns if len({spelling.habit for spelling in column.left}) == 1}
    # Programs part cells with commas only where the comma is not the decimal mark.
    if file.separator == "," and file.table.num_columns > 1 and "decimal comma" not in habits:
        habits.add("decimal point")
    return habits


def first_misfit(texts: pa.Array, spellings: Collection[Spelling]) -> int:
    """Give the place of the first text that leaves no spelling for itself and those before it."""
    return bisect_left(range(len(texts)), True, key=lambda at: not any(s.fits(texts[: at + 1]) for s in spellings))


def _disagreement(one: Spelling, other: Spelling, texts: pa.Array) -> tuple[str, str] | None:
    differing = texts.filter(pc.not_equal(one.standard(texts), other.standard(texts))) if one.type == other.type else []
    first = differing[:1]
    return (first[0].as_py(), f"{one.read(first)[0].as_py()} or {other.read(first)[0].as_py()}") if first else None


def _boolean(texts: pa.Array) -> pa.Array:
    return pc.match_substring_regex(texts, "(?i)^[ty1]")


def _number(point: str, texts: pa.Array) -> pa.Array:
    if not pc.any(pc.match_substring_regex(texts, r"[^0-9.\-]" if point == "." else r"[^0-9\-]")).as_py():
        return texts
    grouping = "," if point == "." else "."
    bare = pc.replace_substring_regex(texts, rf"^\+|[{grouping}{_SPACERS}]", "")
    return pc.replace_substring(pc.replace_substring(bare, point, "."), "\N{MINUS SIGN}", "-")


_SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"


def _numbers(*, padded: bool) -> Iterator[Spelling]:
    """`padded` lets 007 be a number. Where a column's kind is not known, it is a code, and stays text."""
    for point, grouping, habit in ((".", ",", "decimal point"), (",", ".", "decimal comma")):
        sign, standard = "[-+\N{MINUS SIGN}]?", partial(_number, point)
        grouped = rf"[1-9]\d{{0,2}}(?:[{grouping}{_SPACERS}]\d{{3}})+"
        # Longer runs of digits are identifiers, which a float would round.
        digits = r"\d+" if padded else r"0|[1-9]\d{0,18}"
        whole = f"{sign}(?:{digits}|{grouped})"
        yield Spelling(pa.int64(), whole, standard, habit)
        short = r"\d+" if padded else r"0|[1-9]\d{0,14}"
        fraction = rf"(?:(?:{digits}|{grouped})[{point}]\d*|[{point}]\d+|{short}|{grouped})"
        # 1E5 may be a product's code, but 1e5, 1E+5 and 1.0E5 are numbers.
        exponent = rf"{fraction}(?:(?-i:e)[-+]?\d{{1,3}}|e[-+]\d{{1,3}})?|\d[{point}]\d+e\d{{1,3}}"
        yield Spelling(pa.float64(), f"{sign}(?:{exponent}|inf|infinity|nan)", standard, habit)


_CLOCK = r"(?:(?:t|,? +| at )(?P<H>\d\d?):(?P<M>\d\d)(?::(?P<S>\d\d)(?:[.,](?P<f>\d{1,9}))?)? ?(?P<half>[ap]m)?)?"
_ZONE = r" ?(?P<zone>z|utc|gmt|[-+]\d\d(?::?\d\d)?)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:size]: f"{number:02}" for number, name in enumerate(_MONTHS, 1) for size in (3, 4, 9)}
_YEAR, _MONTH, _DAY = r"(?P<y>\d{4}|\d\d)", r"(?P<m>\d\d?)", r"(?P<d>\d\d?)"
_NAMED, _NTH, _GAP = r"(?P<m>[a-z]{3,9})\.?", rf"{_DAY}(?:st|nd|rd|th|\.)?", r"(?:[-/]|\. ?)"
_DATES = (
    (rf"(?P<y>\d{{4}}){_GAP}{_MONTH}{_GAP}{_DAY}", None),
    (rf"{_WEEKDAY}{_NTH}[- /]?{_NAMED},?[- /]?{_YEAR}", None),
    (rf"{_WEEKDAY}{_NAMED}[- ]{_NTH},?[- ]{_YEAR}", None),
    # With dots the month is never first. A short year needs full width, or version 1.2.10 would be a date.
    (rf"{_DAY}\. ?{_MONTH}\. ?(?P<y>\d{{4}})", None),
    (r"(?P<d>\d\d)\.(?P<m>\d\d)\.(?P<y>\d\d)", "day first"),
    (r"(?P<y>\d\d)\.(?P<m>\d\d)\.(?P<d>\d\d)", "year first"),
    (rf"{_DAY}/{_MONTH}/{_YEAR}", "day first"),
    (rf"{_MONTH}/{_DAY}/{_YEAR}", "month first"),
    (rf"(?P<y>\d\d)/{_MONTH}/{_DAY}", "year first"),
    # With a short year, 13-02-03 could be year first, or no date at all.
    (rf"{_DAY}-{_MONTH}-(?P<y>\d{{4}})", "day first"),
    (rf"{_MONTH}-{_DAY}-(?P<y>\d{{4}})", "month first"),
)
_COMPACT_DATE = r"(?P<y>\d{4})(?P<m>\d\d)(?P<d>\d\d)"


def _moment(pattern: str, texts: pa.Array) -> pa.Array:
    """Rewrite dates or timestamps as ISO 8601."""
    found = pc.extract_regex(texts, f"(?i)^{pattern}$")
    parts = dict(zip(found.type.names, found.flatten(), strict=True))

    def join(*pieces: pa.Array | str) -> pa.Array:
        return pc.binary_join_element_wise(*pieces, "")

    def two(name: str) -> pa.Array:
        return pc.utf8_lpad(parts[name], 2, "0")

    # As in POSIX, the years 69 to 99 are of the twentieth century.
    year = pc.replace_substring_regex(parts["y"], r"^(69|[7-9]\d)$", r"19\1")
    year = pc.replace_substring_regex(year, r"^(\d\d)$", r"20\1")
    named = pc.index_in(pc.utf8_lower(parts["m"]), pa.array(list(_MONTH_NUMBERS)))
    month = pc.coalesce(pa.array(list(_MONTH_NUMBERS.values())).take(named), two("m"))
    day = join(year, "-", month, "-", two("d"))
    if "H" not in parts:
        return day
    hour, half = two("H").cast(pa.int64()), pc.utf8_lower(parts["half"])
    hour = pc.if_else(pc.and_(pc.not_equal(half, ""), pc.equal(hour, 12)), 0, hour)
    hour = pc.if_else(pc.and_(pc.equal(half, "pm"), pc.less(hour, 12)), pc.add(hour, 12), hour)
    fraction = pc.utf8_rpad(pc.utf8_rtrim(parts["f"], "0"), 6, "0")
    zone = pc.replace_substring_regex(parts["zone"], "(?i)^[a-z]+$", "Z") if "zone" in parts else ""
    clock = join(pc.utf8_lpad(hour.cast(pa.string()), 2, "0"), ":", two("M"), ":", two("S"), ".", fraction)
    return join(day, "T", clock, zone)


def _moments(dates: Collection[tuple[str, str | None]]) -> Iterator[Spelling]:
    zoned = _CLOCK.removesuffix("?") + _ZONE
    for arrow_type, ending in ((pa.date32(), ""), (pa.timestamp("us"), _CLOCK), (pa.timestamp("us", "UTC"), zoned)):
        for date, habit in dates:
            yield Spelling(arrow_type, date + ending, partial(_moment, date + ending), habit)


# Where a column's kind is not known, NO may be Norway and 20240131 a number. A key's kind is known.
TABLE_NUMBERS, TABLE_MOMENTS = list(_numbers(padded=False)), list(_moments(_DATES))
TABLE_SPELLINGS = [Spelling(pa.bool_(), "true|false", _boolean), *TABLE_NUMBERS, *TABLE_MOMENTS]
KEY_BOOLEANS = [Spelling(pa.bool_(), "true|false|yes|no|[tfyn10]", _boolean)]
KEY_NUMBERS = [spelling for spelling in _numbers(padded=True) if spelling.type == pa.float64()]
KEY_MOMENTS = [spelling for spelling in _moments([*_DATES, (_COMPACT_DATE, None)]) if spelling.type != pa.date32()]
