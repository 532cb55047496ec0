"""The Ray job's program: `python -m sweepfleet.orchestrator.remote.job VERSIONS STORE BATCH`.

A caller of another release must get as far as the check of versions, so the first argument and the line that
carries an error never change. Nothing that needs a library is imported before that check.
"""

import importlib.metadata
import json
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sweepfleet.base import allocator
from sweepfleet.base.errors import BAD_INPUT, INTERRUPTED, SUBSET_FAILED, SweepfleetError

if TYPE_CHECKING:
    from sweepfleet.cache.store import Store

ERROR_MARK = "sweepfleet-error: "

_STOP_SECONDS = 10
_OUTAGE_SECONDS = 5


def versions() -> dict[str, str]:
    return {
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "Ray": importlib.metadata.version("ray"),
        "sweepfleet": importlib.metadata.version("sweepfleet"),
    }


def main(arguments: list[str]) -> int:
    try:
        check_versions(json.loads(arguments[0]))
        return _run(*arguments[1:])
    except SweepfleetError as error:
        print(f"\n{ERROR_MARK}{json.dumps(str(error))}", flush=True)
        return BAD_INPUT


def check_versions(callers: Mapping[str, str]) -> None:
    for name, own in versions().items():
        if callers.get(name) != own:
            raise SweepfleetError(
                f"{name} is {callers.get(name)} here, and {own} on the cluster's head. Use the same version on both."
            )


def _run(url: str, batch_id: str) -> int:
    allocator.share_among_threads()
    from sweepfleet.cache.store import Store, StoreError
    from sweepfleet.orchestrator.batch.batch import Batch
    from sweepfleet.orchestrator.batch.spec import BatchSpec
    from sweepfleet.orchestrator.cluster.preflight import unshared
    from sweepfleet.orchestrator.remote.job_request import read_request
    from sweepfleet.orchestrator.remote.stored_project import stored_project

    with tempfile.TemporaryDirectory(prefix="sweepfleet-job-") as folder:
        try:
            stored = read_request(Store(url, patience=10), batch_id, Path(folder))
        except StoreError as error:
            raise unshared(url, "the cluster's head", str(error)) from None
        if stored is None:
            raise unshared(url, "the cluster's head", None)
        bundle, request = stored
        with stored_project(bundle, overrides=False) as project:
            stop = threading.Event()
            signal.signal(signal.SIGTERM, lambda *_: stop.set())
            batch = Batch(BatchSpec(project, request), batch_id)
            threading.Thread(target=_watch_caller, args=(batch.records.store, batch_id, stop), daemon=True).start()
            while not batch.wait(0.1):
                if stop.is_set():
                    batch.cancel()
                    batch.wait(_STOP_SECONDS)
                    return INTERRUPTED
    batch.raise_if_broken()
    counts = batch.state().counts()
    print(", ".join(f"{count} {state}" for state, count in counts.items()))
    return SUBSET_FAILED if batch.state().has_failures else 0


def _watch_caller(store: "Store", batch_id: str, stop: threading.Event) -> None:
    from sweepfleet.cache.store import StoreError
    from sweepfleet.orchestrator.remote.job_request import caller_lease, remove_request

    lease = caller_lease(store, batch_id)
    with suppress(StoreError):
        remove_request(store, batch_id)
    while not stop.wait(1):
        asked = time.monotonic()
        with suppress(StoreError):
            if lease.is_free() and time.monotonic() - asked < _OUTAGE_SECONDS:
                print("The caller has gone, so the batch stops. Finished trials are kept.", flush=True)
                stop.set()
        if time.monotonic() - asked >= _OUTAGE_SECONDS:
            # While the store was away, the caller could not write to it either. Its silence is timed afresh.
            lease = caller_lease(store, batch_id)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
