"""What the commands share: flags and standard output."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TextIO

from cyclopts import Parameter

from sweepfleet.base.errors import SweepfleetError

if TYPE_CHECKING:
    from sweepfleet.orchestrator.batch.spec import Request
    from sweepfleet.orchestrator.journal.fleet_records import FleetRecords

FleetFile = Annotated[str, Parameter(help="The fleet's file: demand.py, or demand.py:name.")]
FleetOrName = Annotated[str, Parameter(help="The fleet's file, or its name.")]
StoreOption = Annotated[str | None, Parameter(help="The store's folder or URL. By default, the settings name it.")]
Json = Annotated[bool, Parameter(help="Print one JSON document, and nothing else, on standard output.")]
Params = Annotated[
    list[str] | None, Parameter(help="A param, for the SQL or data.params: name=value. May be repeated.")
]
Subsets = Annotated[
    list[str] | None,
    Parameter(help="Run only this subset: k=v, k=v,k=v or a JSON object. May be repeated.", json_list=False),
]
SubsetsFile = Annotated[Path | None, Parameter(help="Run only the subsets in this CSV or text file.")]
Refresh = Annotated[bool, Parameter(help="Pull again, however fresh the snapshots are.")]
Priority = Annotated[int, Parameter(help="A batch with a higher number gets lanes first.")]
PredictTo = Annotated[
    str | None, Parameter(help="After training, write forecasts to this folder, URL or snowflake:DB.SCHEMA.TABLE.")
]
NoPromote = Annotated[bool, Parameter(help="Train, but change neither what serves nor when sweeps are due.")]
FinishBy = Annotated[
    str | None, Parameter(help="End by this time, such as 06:00 or 90m. Forecasts come first, and sweeps get the rest.")
]
Accept = Annotated[bool, Parameter(help="I have looked at what stopped the last batch: go on, for this batch.")]


@Parameter(name="*")
@dataclass(frozen=True)
class BatchFlags:
    subset: Subsets = None
    subsets_file: SubsetsFile = None
    param: Params = None
    refresh: Refresh = False
    force: Annotated[bool, Parameter(help="Train again, although nothing has changed.")] = False
    priority: Priority = 0
    no_promote: NoPromote = False

    def request(self) -> "Request":
        from sweepfleet.orchestrator.batch.spec import Request
        from sweepfleet.orchestrator.fleet.subsets import parse_subset

        params = {}
        for text in self.param or ():
            name, sign, params[text.partition("=")[0].strip()] = text.partition("=")
            if not (name and sign):
                raise SweepfleetError(f'--param "{text}" cannot be read. Write it like --param as_of=2026-01-31.')
        subsets = [parse_subset(text) for text in self.subset] if self.subset else None
        return Request(
            subsets, self.subsets_file, params, self.refresh, self.force, self.priority, no_promote=self.no_promote
        )


class Output:
    """With --json, whatever else is printed, by the user's code too, goes to standard error."""

    _current: ClassVar["Output"]

    def __init__(self, document: TextIO | None) -> None:
        self._document = document

    @classmethod
    @contextmanager
    def opened(cls, *, as_json: bool) -> Iterator["Output"]:
        if not as_json:
            cls._current = cls(None)
            yield cls._current
            return
        sys.stdout.flush()
        with os.fdopen(os.dup(1), "w") as document, redirect_stdout(sys.stderr):
            os.dup2(2, 1)
            try:
                cls._current = cls(document)
                yield cls._current
            finally:
                os.dup2(document.fileno(), 1)

    @classmethod
    def json(cls, document: Any) -> None:
        """Print the command's document. Only the first one counts."""
        stream, cls._current._document = cls._current._document, None
        if stream:
            print(json.dumps(document, indent=2, allow_nan=False, default=str), file=stream, flush=True)

    def error(self, message: str) -> None:
        print(message, file=sys.stderr)
        self.json({"error": message})


def records_of(fleet: str, store: str | None) -> "FleetRecords":
    from sweepfleet.orchestrator.results import results

    return results.records_of(fleet, store)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"Warning: {warning}", file=sys.stderr)
