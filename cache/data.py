"""What `prepare` and `train` are given: one subset's rows, on the node where they run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.values import Value
from sweepfleet.cache import mapped
from sweepfleet.cache.model import Model
from sweepfleet.cache.node_cache import NodeCache

if TYPE_CHECKING:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig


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


@dataclass(frozen=True)
class TrainPlacement:
    """Where one trial's Ray Train workers run and write."""

    scaling: Mapping[str, Any]
    shares_gpu: bool
    storage: Path


class Data:
    """One subset's rows. It is small and picklable, so it can be sent to a trial's own actors."""

    def __init__(self, staged: Staged, train: TrainPlacement | None = None) -> None:
        self._staged, self._train = staged, train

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

    def table(self) -> pa.Table:
        """The snapshot as a memory-mapped Arrow table, whose rows are in order only if the query has ORDER BY."""
        arrow = self._staged.cache.derived(self.path, ".arrow", self._staged.memory, self._write_arrow)
        return pa.ipc.open_stream(pa.py_buffer(mapped.private_view(arrow))).read_all()

    @cached_property
    def prepared(self) -> Any:
        """What the fleet's `prepare` returned, with its arrays memory-mapped."""
        if self._staged.prepared is None:
            raise SweepfleetError("data.prepared is for `train`, in a fleet that has `prepare=`. Use data.table().")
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

    def _write_arrow(self, target: Path) -> None:
        with pq.ParquetFile(self.path) as parquet, pa.ipc.new_stream(str(target), parquet.schema_arrow) as stream:
            for group in range(parquet.num_row_groups):
                stream.write_table(parquet.read_row_group(group))
