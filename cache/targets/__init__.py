"""Where forecasts go: a Parquet data set in a folder or at a URL, or a Snowflake table."""

from sweepfleet.cache.targets.base import Forecast, Target, TargetError
from sweepfleet.cache.targets.names import open_target, parse_target

__all__ = ["Forecast", "Target", "TargetError", "open_target", "parse_target"]
