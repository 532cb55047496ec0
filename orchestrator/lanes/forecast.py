"""The forecast as a task: one call of `predict`, or of `fallback`, on a warm host."""

from functools import partial

import pyarrow as pa

from sweepfleet.cache.data import Data, Staged
from sweepfleet.cache.model import Model
from sweepfleet.orchestrator.journal.models import WinnerRecord
from sweepfleet.orchestrator.lanes.forecast_table import as_table
from sweepfleet.orchestrator.lanes.host import UserCode
from sweepfleet.orchestrator.lanes.messages import ForecastRows
from sweepfleet.orchestrator.lanes.tasks import TaskContext
from sweepfleet.orchestrator.policy.forecast_checks import measure


def predict(context: TaskContext, staged: Staged, record: WinnerRecord | None) -> ForecastRows:
    model = context.fetch(record, "model") if record else None
    forecast = partial(_forecast, model, Data(staged))
    return context.call("predict" if model else "fallback", forecast, context.config.prepare_timeout)


def _forecast(model: Model | None, data: Data, code: UserCode) -> ForecastRows:
    table, stream = forecast_with(code, model, data), pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    content = stream.getvalue().to_pybytes()
    return ForecastRows(model.id if model else None, table.num_rows, content, measure(table, data.table))


def forecast_with(code: UserCode, model: Model | None, data: Data) -> pa.Table:
    if model:
        return as_table("predict", code["predict"](model, data))
    return as_table("fallback", code["fallback"](data))
