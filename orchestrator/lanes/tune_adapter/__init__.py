"""Every use of Tune's internals: in a runner, in a host, and in `try`. Here is what all three need to read a result."""

import importlib
from typing import Any

from ray.tune.result import AUTO_RESULT_KEYS, RESULT_DUPLICATE, SHOULD_CHECKPOINT
from ray.tune.utils import flatten_dict

from sweepfleet.orchestrator.lanes.tune_adapter import releases


def lookup(result: dict[str, Any], metric: str) -> Any:
    """Find a metric as Tune does, where "val/loss" names result["val"]["loss"] too."""
    return result[metric] if metric in result else flatten_dict(result).get(metric)


def own_metrics(result: dict[str, Any]) -> dict[str, Any]:
    """Give what the user reported, flat, without what Tune adds."""
    added = (*AUTO_RESULT_KEYS, "config", "done", "checkpoint_dir_name", "experiment_tag")
    return dict(flatten_dict({name: value for name, value in result.items() if name not in added}))


def is_echo(result: dict[str, Any]) -> bool:
    """A function that returns makes Tune repeat its last result. That is no report."""
    return RESULT_DUPLICATE in result


def with_checkpoint(result: dict[str, Any]) -> dict[str, Any]:
    """Mark a result so that Tune tells the user's callbacks of its checkpoint."""
    return {**result, SHOULD_CHECKPOINT: True}


if not releases.is_tested():
    try:
        for _part in ("controller", "lone_trial", "session", "trainable"):
            importlib.import_module(f"{__name__}.{_part}")
    except ImportError as _error:
        raise releases.unfit(str(_error)) from None
