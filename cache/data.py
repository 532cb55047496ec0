"""What the fleet's functions are given: one subset's rows, on the node where they run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
import pyarrow as pa
import pyarrow.parquet as pq

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.units import format_size
from sweepfleet.base.values import Value
from sweepfleet.cache import mapped
from sweepfleet.cache.model import Model
from sweepfleet.cache.node_cache import NodeCache

if TYPE_CHECKING:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig

MAX_SAVED_BYTES = 10 * 10**6

# A smaller table is read sooner than a copy to map can be written.
WORTH_MAPPING = 256_000


@dataclass(frozen=True)
class Staged:
    """A subset's files in the node cache."""

    subset: Mapping[str, Value]
    cache: NodeCache
    parquet: Path
    memory: int
    prepared: Path | None = None
    params: Mapping[str, Value] = field(default_factory=dict)
    final: Model | None = None
    tables: Mapping[str, tuple[Path, int]] = field(default_factory=dict)
    """The further tables, each with its size in memory."""
    saved: Path | None = None
    """What `prepare` gave to `data.save`."""


class Saving:
    """Collects what one call of `prepare` gives to `data.save`."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    def add(self, values: Mapping[str, Any]) -> None:
        self._pickled({**self._values, **values})
        self._values |= values

    def content(self) -> bytes | None:
        """The values as they are once `prepare` has returned, so a scaler may be fitted after it was saved."""
        return self._pickled(self._values) if self._values else None

    def _pickled(self, values: Mapping[str, Any]) -> bytes:
        try:
            content: bytes = cloudpickle.dumps(values)
        except Exception as error:
            raise SweepfleetError(f"data.save cannot pickle {', '.join(values)}: {error}. Save plain values.") from None
        if len(content) > MAX_SAVED_BYTES:
            raise SweepfleetError(
                f"data.save was given {format_size(len(content))}, and takes up to {format_size(MAX_SAVED_BYTES)}. "
                "Write larger values into the checkpoint."
            )
        return content


@dataclass(frozen=True)
class TrainPlacement:
    """Where one trial's Ray Train workers run and write."""

    scaling: Mapping[str, Any]
    shares_gpu: bool
    storage: Path


class Data:
    """One subset's rows. It is small and picklable, so it can be sent to a trial's own actors."""

    def __init__(self, staged: Staged, train: TrainPlacement | None = None, saving: Saving | None = None) -> None:
        self._staged, self._train, self._saving = staged, train, saving

    def __reduce__(self) -> tuple[Any, ...]:
        return Data, (self._staged, self._train)

    def __repr__(self) -> str:
        return f"Data(subset={self.subset})"

    @property
    def subset(self) -> dict[str, Any]:
        """The subset's key, such as {"region": "emea"}."""
        return dict(self._staged.subset)

    @property
    def params(self) -> dict[str, Any]:
        """The batch's params, with `run_date`."""
        return dict(self._staged.params)

    @property
    def final(self) -> Model | None:
        """In a final fit, the model that was trained with rows held out. Otherwise None."""
        return self._staged.final

    @property
    def path(self) -> Path:
        """The snapshot as a read-only Parquet file on this node."""
        return self._staged.parquet

    def table(self, name: str | None = None) -> pa.Table:
        """The subset's rows, or one of the fleet's `tables`, as an Arrow table. A large one is memory-mapped.

        Rows are in order only if the query has ORDER BY.
        """
        tables = self._staged.tables
        if name is not None and name not in tables:
            fix = did_you_mean(str(name), tables) or f' Add it to the fleet: tables={{"{name}": "select ..."}}.'
            raise SweepfleetError(f'The fleet has no table "{name}".{fix}')
        parquet, memory = (self.path, self._staged.memory) if name is None else tables[name]
        if memory < WORTH_MAPPING:
            with pq.ParquetFile(pa.BufferReader(parquet.read_bytes()), pre_buffer=False) as file:
                return file.read(use_threads=False)
        arrow = self._staged.cache.derived(parquet, ".arrow", memory, partial(_write_arrow, parquet))
        return pa.ipc.open_stream(pa.py_buffer(mapped.private_view(arrow))).read_all()

    def save(self, **values: Any) -> None:
        """In `prepare`: keep small values, such as a scaler, with each model that is trained on these rows."""
        if self._saving is None:
            raise SweepfleetError("data.save is for `prepare`. In `train`, write the values into the checkpoint.")
        self._saving.add(values)

    @cached_property
    def prepared(self) -> Any:
        """What the fleet's `prepare` returned, with its arrays memory-mapped."""
        if self._staged.prepared is None:
            raise SweepfleetError(
                "data.prepared is for `train` and `evaluate`, in a fleet that has `prepare=`. Use data.table(). "
                "In `predict`, model.saved has what `prepare` gave to data.save."
            )
        return mapped.load(self._staged.prepared)

    def scaling_config(self) -> "ScalingConfig":
        """Gives a Ray Train trainer the workers that were planned, on this node."""
        from ray.train import ScalingConfig

        return ScalingConfig(**self._placement().scaling)

    def run_config(self) -> "RunConfig":
        """Sends a Ray Train trainer's metrics and checkpoints to the sweep."""
        from ray.train import RunConfig
        from ray.tune.integration.ray_train import TuneReportCallback

        storage = self._placement().storage
        callbacks: list[Any] = [TuneReportCallback()]
        return RunConfig(name=storage.name, storage_path=str(storage.parent), callbacks=callbacks)

    def torch_config(self) -> "TorchConfig":
        """Chooses gloo where Train workers share a GPU, which NCCL refuses."""
        from ray.train.torch import TorchConfig

        return TorchConfig(backend="gloo" if self._placement().shares_gpu else None)

    def _placement(self) -> TrainPlacement:
        if self._train is None:
            raise SweepfleetError("Ray Train needs room of its own. Set Resources(workers_per_trial=1), or more.")
        return self._train


def _write_arrow(source: Path, target: Path) -> None:
    with pq.ParquetFile(source) as parquet, pa.ipc.new_stream(str(target), parquet.schema_arrow) as stream:
        for group in range(parquet.num_row_groups):
            stream.write_table(parquet.read_row_group(group))
