"""Times a command, with the memory of all its processes."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.journal.batches import BatchState
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Timed:
    seconds: float
    peak_bytes: int
    out: str

    @property
    def json(self) -> Any:
        return json.loads(self.out)


def memory_of(process: psutil.Process) -> int:
    """The proportional set size of a process and its descendants, in which a shared page counts once."""
    total = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total


def timed(command: Sequence[str | Path], folder: Path, *, watch_memory: bool = False) -> Timed:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        began, peak, pause = time.perf_counter(), 0, 2.0
        process = psutil.Popen(command, cwd=folder, stdout=out, stderr=err)
        while True:
            with suppress(psutil.TimeoutExpired):
                status = process.wait(pause)
                break
            before = time.process_time()
            peak = max(peak, memory_of(process)) if watch_memory else 0
            # Reading the memory takes CPU from what is being timed, so it gets a hundredth of one core at most.
            pause = max(2, 100 * (time.process_time() - before))
        seconds = time.perf_counter() - began
        out.seek(0)
        err.seek(0)
        if status:
            raise subprocess.SubprocessError(f"{command} ended with status {status}:\n{err.read()[-3000:]}")
        return Timed(seconds, peak, out.read())


def run_batch(folder: Path, fleet: str, *, watch_memory: bool = False) -> Timed:
    """Time `sweepfleet run`, with the start of Ray."""
    return timed(
        [Path(sys.executable).with_name("sweepfleet"), "run", fleet, "--json"], folder, watch_memory=watch_memory
    )


def run_stock(folder: Path, fleet: str, side: str = "tune") -> Timed:
    """Time the same fleet under stock Tune or, with side="loop", in a plain loop."""
    return timed([sys.executable, HERE / "stock.py", side, fleet], folder)


def state_of(folder: Path, run: Timed) -> BatchState:
    state = FleetRecords(Store(str(folder / ".sweepfleet")), run.json["fleet"]).batch(run.json["batch"])
    assert state is not None
    return state
