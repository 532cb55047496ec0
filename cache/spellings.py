"""Tells what a column of text holds, from the ways in which people write numbers, dates and booleans.

A column has one spelling. Each value rules out the spellings that it does not fit, so 13/02/2024
settles what 01/02/2024 means. Where those that are left disagree, the column is ambiguous.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import pyarrow as pa
import pyarrow.compute as pc

from sweepfleet.base.values import Kind


@dataclass(frozen=True)
class Spelling:
    """One way to write values of a kind. `standard` rewrites them so that Arrow can cast them to `type`."""

    kind: Kind
    type: pa.DataType
    pattern: str
    standard: Callable[[pa.Array], pa.Array]
    # The habit that it presumes, such as "day first". Other columns of the file may bear it out.
    habit: str | None = None

    def read(self, texts: pa.Array) -> pa.Array:
        return self.standard(texts).cast(self.type)

    def fits(self, texts: pa.Array) -> bool:
        if not pc.all(pc.match_substring_regex(texts, f"(?i)^(?:{self.pattern})$"), min_count=0).as_py():
            return False
        try:
            self.read(texts)
        except pa.ArrowInvalid:
            return False
        return True


class Ambiguity(Exception):
    """A text that two spellings read differently."""

    def __init__(self, text: str, readings: tuple[object, object], kind: Kind) -> None:
        fix = "dates as YYYY-MM-DD" if kind in ("date", "timestamp") else "numbers with a decimal point, ungrouped"
        super().__init__(f'"{text}" may mean {readings[0]} or {readings[1]}. Write {fix}.')
        self.text = text


class Candidates:
    """The spellings that fit every value of a column so far, the plainest first."""

    def __init__(self, spellings: Iterable[Spelling]) -> None:
        self.left = list(spellings)
        self._doubts: dict[tuple[Spelling, Spelling], Ambiguity] = {}
        self.example: str | None = None

    def narrow(self, texts: pa.Array) -> None:
        texts = texts.drop_null() if self.left else texts[:0]
        if not len(texts):
            return
        self.example = self.example or texts[0].as_py()
        # A few values rule out most spellings, at a fraction of the cost.
        self.left = [spelling for spelling in self.left if spelling.fits(texts[:16])]
        if not self.left:
            return
        texts = texts.unique()
        self.left = [spelling for spelling in self.left if spelling.fits(texts)]
        for pair in combinations(self.left, 2):
            if pair not in self._doubts and (doubt := _disagreement(*pair, texts)):
                self._doubts[pair] = doubt

    @property
    def doubt(self) -> Ambiguity | None:
        """A value over which the spellings that are left disagree."""
        return next((doubt for pair, doubt in self._doubts.items() if set(pair) <= set(self.left)), None)

    @property
    def habit(self) -> str | None:
        """The habit that this column proves."""
        habits = {spelling.habit for spelling in self.left}
        return habits.pop() if len(habits) == 1 else None

    def choose(self, habits: set[str | None]) -> Spelling | None:
        """Give the column's spelling, or None for plain text. `habits` are those that the file has shown."""
        if not self.left or self.example is None:
            return None
        if not self.doubt:
            return self.left[0]
        borne_out = [spelling for spelling in self.left if spelling.habit in habits]
        if len({spelling.habit for spelling in borne_out}) == 1:
            return borne_out[0]
        raise self.doubt


def usual_habits(separator: str, columns: Collection[Candidates]) -> set[str | None]:
    """Give the habits that a file's columns prove, or that its separator implies."""
    habits = {column.habit for column in columns}
    # Programs part cells with semicolons where the comma is the decimal mark, and with commas only where it is not.
    commas_in_doubt = any("," in column.doubt.text for column in columns if column.doubt)
    if "decimal comma" in habits or separator == ";" or (separator != "," and commas_in_doubt):
        return habits
    return habits | {"decimal point"}


def _disagreement(one: Spelling, other: Spelling, texts: pa.Array) -> Ambiguity | None:
    if one.habit == other.habit or one.type != other.type:
        return None
    ours, theirs = one.standard(texts), other.standard(texts)
    at = pc.index(pc.not_equal(ours, theirs), True).as_py()
    if at < 0:
        return None
    readings = (one.read(texts[at : at + 1])[0].as_py(), other.read(texts[at : at + 1])[0].as_py())
    return Ambiguity(texts[at].as_py(), readings, one.kind)


def _sub(texts: pa.Array, pattern: str, replacement: str) -> pa.Array:
    return pc.replace_substring_regex(texts, pattern, replacement)


def _boolean(texts: pa.Array) -> pa.Array:
    return pc.match_substring_regex(texts, "(?i)^[ty1]")


def _number(point: str, texts: pa.Array) -> pa.Array:
    if not pc.any(pc.match_substring_regex(texts, r"[^0-9.\-]" if point == "." else r"[^0-9\-]")).as_py():
        return texts
    grouping = "," if point == "." else "."
    bare = _sub(texts, rf"^\+|[{grouping}{_SPACERS}]", "")
    return pc.replace_substring(pc.replace_substring(bare, point, "."), "\N{MINUS SIGN}", "-")


_SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"


def numbers(*, padded: bool) -> Iterator[Spelling]:
    """`padded` lets 007 be a number. Where a column's kind is not known, it is a code, and stays text."""
    for point, grouping, habit in ((".", ",", "decimal point"), (",", ".", "decimal comma")):
        sign, standard = "[-+\N{MINUS SIGN}]?", partial(_number, point)
        grouped = rf"[1-9]\d{{0,2}}(?:[{grouping}{_SPACERS}]\d{{3}})+"
        # Longer runs of digits are identifiers, which a float would round.
        digits = r"\d+" if padded else r"0|[1-9]\d{0,18}"
        whole = f"{sign}(?:{digits}|{grouped})"
        yield Spelling("integer", pa.int64(), whole, standard, habit)
        short = r"\d+" if padded else r"0|[1-9]\d{0,14}"
        fraction = rf"(?:(?:{digits}|{grouped})[{point}]\d*|[{point}]\d+|{short}|{grouped})"
        # 1E5 may be a product's code, but 1e5, 1E+5 and 1.0E5 are numbers.
        exponent = rf"{fraction}(?:(?-i:e)[-+]?\d{{1,3}}|e[-+]\d{{1,3}})?|\d[{point}]\d+e\d{{1,3}}"
        yield Spelling("float", pa.float64(), f"{sign}(?:{exponent}|inf|infinity|nan)", standard, habit)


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
    # Dots are always day first. With a short year they need full width, or version 1.2.10 would be a date.
    (rf"{_DAY}\. ?{_MONTH}\. ?(?P<y>\d{{4}})", None),
    (r"(?P<d>\d\d)\.(?P<m>\d\d)\.(?P<y>\d\d)", None),
    (rf"{_DAY}/{_MONTH}/{_YEAR}", "day first"),
    (rf"{_MONTH}/{_DAY}/{_YEAR}", "month first"),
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
    year = _sub(_sub(parts["y"], r"^(69|[7-9]\d)$", r"19\1"), r"^(\d\d)$", r"20\1")
    named = pc.index_in(pc.utf8_lower(parts["m"]), pa.array(list(_MONTH_NUMBERS)))
    month = pc.coalesce(pa.array(list(_MONTH_NUMBERS.values())).take(named), two("m"))
    day = join(year, "-", month, "-", two("d"))
    if "H" not in parts:
        return day
    hour, half = two("H").cast(pa.int64()), pc.utf8_lower(parts["half"])
    hour = pc.if_else(pc.and_(pc.not_equal(half, ""), pc.equal(hour, 12)), 0, hour)
    hour = pc.if_else(pc.and_(pc.equal(half, "pm"), pc.less(hour, 12)), pc.add(hour, 12), hour)
    fraction = pc.utf8_rpad(pc.utf8_rtrim(parts["f"], "0"), 6, "0")
    zone = _sub(parts["zone"], "(?i)^[a-z]+$", "Z") if "zone" in parts else ""
    return join(
        day, "T", pc.utf8_lpad(hour.cast(pa.string()), 2, "0"), ":", two("M"), ":", two("S"), ".", fraction, zone
    )


def moments(*, compact: bool) -> Iterator[Spelling]:
    """`compact` lets 20240131 be a date. Where a column's kind is not known, it is a number."""
    dates = (*_DATES, (_COMPACT_DATE, None)) if compact else _DATES
    endings: tuple[tuple[Kind, pa.DataType, str], ...] = (
        ("date", pa.date32(), ""),
        ("timestamp", pa.timestamp("us"), _CLOCK),
        ("timestamp", pa.timestamp("us", "UTC"), _CLOCK.removesuffix("?") + _ZONE),
    )
    for kind, arrow_type, ending in endings:
        for date, habit in dates:
            yield Spelling(kind, arrow_type, date + ending, partial(_moment, date + ending), habit)


def booleans(*, loose: bool) -> Iterator[Spelling]:
    """`loose` lets yes, no, 1 and 0 be booleans. Where a column's kind is not known, NO may be Norway."""
    yield Spelling("boolean", pa.bool_(), "true|false|yes|no|[tfyn10]" if loose else "true|false", _boolean)
