"""In a host: runs the user's function or class as a Tune trainable, one result at a time."""

import inspect
import logging
from pathlib import Path
from typing import Any

import ray.train._internal.storage
from ray import tune
from ray.train._internal.session import _checked_resources, _TrainingResult, get_session
from ray.tune.result import SHOULD_CHECKPOINT
from ray.tune.trainable.function_trainable import FunctionTrainable, wrap_function

_THREAD_EXIT_SECONDS = 5


def keep_staging_in(folder: Path) -> None:
    """Tune stages files, and gives trials a working directory, under Ray's session folder, and never removes them."""
    ray.train._internal.storage._get_ray_train_session_dir = lambda: str(folder)  # type: ignore[attr-defined]
    # It also announces each checkpoint, by a path that is soon gone.
    ray.train._internal.storage.logger.setLevel(logging.WARNING)


class LiveTrainable:
    """The user's function or class as a live Trainable, in this process."""

    def __init__(self, train: Any, arguments: dict[str, Any]) -> None:
        # Tune refuses a task that the trial has no room for, but only the first time in a process.
        _checked_resources.clear()
        trainable: Any = train if inspect.isclass(train) else wrap_function(train)
        self._trainable = trainable(**arguments)
        self.is_class = not isinstance(self._trainable, FunctionTrainable)

    def restore(self, folder: Path, *, reports: int, seconds: float) -> None:
        metrics = {"training_iteration": reports, "time_total_s": seconds}
        self._trainable.restore(_TrainingResult(tune.Checkpoint.from_directory(folder), metrics))

    def step(self) -> tuple[dict[str, Any], bool]:
        """Give the next result, and whether the trial wants a checkpoint taken with it."""
        result = self._trainable.train()
        return result, bool(result.pop(SHOULD_CHECKPOINT, False))

    def save(self) -> Path | None:
        if type(self._trainable).save_checkpoint is tune.Trainable.save_checkpoint:
            return None
        return Path(self._trainable.save().checkpoint.path)

    def stop(self) -> bool:
        """End the trial. Returns whether its code has really stopped running."""
        session = None if self.is_class else get_session()
        if session and session.training_started:
            # Tune's own clean-up does not wait for the function, whose `finally` blocks may still report or print.
            session.finish(timeout=_THREAD_EXIT_SECONDS)
        self._trainable.stop()
        return not (session and session.training_thread.is_alive())
