"""Where forecasts go: a Parquet data set in a folder or at a URL, or a Snowflake table."""

from sweepfleet.orchestrator.forecasts.base import Forecast, Labels, Outcome, TargetError
from sweepfleet.orchestrator.forecasts.names import open_target, parse_target
from sweepfleet.orchestrator.forecasts.rules import Author
from sweepfleet.orchestrator.forecasts.target import Target

__all__ = ["Author", "Forecast", "Labels", "Outcome", "Target", "TargetError", "open_target", "parse_target"]
