"""Runs a tiny Tuner through the adapter, to learn whether it works on a Ray that we have not tested."""

import itertools
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sweepfleet.orchestrator.lanes.tune_adapter import is_echo, lookup, with_checkpoint
from sweepfleet.orchestrator.lanes.tune_adapter.controller import LaneTrial, leasing, original
from sweepfleet.orchestrator.lanes.tune_adapter.trainable import LiveTrainable

_SECONDS = 180
_EXPECTED = {
    "returns": ["loss 1", "checkpoint of 1", "loss 2", "completed"],
    "is stopped": ["loss 1", "checkpoint of 1", "loss 2", "loss 3", "completed"],
    "raises": ["loss 1", "checkpoint of 1", "failed"],
}


def fault() -> str | None:
    """Say what went wrong, if anything did. This needs a Ray, and starts one process on this node."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    host: Any = ray.remote(_OneTrialAtATime).options(num_cpus=0, scheduling_strategy=here).remote()
    witness = _Witness()
    try:
        with tempfile.TemporaryDirectory() as folder, leasing(_OneHost(host)):
            tune.Tuner(
                LaneTrial,
                param_space={"way": tune.grid_search(list(_EXPECTED))},
                tune_config=tune.TuneConfig(max_concurrent_trials=1),
                run_config=tune.RunConfig(storage_path=folder, stop={"loss": 3}, callbacks=[witness], verbose=0),
            ).fit()
    except Exception as error:
        return repr(original(error))
    finally:
        ray.kill(host)
    for way, expected in _EXPECTED.items():
        if witness.seen[way] != expected:
            return f"a trial that {way} gave {witness.seen[way]}, in place of {expected}"
    return None


def _train(config: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model").write_text("checkpoint of 1")
        tune.report({"loss": 1}, checkpoint=tune.Checkpoint.from_directory(folder))
    if config["way"] == "raises":
        raise ValueError("This trial of sweepfleet's self-test fails on purpose.")
    for loss in [2] if config["way"] == "returns" else itertools.count(2):
        tune.report({"loss": loss})


class _OneTrialAtATime:
    def start(self, arguments: dict[str, Any]) -> None:
        self._trainable = LiveTrainable(_train, arguments)

    def step(self) -> tuple[dict[str, Any], Path | None]:
        result, has_checkpoint = self._trainable.step()
        return result, self._trainable.save() if has_checkpoint and not is_echo(result) else None

    def stop(self) -> bool:
        return self._trainable.stop()


class _OneHost:
    """Both the HostProvider and the one LeasedTrial that runs at a time."""

    def __init__(self, host: Any) -> None:
        self._host, self._deadline = host, time.monotonic() + _SECONDS
        self._result: dict[str, Any] = {}
        self._checkpoint: Path | None = None

    def start(self, trial_id: str, arguments: dict[str, Any]) -> "_OneHost":
        ray.get(self._host.start.remote(arguments), timeout=_SECONDS)
        return self

    def step(self) -> Any:
        return self._host.step.remote().future()

    def stepped(self, answer: Any) -> dict[str, Any] | Exception:
        try:
            self._result, self._checkpoint = answer.result()
        except RayTaskError as error:
            return error
        return with_checkpoint(self._result) if self._checkpoint else dict(self._result)

    def checkpoint(self) -> tuple[Path | None, dict[str, Any]]:
        return self._checkpoint, self._result

    def stop(self) -> Any:
        return self._host.stop.remote().future()

    def stopped(self, trial_id: str, answer: Any) -> None:
        if not answer.result():
            raise RuntimeError("A trial that was stopped went on running.")

    def tick(self) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError(f"The Tuner did not end within {_SECONDS} seconds.")

    def stepping(self) -> None:
        pass

    def abort(self) -> None:
        pass


class _Witness(tune.Callback):
    """Notes what a user's callback would be told of each trial."""

    def __init__(self) -> None:
        self.seen: dict[str, list[object]] = defaultdict(list)

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_: Any) -> None:
        self.seen[trial.config["way"]].append(f"loss {lookup(result, 'loss')}")

    def on_checkpoint(self, iteration: int, trials: Any, trial: Any, checkpoint: Any, **_: Any) -> None:
        self.seen[trial.config["way"]].append(Path(checkpoint.path, "model").read_text())

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self.seen[trial.config["way"]].append("completed")

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self.seen[trial.config["way"]].append("failed")
