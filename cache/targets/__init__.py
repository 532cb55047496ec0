"""Where forecasts go: a Parquet data set in a folder or at a URL, or a Snowflake table."""

from sweepfleet.cache.targets.base import Forecast, Labels, Outcome, TargetError
from sweepfleet.cache.targets.names import open_target, parse_target
from sweepfleet.cache.targets.rules import Author
from sweepfleet.cache.targets.target import Target

__all__ = ["Author", "Forecast", "Labels", "Outcome", "Target", "TargetError", "open_target", "parse_target"]
