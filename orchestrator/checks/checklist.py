"""Runs the lines of a check, each within a time limit, and keeps what they found."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import wait
from typing import Any, Literal, NamedTuple

from sweepfleet.base.background import in_thread
from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.record import Record
from sweepfleet.base.units import format_duration
from sweepfleet.orchestrator.cluster.runtime_secrets import redacted

CheckStatus = Literal["ok", "warning", "fault", "skipped"]

LINE_SECONDS = 60.0

_ABORT_SECONDS = 3
_SECRET_VARIABLE = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSPHRASE|_PWD|_KEY|AUTH_STRING)$")
# A shorter value, such as "1", would be found all over a message.
_SHORTEST_SECRET = 6


class Line(NamedTuple):
    part: str
    check: str


class Diagnosis(NamedTuple):
    status: CheckStatus
    message: str


class Finding(Record, frozen=True):
    part: str
    check: str
    status: CheckStatus
    message: str

    @property
    def line(self) -> Line:
        return Line(self.part, self.check)


_NO_ANSWER = Diagnosis("fault", "There was no answer within {limit}. Check its address, and the network on the way.")

# Gives what it found, or raises the fault. Its event is set when it should stop.
Probe = Callable[[threading.Event], str | Diagnosis]


class Checklist:
    """Every finding passes through here, where its secrets are taken out."""

    def __init__(self) -> None:
        self.findings: dict[Line, Finding] = {}
        self.runtime_env: Mapping[str, Any] = {}
        self.on_start: Callable[[Line], None] = lambda _: None

    def attempt(
        self,
        line: Line,
        probe: Probe,
        *,
        needs: Iterable[Line] = (),
        seconds: float = LINE_SECONDS,
        if_silent: Diagnosis = _NO_ANSWER,
    ) -> bool:
        """Run a line, unless one that it needs has not passed. Says whether it passed.

        `if_silent` is the finding once `seconds` are over, which its message may name as {limit}.
        """
        if not self.ready([line], needs):
            return False
        self.on_start(line)
        try:
            found = _within(seconds, probe)
        except Exception as error:
            found = fault(error)
        if found is None:
            status, message = if_silent
            found = Diagnosis(status, message.format(limit=format_duration(seconds)))
        self.record(line, Diagnosis("ok", found) if isinstance(found, str) else found)
        return self.passed(line)

    def ready(self, lines: Iterable[Line], needs: Iterable[Line]) -> bool:
        """Say whether all of `needs` have passed. If not, skip those of `lines` that have no finding yet."""
        lacking = next((self.findings[need] for need in needs if not self.passed(need)), None)
        if lacking is None:
            return True
        why = lacking.message if lacking.status == "skipped" else f'Needs "{lacking.part}: {lacking.check}".'
        for line in lines:
            if line not in self.findings:
                self.record(line, Diagnosis("skipped", why))
        return False

    def record(self, line: Line, verdict: Diagnosis) -> None:
        message = redacted(verdict.message, self.runtime_env)
        for name, value in os.environ.items():
            if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET:
                message = message.replace(value, "***")
        self.findings[line] = Finding(part=line.part, check=line.check, status=verdict.status, message=message)

    def passed(self, line: Line) -> bool:
        return line in self.findings and self.findings[line].status in ("ok", "warning")


def fault(error: BaseException) -> Diagnosis:
    return Diagnosis("fault", str(error) if isinstance(error, SweepfleetError) else f"{type(error).__name__}: {error}")


def _within(seconds: float, probe: Probe) -> str | Diagnosis | None:
    """A library may wait for ever on a silent host, so the probe gets a thread that can be left behind."""
    cancel = threading.Event()
    answer = in_thread(lambda: probe(cancel))
    try:
        return answer.result() if wait([answer], min(seconds, threading.TIMEOUT_MAX)).done else None
    finally:
        cancel.set()
        # A query that is not aborted goes on costing credits.
        wait([answer], _ABORT_SECONDS)
