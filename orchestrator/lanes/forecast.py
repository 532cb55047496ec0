"""The forecast as a task: one call of `predict`, or of `fallback`, on a warm host."""

import sys
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.data import Data, Staged
from sweepfleet.cache.model import Model
from sweepfleet.orchestrator.lanes.host import UserCode
from sweepfleet.orchestrator.lanes.messages import ForecastRows
from sweepfleet.orchestrator.lanes.tasks import Task, TaskContext
from sweepfleet.orchestrator.records.models import WinnerRecord


@dataclass(frozen=True)
class ForecastTask(Task):
    model: WinnerRecord | None

    def run(self, context: TaskContext, staged: Staged) -> ForecastRows:
        model = context.fetch(self.model, "model") if self.model else None

        def forecast(code: UserCode) -> ForecastRows:
            table, stream = forecast_with(code, model, Data(staged)), pa.BufferOutputStream()
            with pa.ipc.new_stream(stream, table.schema) as writer:
                writer.write_table(table)
            return ForecastRows(model.id if model else None, table.num_rows, stream.getvalue().to_pybytes())

        return context.call("predict" if model else "fallback", forecast, context.config.prepare_timeout)


def forecast_with(code: UserCode, model: Model | None, data: Data) -> pa.Table:
    name, value = ("predict", code["predict"](model, data)) if model else ("fallback", code["fallback"](data))
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame):
        return _from_pandas(name, value)
    # An array or a series speaks the same protocol as a table.
    if (
        not hasattr(value, "__arrow_c_stream__")
        or isinstance(value, pa.ChunkedArray)
        or len(getattr(value, "shape", ())) == 1
    ):
        raise SweepfleetError(
            f"{name} returned {'None' if value is None else f'a {type(value).__name__}'}, which is no table. "
            'Return pa.table({"units": ...}), or a pandas or polars frame.'
        )
    return pa.table(value)


def _from_pandas(name: str, frame: Any) -> pa.Table:
    """A named index is a column. One with no name is only row numbers, or else would be lost."""
    levels = [each for each in frame.index.names if each is not None]
    if not levels and len(frame) and frame.index.dtype.kind not in "iu":
        raise SweepfleetError(f'The index of the frame that {name} returned has no name. Add .rename_axis("day").')
    new = [level for level in levels if level not in frame.columns]
    table = pa.Table.from_pandas(frame.reset_index(new) if new else frame, preserve_index=False)
    return table.replace_schema_metadata(None)
