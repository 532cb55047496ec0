"""In `sweepfleet try`: stands in for Tune's session, so that a trial runs without a Tuner."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray.train._internal.session

from sweepfleet.base.overrides import attributes_set


@contextmanager
def reporting_to(report: Callable[..., None], folder: Path, train_queue: Any) -> Iterator[None]:
    """Let `tune.report` and its kin work on this thread, with no Tuner, so that a debugger can follow the trial."""
    session = SimpleNamespace(
        report=report,
        loaded_checkpoint=None,
        experiment_name="try",
        trial_name="try",
        trial_id="try",
        trial_dir=str(folder),
        world_rank=None,
        _get_or_create_inter_actor_queue=lambda: train_queue,
    )
    with (
        attributes_set(ray.train._internal.session, _session=session),
        attributes_set(import_module("ray.tune.trainable.trainable"), DEFAULT_STORAGE_PATH=str(folder)),
    ):
        yield
