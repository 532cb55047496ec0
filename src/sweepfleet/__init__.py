"""Hundreds of per-dataset hyperparameter sweeps on one shared Ray cluster."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from sweepfleet.api import backtest, predict, promote, rollback, run
    from sweepfleet.base.errors import Skip, SweepfleetError
    from sweepfleet.cache.data import Data
    from sweepfleet.orchestrator.fleet.actuals import Actuals
    from sweepfleet.orchestrator.fleet.checks import Checks
    from sweepfleet.orchestrator.fleet.definition import Fleet
    from sweepfleet.orchestrator.fleet.resources import Resources
    from sweepfleet.orchestrator.results.results import results

__all__ = [
    "Actuals",
    "Checks",
    "Data",
    "Fleet",
    "Resources",
    "Skip",
    "SweepfleetError",
    "backtest",
    "predict",
    "promote",
    "results",
    "rollback",
    "run",
]

_HOMES = {
    "Actuals": "orchestrator.fleet.actuals",
    "Checks": "orchestrator.fleet.checks",
    "Data": "cache.data",
    "Fleet": "orchestrator.fleet.definition",
    "Resources": "orchestrator.fleet.resources",
    "Skip": "base.errors",
    "SweepfleetError": "base.errors",
    "backtest": "api",
    "predict": "api",
    "promote": "api",
    "rollback": "api",
    "results": "orchestrator.results.results",
    "run": "api",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import each name when it is first used, so that `import sweepfleet` costs nothing."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
