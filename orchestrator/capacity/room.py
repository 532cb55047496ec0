"""What is free on one node, device by device."""

from typing import NamedTuple

WHOLE = 10_000
"""Ticks in a CPU or a GPU. Ray counts in these, and whole numbers add up exactly."""

Devices = tuple[int, ...]
"""For each GPU share of a footprint, the device that it lies on."""


def ticks(amount: float) -> int:
    return int(amount * WHOLE + 1e-6)


def shares_of(gpu: float) -> tuple[int, ...]:
    """Split an amount of GPU into pieces that each lie on one device."""
    whole, part = divmod(ticks(gpu), WHOLE)
    return (WHOLE,) * whole + ((part,) if part else ())


class Footprint(NamedTuple):
    """What something takes of a node: CPU and GPU shares in ticks, memory in bytes."""

    cpu: int
    shares: tuple[int, ...]
    memory: int


class Room:
    """A node's free CPU, memory and GPU devices. It goes below zero if more is taken than there is."""

    __slots__ = ("cpu", "devices", "memory")

    def __init__(self, cpu: float, gpu: float, memory: int) -> None:
        self.cpu = ticks(cpu)
        self.devices = [WHOLE] * int(gpu)
        self.memory = memory

    def copy(self) -> "Room":
        twin = Room(0, 0, self.memory)
        twin.cpu, twin.devices = self.cpu, self.devices.copy()
        return twin

    def find(self, need: Footprint) -> Devices | None:
        """Say which devices `need` would lie on, or None if it does not fit."""
        if need.cpu > self.cpu or need.memory > self.memory:
            return None
        free = self.devices.copy()
        chosen = []
        for share in need.shares:
            # As Ray does: the fullest device that still has room.
            if not (enough := [left for left in free if left >= share]):
                return None
            chosen.append(free.index(min(enough)))
            free[chosen[-1]] -= share
        return tuple(chosen)

    def take(self, need: Footprint, devices: Devices, times: int = 1) -> None:
        self.cpu -= times * need.cpu
        self.memory -= times * need.memory
        for device, share in zip(devices, need.shares, strict=False):
            self.devices[device] -= times * share

    def give(self, need: Footprint, devices: Devices) -> None:
        self.take(need, devices, -1)

    def take_anywhere(self, cpu: float, gpu: float, memory: int) -> None:
        """Take an amount of which only the sum is known, from the emptiest devices."""
        self.cpu -= ticks(cpu)
        self.memory -= memory
        left = ticks(gpu)
        while left > 0 and (emptiest := max(self.devices, default=0)) > 0:
            self.devices[self.devices.index(emptiest)] -= min(left, emptiest)
            left -= emptiest

    def count(self, need: Footprint) -> int:
        """How many of `need` fit."""
        bounds = [free // each for free, each in ((self.cpu, need.cpu), (self.memory, need.memory)) if each]
        if not need.shares:
            return max(0, min(bounds))
        room, count = self.copy(), 0
        while (devices := room.find(need)) is not None:
            room.take(need, devices)
            count += 1
        return count
