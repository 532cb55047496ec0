"""In a runner: runs one trial as a Tuner would, where the Tuner would have nothing to decide and nobody to tell.

Making and ending a Tuner takes as long as a small model takes to fit, and it adds milliseconds to every trial.
"""

import copy
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyarrow.fs import copy_files
from ray import tune
from ray.train._internal.storage import StorageContext
from ray.tune.experiment.trial import Trial, _TrialInfo
from ray.tune.result import TRIAL_INFO

from sweepfleet.orchestrator.lanes.tune_adapter.controller import HostProvider

_TICK_SECONDS = 0.1


def new_trial_id() -> str:
    return str(Trial.generate_id())


@dataclass(frozen=True)
class LoneTrial:
    """Has what Tune's own `Trial` would tell the user's code, under the same names."""

    trial_id: str
    name: str
    experiment_dir_name: str
    placement_group_factory: tune.PlacementGroupFactory
    config: dict[str, Any]
    folder: Path

    def __str__(self) -> str:
        return self.name

    def run(self, provider: HostProvider, is_last: Callable[[dict[str, Any]], bool]) -> None:
        trial = provider.start(self.trial_id, self._arguments())
        answer = None
        try:
            answer = trial.step()
            provider.stepping()
            while not (isinstance(result := trial.stepped(_awaited(answer, provider)), Exception) or is_last(result)):
                answer = trial.step()
        except BaseException:
            provider.abort()
            raise
        finally:
            # A host that has reset itself has said so in its last answer.
            end = trial.stop()
            provider.stopped(self.trial_id, end if end is answer else _awaited(end, provider))

    def _arguments(self) -> dict[str, Any]:
        storage = _OneFolder(self.folder, self.experiment_dir_name, trial_dir_name=self.trial_id)
        info = _TrialInfo(self)  # type: ignore[arg-type]
        return {"config": {**copy.deepcopy(self.config), TRIAL_INFO: info}, "storage": storage}


class _OneFolder(StorageContext):
    """Tune would make a dozen folders for a trial, and test that it can write to them."""

    @property
    def trial_fs_path(self) -> str:
        return str(self.storage_fs_path)

    @property
    def trial_working_directory(self) -> str:
        return f"{self.storage_fs_path}/{self.trial_dir_name}"

    trial_driver_staging_path = trial_working_directory

    def persist_current_checkpoint(self, checkpoint: Any) -> Any:
        """Tune would hand each file to a pool of threads, with a buffer of 64 MB."""
        self.storage_filesystem.create_dir(path := self.checkpoint_fs_path)
        copy_files(checkpoint.path, path, checkpoint.filesystem, self.storage_filesystem, use_threads=False)
        return type(checkpoint)(path, self.storage_filesystem)

    def _create_validation_file(self) -> None:
        pass

    def _check_validation_file(self) -> None:
        pass


def _awaited(answer: Future[Any], provider: HostProvider) -> Future[Any]:
    provider.tick()
    while not wait([answer], _TICK_SECONDS).done:
        provider.tick()
    return answer
