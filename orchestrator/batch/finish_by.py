"""Reads --finish-by, and says which moment it means."""

import re
import time
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import parse_duration

# Someone who asks at 06:10 for 06:00 is late, and does not mean tomorrow.
_JUST_PASSED = timedelta(hours=1)
_LONGEST = timedelta(days=365)
_CLOCK = re.compile(r"([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d))?", re.ASCII)


@dataclass(frozen=True)
class Due:
    """When a deployment's run was to start, which neither a late start nor a retry changes."""

    time: datetime
    zone: tzinfo | None
    """That of the deployment's schedule, if it has one."""
    is_scheduled: bool
    """False if someone started the run."""


def deadline_of(finish_by: object, due: Due | None = None, *, now: float | None = None) -> float | None:
    """Give the deadline in seconds since the epoch. A duration counts from `now`."""
    if finish_by is None:
        return None
    now, text = time.time() if now is None else now, str(finish_by).strip()
    if isinstance(finish_by, timedelta) or not (clock := _CLOCK.fullmatch(text)):
        return now + _duration(finish_by)
    start, zone = (due.time.timestamp(), due.zone) if due else (now, None)
    hour, minute, second = (int(part or 0) for part in clock.groups())
    earliest = _on_the_clock(start, zone) - (timedelta() if due and due.is_scheduled else _JUST_PASSED)
    wanted = earliest.replace(hour=hour, minute=minute, second=second, microsecond=0)
    return _moment(wanted if wanted > earliest else wanted + timedelta(1), zone, start)


def _duration(finish_by: object) -> float:
    # A bare 6 or 0600 is more likely meant as a time of day than as seconds.
    if isinstance(finish_by, timedelta) or (isinstance(finish_by, str) and re.search("[a-zA-Z]", finish_by)):
        try:
            if 0 < (seconds := parse_duration(finish_by, "")) <= _LONGEST.total_seconds():
                return seconds
        except SweepfleetError:
            pass
    raise SweepfleetError(
        f"--finish-by is {finish_by!r:.80}. Give a time on the 24-hour clock, such as 06:00, or a duration of up to "
        "a year, such as 90m or 1h30m."
    )


def _moment(wanted: datetime, zone: tzinfo | None, start: float) -> float:
    """A time that comes twice means the first after `start`. One that the clocks skip means the moment that they do."""
    first, second = sorted(wanted.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
    moment = second if first <= start and _on_the_clock(first, zone) == wanted else first
    while _on_the_clock(moment, zone) < wanted:
        moment += 60 - moment % 60
    return moment


def _on_the_clock(moment: float, zone: tzinfo | None) -> datetime:
    return datetime.fromtimestamp(moment, zone).replace(tzinfo=None, fold=0)
