"""What a caller leaves in the store for its Ray job, and the lease by which the job knows that it is still there."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.record import Record
from sweepfleet.base.values import Kind, Value, as_value, kind_of, parse, spell
from sweepfleet.cache.store import Store
from sweepfleet.cache.store.leases import Lease
from sweepfleet.orchestrator.batch.spec import BatchSpec, Request
from sweepfleet.orchestrator.remote.jobs_api import is_jobs_api

# The job ends once its caller has been silent for this long.
CALLER_SILENCE_SECONDS = 60.0

# JSON alone would turn dates and decimals into text.
_Typed = dict[str, tuple[Kind | None, str | None]]


class JobRequest(Record, frozen=True):
    bundle: str
    subsets: list[_Typed] | None
    subsets_file: str | None
    params: _Typed
    flags: dict[str, Any]


def refuse_relative_target(spec: BatchSpec) -> None:
    """The job would write to a folder of its own on the head, where nobody looks."""
    given, is_folder = spec.request.predict_to, spec.target and Path(spec.target).is_absolute()
    if given and is_folder and is_jobs_api(spec.settings.cluster.address) and not given.startswith(("/", "file:///")):
        raise SweepfleetError(
            f"The forecasts are written by the cluster's head, which does not have this machine's folder \"{given}\". "
            "Give a URL, a Snowflake table, or the absolute path of a shared folder."
        )


def place_request(store: Store, batch: str, bundle: str, request: Request) -> None:
    stored = JobRequest(
        bundle=bundle,
        subsets=None if request.subsets is None else [_typed(subset) for subset in request.subsets],
        subsets_file=request.subsets_file.name if request.subsets_file else None,
        params=_typed(request.params),
        flags={name: value for name, value in vars(request).items() if name not in JobRequest.model_fields},
    )
    if request.subsets_file:
        try:
            content = request.subsets_file.read_bytes()
        except OSError as error:
            raise SweepfleetError(f"{request.subsets_file} cannot be read: {error.strerror}.") from None
        store.replace(f"jobs/{batch}.subsets", content)
    store.replace(f"jobs/{batch}.json", stored)


def read_request(store: Store, batch: str, folder: Path) -> tuple[str, Request] | None:
    """Give the bundle's URL and the request. A subsets file is put in `folder`."""
    if (stored := store.read(f"jobs/{batch}.json", JobRequest)) is None:
        return None
    file = folder / stored.subsets_file if stored.subsets_file else None
    if file:
        file.write_bytes(store.read_bytes(f"jobs/{batch}.subsets") or b"")
    subsets = None if stored.subsets is None else [_untyped(subset) for subset in stored.subsets]
    return stored.bundle, Request(subsets, file, _untyped(stored.params), **stored.flags)


def remove_request(store: Store, batch: str) -> None:
    store.delete(f"jobs/{batch}.json")
    store.delete(f"jobs/{batch}.subsets")


def caller_lease(store: Store, batch: str) -> Lease:
    return Lease(store, f"jobs/{batch}", stall=CALLER_SILENCE_SECONDS)


def _typed(values: Mapping[str, Any]) -> _Typed:
    plain = {name: as_value(value) for name, value in values.items()}
    return {name: (kind_of(value), spell(value)) for name, value in plain.items()}


def _untyped(typed: _Typed) -> dict[str, Value]:
    return {name: None if kind is None or text is None else parse(text, kind) for name, (kind, text) in typed.items()}
