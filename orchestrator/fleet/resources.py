"""What one trial needs of a node."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.units import parse_size

_ACTOR_NEEDS = ("cpu", "gpu", "memory")


@dataclass(frozen=True, kw_only=True)
class Resources:
    """The needs of one trial, and how many trials of a sweep run at once.

    Args:
        cpu: CPUs per trial, or "auto" for an even share of a node.
        gpu: GPUs per trial: a share of one device, a whole number of them, or "auto".
        memory: Memory per trial, such as "4GB". By default it is estimated from the snapshot.
        parallel_trials: Trials of one sweep that run at once.
        workers_per_trial: Ray Train workers per trial. The amounts above are then per Train worker.
        actors_per_trial: The needs, such as {"cpu": 1}, of each actor that a trial starts itself.
    """

    cpu: float | Literal["auto"] = 1
    gpu: float | Literal["auto"] = 0
    memory: str | int | None = None
    parallel_trials: int = 1
    workers_per_trial: int | None = None
    actors_per_trial: Sequence[Mapping[str, float | str]] = ()

    def __post_init__(self) -> None:
        _check_amounts({"cpu": self.cpu, "gpu": self.gpu, "memory": self.memory}, "Resources", auto=True)
        if self.cpu == 0 and self.gpu == 0:
            raise SweepfleetError("Resources asks for no CPU and no GPU, so nothing would limit trials. Set cpu=1.")
        require_count(self.parallel_trials, "parallel_trials")
        if self.workers_per_trial is not None:
            require_count(self.workers_per_trial, "workers_per_trial")
        actors = self.actors_per_trial
        if not isinstance(actors, list | tuple) or not all(isinstance(needs, Mapping) for needs in actors):
            raise SweepfleetError('actors_per_trial is a list with one dict per actor, such as [{"cpu": 1}] * 4.')
        for needs in actors:
            _check_amounts(needs, "actors_per_trial", auto=False)
        if actors and self.workers_per_trial:
            raise SweepfleetError("actors_per_trial cannot be combined with workers_per_trial. Leave one of them out.")


def require_count(count: object, what: str) -> None:
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise SweepfleetError(f"{what} is {count!r}. Set it to a whole number of at least 1.")


def _check_amounts(needs: Mapping[str, float | str | None], owner: str, *, auto: bool) -> None:
    for name, amount in needs.items():
        if name not in _ACTOR_NEEDS:
            hint = did_you_mean(str(name), _ACTOR_NEEDS)
            raise SweepfleetError(f'{owner} takes "cpu", "gpu" and "memory", not "{name}".{hint}')
        if name == "memory":
            if amount is not None and parse_size(amount, f"memory in {owner}") < 1_000_000:
                raise SweepfleetError(f'memory in {owner} is {amount!r}, under a megabyte. Write it like "4GB".')
        elif auto and amount == "auto":
            continue
        elif isinstance(amount, bool) or not isinstance(amount, int | float) or not 0 <= amount < math.inf:
            choices = 'a number from 0 up, or "auto"' if auto else "a number from 0 up"
            raise SweepfleetError(f"{name} in {owner} is {amount!r}. Set it to {choices}.")
        elif name == "gpu" and amount > 1 and amount != int(amount):
            raise SweepfleetError(
                f"gpu in {owner} is {amount:g}, but only a single device can be shared. "
                f"Set gpu={math.floor(amount)} or gpu={math.ceil(amount)}."
            )
