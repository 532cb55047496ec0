"""Sizes and durations, as users write and read them."""

import math
import re
from datetime import timedelta

from sweepfleet.base.errors import SweepfleetError

_BYTES = {"b": 1, "": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024), ("i", 1024))
}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_TERM = r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*"


def parse_size(size: str | float, what: str) -> int:
    """Read "50GB", "512MiB" or a number of bytes."""
    term = re.fullmatch(_TERM, str(size).lower())
    if not term or term[2] not in _BYTES:
        raise SweepfleetError(f'{what} is {size!r}, which is not a size. Write it like "500MB" or "50GB".')
    return int(float(term[1]) * _BYTES[term[2]])


def parse_duration(duration: str | float | timedelta, what: str) -> float:
    """Read "90s", "1h30m", a timedelta or a number, as seconds."""
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    text = str(duration).lower()
    terms = re.findall(_TERM, text)
    if not terms or re.sub(_TERM, "", text) or any(unit not in _SECONDS for _, unit in terms):
        raise SweepfleetError(f'{what} is {duration!r}, which is not a duration. Write it like "90s", "5m" or "12h".')
    if len(terms) > 1 and not all(unit for _, unit in terms):
        smaller = {"w": "d", "d": "h", "h": "m"}
        meant = "".join(n + (unit or smaller.get(terms[at - 1][1], "s")) for at, (n, unit) in enumerate(terms))
        raise SweepfleetError(f'{what} is {duration!r}, in which a number has no unit. Did you mean "{meant}"?')
    return sum(float(number) * _SECONDS[unit] for number, unit in terms)


def format_size(size: float) -> str:
    power = min(4, int(math.log(max(size, 1), 1000) + 1e-9))
    return f"{size / 1000**power:.1f}".removesuffix(".0") + " " + ("B", "kB", "MB", "GB", "TB")[power]


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def counted(count: float, noun: str) -> str:
    """Give "1 subset" or "3 subsets"."""
    return f"{count:,{'.0f' if count == int(count) else 'g'}} {noun}" + ("" if count == 1 else "s")
