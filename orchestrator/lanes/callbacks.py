"""Keeps a fault in one of the user's Tune callbacks from being a mystery, and a logger's from costing a model."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ray.tune.logger import LoggerCallback

from sweepfleet.base.values import Value
from sweepfleet.orchestrator.lanes.faults import FailureError, failure_of


@dataclass(frozen=True)
class Sweep:
    """What a fleet's `callbacks` is given, if it takes an argument."""

    fleet: str
    subset: dict[str, Value]
    batch: str


def guarded_callbacks(make: Callable[..., Sequence[Any]] | None, sweep: Sweep, warnings: list[str]) -> list[Any]:
    """Make one sweep's callbacks. A logger that raises is switched off, and named in `warnings`."""
    if make is None:
        return []
    try:
        callbacks = list(make(sweep) if _needs_an_argument(make) else make())
    except Exception as error:
        raise _blamed("The fleet's `callbacks`", error) from None
    for callback in callbacks:
        hooks = [name for name in dir(callback) if name.startswith("on_") or name == "setup"]
        guard = partial(_call, callback, hooks, warnings)
        vars(callback).update({name: partial(guard, getattr(callback, name)) for name in hooks})
    return callbacks


def _needs_an_argument(make: Callable[..., object]) -> bool:
    """A parameter with a default does not count: `lambda uri=uri: ...` must keep its own value."""
    try:
        inspect.signature(make).bind()
    except TypeError:
        return True
    return False


def _call(callback: Any, hooks: list[str], warnings: list[str], hook: Any, /, *arguments: Any, **named: Any) -> None:
    name = type(callback).__name__
    try:
        hook(*arguments, **named)
    except Exception as error:
        if not isinstance(callback, LoggerCallback):
            raise _blamed(f"The callback {name}", error) from None
        vars(callback).update(dict.fromkeys(hooks, lambda *_, **__: None))
        cause = failure_of(error).summary.partition("\n")[0]
        warnings.append(
            f"The logger {name} raised {cause:.300}. Training went on, but some trials are missing from its log. "
            "Mend its settings, and see that its database exists before lanes use it side by side."
        )


def _blamed(who: str, error: Exception) -> FailureError:
    failure = failure_of(error)
    return FailureError(failure.model_copy(update={"kind": f"{who} raised {failure.kind}"}))
