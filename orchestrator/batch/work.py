"""One subset on its way through a batch, and the queue of those that wait for a lane."""

import bisect
import threading
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from sweepfleet.cache.leases import Lease
from sweepfleet.cache.snapshots import Snapshot
from sweepfleet.orchestrator.capacity import LaneShape
from sweepfleet.orchestrator.fleet.subsets import Subset


@dataclass(eq=False)
class Work:
    position: int
    subset: Subset
    snapshot: Snapshot = field(init=False)
    lease: Lease | None = None
    shape: LaneShape = field(init=False)
    # --force opens one new attempt, however often the sweep goes back in the queue.
    first_attempt: int | None = None
    # Raised each time a trial runs out of memory.
    least_memory: int = 0
    least_gpu: float = 0
    # Faults of the machine since a trial last got a score.
    losses: int = 0
    scored: int = 0
    pulled_again: bool = False


class Waiting:
    """Sweeps that are ready for a lane. The largest goes first, unless another's data is on the lane's node."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_shape: dict[LaneShape, list[Work]] = defaultdict(list)
        self._by_checksum: dict[str, list[Work]] = defaultdict(list)

    def add(self, work: Work) -> None:
        with self._lock:
            bisect.insort(self._by_shape[work.shape], work, key=_rank)
            self._by_checksum[work.snapshot.file.checksum].append(work)

    def counts(self) -> dict[LaneShape, int]:
        """Largest first."""
        with self._lock:
            queues = sorted(filter(None, self._by_shape.values()), key=lambda queue: -queue[0].shape.total.memory)
            return {queue[0].shape: len(queue) for queue in queues}

    def next_for(self, lane: LaneShape, *, here: Collection[str] = (), elsewhere: Collection[str] = ()) -> Work | None:
        """`here` and `elsewhere` are the checksums of snapshots on this lane's node, and promised to other lanes."""
        with self._lock:
            fitting = [queue for shape, queue in self._by_shape.items() if lane.holds(shape)]
            tails = [work for queue in fitting for work in queue[-len(elsewhere) - 1 :]]
            at_hand = [each[0] for key in here if (each := self._by_checksum.get(key)) and lane.holds(each[0].shape)]
            unpromised = [work for work in tails if work.snapshot.file.checksum not in elsewhere]
            return max(at_hand or unpromised or tails, key=_rank, default=None)

    def remove(self, work: Work) -> None:
        with self._lock:
            queue = self._by_shape[work.shape]
            del queue[bisect.bisect_left(queue, _rank(work), key=_rank)]
            alike = self._by_checksum[work.snapshot.file.checksum]
            alike.remove(work)
            if not alike:
                del self._by_checksum[work.snapshot.file.checksum]

    def drain(self) -> list[Work]:
        with self._lock:
            works = [work for queue in self._by_shape.values() for work in queue]
            self._by_shape.clear()
            self._by_checksum.clear()
            return works


def _rank(work: Work) -> tuple[int, int]:
    return work.snapshot.memory, -work.position
