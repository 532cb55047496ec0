"""In a host: runs the user's function or class as a Tune trainable, one result at a time."""

import functools
import inspect
import logging
from pathlib import Path
from typing import Any

import ray.train._internal.storage
import ray.tune.utils.util
from ray import tune
from ray.train._internal.session import _checked_resources, _TrainingResult, get_session
from ray.tune.result import DEFAULT_METRIC, RESULT_DUPLICATE, SHOULD_CHECKPOINT
from ray.tune.trainable.function_trainable import FunctionTrainable, wrap_function
from ray.tune.utils.util import _import_gputil
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_THREAD_EXIT_SECONDS = 5


def keep_staging_in(folder: Path) -> None:
    """Tune stages files, and gives trials a working directory, under Ray's session folder, and never removes them."""
    ray.train._internal.storage._get_ray_train_session_dir = lambda: str(folder)  # type: ignore[attr-defined]
    # It also announces each checkpoint, by a path that is soon gone.
    ray.train._internal.storage.logger.setLevel(logging.WARNING)


def spare_trainables_their_imports() -> None:
    """Each new trainable would look for GPUtil, and import IPython only to end a shell that a host never has."""
    ray.tune.utils.util._import_gputil = functools.cache(_import_gputil)
    vars(inspect.getmodule(tune.Trainable)).update(disable_ipython=lambda: None)


class LiveTrainable:
    """The user's function or class as a live Trainable, in this process."""

    def __init__(self, train: Any, arguments: dict[str, Any]) -> None:
        # Tune refuses a task that the trial has no room for, but only the first time in a process.
        _checked_resources.clear()
        self._is_stopping = False
        trainable: Any = train if inspect.isclass(train) else wrap_function(self._ending_on_exit(train))
        self._trainable = trainable(**arguments)
        self.is_class = not isinstance(self._trainable, FunctionTrainable)

    def keep_train_queue_here(self) -> None:
        """Ray Train reports through an actor. On another node, that node's loss would end this trial."""
        if session := get_session():
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            session._inter_actor_queue = Queue(1, actor_options={"num_cpus": 0, "scheduling_strategy": here})

    def restore(self, folder: Path, *, reports: int, seconds: float) -> None:
        metrics = {"training_iteration": reports, "time_total_s": seconds}
        self._trainable.restore(_TrainingResult(tune.Checkpoint.from_directory(folder), metrics))

    def step(self) -> tuple[dict[str, Any], bool]:
        """Give the next result, and whether the trial wants a checkpoint taken with it."""
        try:
            result = self._trainable.train()
        except SystemExit as exit_:
            if exit_.code or not self.is_class:
                raise
            return {RESULT_DUPLICATE: True, "done": True}, False
        return result, bool(result.pop(SHOULD_CHECKPOINT, False))

    def save(self) -> Path | None:
        if type(self._trainable).save_checkpoint is tune.Trainable.save_checkpoint:
            return None
        return Path(self._trainable.save().checkpoint.path)

    def stop(self) -> bool:
        """End the trial. Returns whether its code has really stopped running."""
        self._is_stopping = True
        session = None if self.is_class else get_session()
        if session and session.training_started:
            # Tune's own clean-up does not wait for the function, whose `finally` blocks may still report or print.
            session.finish(timeout=_THREAD_EXIT_SECONDS)
        self._trainable.stop()
        return not (session and session.training_thread.is_alive())

    def _ending_on_exit(self, train: Any) -> Any:
        """Take `sys.exit(0)` for a return. Tune ends a stopped trial in the same way, and that exit must pass."""

        def run(config: dict[str, Any]) -> Any:
            try:
                if not inspect.isgenerator(output := train(config)):
                    return output
                for each in output:
                    if each:
                        tune.report(each if isinstance(each, dict) else {DEFAULT_METRIC: each})
            except SystemExit as exit_:
                if exit_.code or self._is_stopping:
                    raise
            return None

        return run
