"""Drives the dispatcher's own admission function through a simulated night: `python -m benchmarks.admission`.

Time is simulated, apart from the time per decision. Trial lengths are drawn, and the costs below are assumed.
"""

import argparse
import heapq
import itertools
import random
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from sweepfleet.orchestrator.capacity import HeldLane, LanePermit, LaneRequest, LaneShape, NodeType, lane_for
from sweepfleet.orchestrator.capacity.admission import decide
from sweepfleet.orchestrator.capacity.requests import Node, QueuedRequest
from sweepfleet.orchestrator.fleet.resources import Resources

NODE_START = 180.0
NODE_IDLE_TIMEOUT = 120.0
LANE_WARM_UP = 10.0
SWEEP_SET_UP = 2.0
TRIAL_SET_UP = 0.65
POLL = 0.5
# Real batches ask at every poll. Here they ask a poll after room comes free, and this often besides.
SLOW_POLL = 60.0


@dataclass(frozen=True)
class Sweep:
    shape: LaneShape
    trials: tuple[float, ...]

    def seconds(self) -> float:
        hosts = [SWEEP_SET_UP] * self.shape.parallel_trials
        for trial in self.trials:
            heapq.heapreplace(hosts, hosts[0] + TRIAL_SET_UP + trial)
        return max(hosts)


@dataclass(eq=False)
class Batch:
    name: str
    arrives: float
    sweeps: Sequence[Sweep]
    priority: int = 0
    max_lanes: int | None = None
    max_nodes: int | None = None
    queues: dict[LaneShape, deque[Sweep]] = field(default_factory=dict)
    lanes: dict[str, HeldLane] = field(default_factory=dict)
    starting: set[str] = field(default_factory=set)
    asked: float = 0
    first_sweep: float | None = None
    longest_wait: float = 0
    ended: float | None = None

    def request(self, types: tuple[NodeType, ...]) -> LaneRequest:
        wanted = Counter({shape: len(queue) for shape, queue in self.queues.items()})
        for lane in sorted(self.starting):
            if shape := next((s for s, count in wanted.items() if count and self.lanes[lane].shape.holds(s)), None):
                wanted[shape] -= 1
        held = tuple(self.lanes.values())
        return LaneRequest(
            self.name, self.priority, self.max_lanes, self.max_nodes, types, held, tuple((+wanted).items())
        )

    def next_sweep(self, lane: LaneShape) -> Sweep | None:
        return next((queue.popleft() for shape, queue in self.queues.items() if queue and lane.holds(shape)), None)


class Simulation:
    """Batches that do as their grants say, on a cluster that autoscales. `check` runs after each decision."""

    def __init__(
        self, batches: Sequence[Batch], types: Sequence[NodeType], check: Callable[["Simulation"], None] | None = None
    ) -> None:
        self.types = tuple(types)
        self.check = check
        self.now = 0.0
        self.nodes: dict[str, Node] = {}
        self.live: dict[Batch, QueuedRequest] = {}
        self.decision_seconds: list[float] = []
        self.lanes_opened = self.most_nodes = self.most_lanes = 0
        self.gpu_seconds = dict.fromkeys(("trials", "sweeps", "lanes", "nodes"), 0.0)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._ids = (f"lane-{number}" for number in itertools.count())
        self._since: dict[str, float] = {}
        self._last_used: dict[str, float] = {}
        self._lanes_on: Counter[str] = Counter()
        self._poll_due = False
        for kind in types:
            for _ in range(0 if kind.autoscaled else kind.maximum):
                self._add_node(kind)
        for batch in batches:
            self._at(batch.arrives, self._arrive, batch)

    def run(self, until: float = float("inf")) -> None:
        while self._events and self._events[0][0] <= until:
            self.now, _, event = heapq.heappop(self._events)
            event()

    def queue(self) -> list[QueuedRequest]:
        return [replace(each, waited=each.waited + self.now - batch.asked) for batch, each in self.live.items()]

    def _restate(self, batch: Batch) -> None:
        self.live[batch] = self.live[batch].later(batch.request(self.types), self.now - batch.asked)
        batch.asked = self.now

    def _at(self, delay: float, action: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._events, (self.now + delay, next(self._order), lambda: action(*arguments)))

    def _arrive(self, batch: Batch) -> None:
        for sweep in sorted(batch.sweeps, key=lambda sweep: (-sweep.shape.total.memory, -sum(sweep.trials))):
            batch.queues.setdefault(sweep.shape, deque()).append(sweep)
        batch.asked = self.now
        self.live[batch] = QueuedRequest(batch.request(self.types), newcomer=True, served=False)
        self._keep_asking(batch)

    def _keep_asking(self, batch: Batch) -> None:
        if batch in self.live:
            self._ask(batch)
            self._at(SLOW_POLL, self._keep_asking, batch)

    def _poll_soon(self) -> None:
        if not self._poll_due:
            self._poll_due = True
            self._at(POLL, self._poll)

    def _poll(self) -> None:
        self._poll_due = False
        for batch in list(self.live):
            self._ask(batch)

    def _ask(self, batch: Batch) -> None:
        self._restate(batch)
        batch.longest_wait = max(batch.longest_wait, self.live[batch].waited)
        queue = self.queue()
        began = time.process_time()
        grant = decide(batch.name, queue, list(self.nodes.values()), self._ids)
        self.decision_seconds.append(time.process_time() - began)

        for lane in sorted(grant.give_back):
            self._close(batch, lane)
        for permit in grant.open:
            self._open(batch, permit)
        for idle in [lane for lane in batch.lanes.values() if not lane.busy]:
            self._work(batch, idle)
        self.live[batch] = self.live[batch].after(grant)
        self._restate(batch)
        self.most_lanes = max(self.most_lanes, self._lanes_on.total())
        if self.check:
            self.check(self)
        if not any(batch.queues.values()) and len(batch.lanes) == len(batch.starting):
            for lane in list(batch.lanes):
                self._close(batch, lane)
            batch.ended = self.now
            del self.live[batch]

    def _open(self, batch: Batch, permit: LanePermit) -> None:
        batch.lanes[permit.id] = permit.as_held()
        batch.starting.add(permit.id)
        if permit.node:
            self._place(batch, permit.id, permit.node)
        else:
            self._at(NODE_START, self._join, batch, permit)

    def _join(self, batch: Batch, permit: LanePermit) -> None:
        if permit.id in batch.lanes and permit.node_type:
            self._place(batch, permit.id, self._add_node(permit.node_type))
            self._restate(batch)
            self._poll_soon()

    def _add_node(self, kind: NodeType) -> str:
        node = f"node-{next(self._order)}"
        self.nodes[node] = Node(node, kind.size, kind.name)
        self._since[node] = self.now
        self.most_nodes = max(self.most_nodes, len(self.nodes))
        return node

    def _place(self, batch: Batch, lane: str, node: str) -> None:
        batch.lanes[lane] = replace(batch.lanes[lane], node=node)
        self._since[lane] = self.now
        self._lanes_on[node] += 1
        self.lanes_opened += 1
        self._at(LANE_WARM_UP, self._warm, batch, lane)

    def _warm(self, batch: Batch, lane: str) -> None:
        if lane in batch.lanes:
            batch.starting.remove(lane)
            self._finish(batch, lane)

    def _finish(self, batch: Batch, lane: str) -> None:
        batch.lanes[lane] = replace(batch.lanes[lane], busy=False)
        self._ask(batch)

    def _work(self, batch: Batch, lane: HeldLane) -> None:
        if (sweep := batch.next_sweep(lane.shape)) is None:
            self._close(batch, lane.id)
            return
        batch.lanes[lane.id] = replace(lane, busy=True)
        if batch.first_sweep is None:
            batch.first_sweep = self.now
        self.gpu_seconds["trials"] += sum(sweep.trials) * lane.shape.total.gpu / lane.shape.parallel_trials
        self.gpu_seconds["sweeps"] += sweep.seconds() * lane.shape.total.gpu
        self._at(sweep.seconds(), self._finish, batch, lane.id)

    def _close(self, batch: Batch, name: str) -> None:
        lane = batch.lanes.pop(name)
        batch.starting.discard(name)
        if lane.node:
            self.gpu_seconds["lanes"] += (self.now - self._since.pop(name)) * lane.shape.total.gpu
            self._lanes_on[lane.node] -= 1
            self._last_used[lane.node] = self.now
            self._at(NODE_IDLE_TIMEOUT, self._reap, lane.node, self.now)
        self._poll_soon()

    def _reap(self, name: str, idle_since: float) -> None:
        node = self.nodes.get(name)
        if node is None or self._lanes_on[name] or self._last_used[name] > idle_since:
            return
        if any(kind.autoscaled and node.is_of(kind) for kind in self.types):
            self.gpu_seconds["nodes"] += (self.now - self._since.pop(name)) * self.nodes.pop(name).size.gpu
            self._poll_soon()


def night(subsets: int, batches: int, nodes: int, trial_seconds: float, seed: int) -> tuple[list[Batch], NodeType]:
    """Draw batches of mixed shapes that arrive over an hour, with sweeps of 20 trials on snapshots of mixed sizes."""
    draw = random.Random(seed)
    kind = NodeType("g5.12xlarge", 48, 4, 144_000_000_000, nodes, autoscaled=True)
    menu = [(4, 0.5, 1), (8, 1, 1), (2, 0.25, 2), (4, 0.5, 2), (4, 0.5, 1), (8, 1, 1), (16, 2, 1)]
    drawn = []
    for number in range(batches):
        cpu, gpu, parallel = menu[number % len(menu)]
        resources = Resources(cpu=cpu, gpu=gpu, parallel_trials=parallel)
        sweeps = []
        for _ in range(number, subsets, batches):
            size = draw.lognormvariate(0, 1)
            shape = lane_for(resources, [kind], data_bytes=int(size * 100e6))
            trials = tuple(trial_seconds * size**0.5 * draw.lognormvariate(0, 0.3) for _ in range(20))
            sweeps.append(Sweep(shape, trials))
        drawn.append(Batch(f"batch-{number:02}", draw.uniform(0, 3600) if number else 0, sweeps, max_nodes=nodes))
    return drawn, kind


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subsets", type=int, default=10_000)
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--nodes", type=int, default=200)
    parser.add_argument("--trial-seconds", type=float, default=60, help="the median length of a trial")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    batches, kind = night(options.subsets, options.batches, options.nodes, options.trial_seconds, options.seed)
    simulation = Simulation(batches, [kind])
    simulation.run()

    gpu, times = simulation.gpu_seconds, sorted(simulation.decision_seconds)
    waits = [batch.first_sweep - batch.arrives for batch in batches if batch.first_sweep is not None]
    rows = {
        "subsets, batches": f"{options.subsets:,}, {len(batches)}",
        "most nodes, most lanes": f"{simulation.most_nodes}, {simulation.most_lanes:,}",
        "nodes left at the end": f"{len(simulation.nodes)}",
        "simulated hours": f"{max(batch.ended or 0 for batch in batches) / 3600:.2f}",
        "lanes opened": f"{simulation.lanes_opened:,}",
        "GPU time held by lanes, in trials": f"{gpu['trials'] / gpu['lanes']:.1%}",
        "GPU time held by lanes, in sweeps": f"{gpu['sweeps'] / gpu['lanes']:.1%}",
        "GPU time of running nodes, in trials": f"{gpu['trials'] / gpu['nodes']:.1%}",
        "wait for a first sweep: median, most": f"{statistics.median(waits):.0f} s, {max(waits):.0f} s",
        "decisions": f"{len(times):,}",
        "CPU per decision: median, 99%, most": ", ".join(
            f"{times[int(share * (len(times) - 1))] * 1000:.1f} ms" for share in (0.5, 0.99, 1)
        ),
    }
    for name, value in rows.items():
        print(f"{name:40}{value}")


if __name__ == "__main__":
    main()
