"""A made-up world around the real `step` and the real admission function, on a clock of its own.

It plays the executors: each command is answered after a random delay, and may meet any of the faults in `Odds`.
"""

import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import date, timedelta

import sweepfleet as sf
from sweepfleet.base.errors import CancelledError
from sweepfleet.base.values import key_of
from sweepfleet.cache.snapshots import Snapshot
from sweepfleet.cache.sources import SourceError
from sweepfleet.cache.store import Blob, DamagedRecordError, StoreError
from sweepfleet.orchestrator.batch import messages as m
from sweepfleet.orchestrator.batch.progress import progress_of
from sweepfleet.orchestrator.batch.state import BatchRules
from sweepfleet.orchestrator.batch.step import begin, step
from sweepfleet.orchestrator.capacity import Amount, Grant
from sweepfleet.orchestrator.capacity.admission import decide
from sweepfleet.orchestrator.capacity.requests import Node, QueuedRequest
from sweepfleet.orchestrator.fleet.settings import Limits
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.lanes.faults import SKIP, InfrastructureFault
from sweepfleet.orchestrator.lanes.lane import LaneLostError
from sweepfleet.orchestrator.lanes.messages import TaskResult
from sweepfleet.orchestrator.policy.rules import Policy
from sweepfleet.orchestrator.policy.stored import Attempts, ChosenRows, StoredSubset
from sweepfleet.orchestrator.policy.training import Run, with_attempts
from sweepfleet.orchestrator.policy.training import decide as decide_subset
from sweepfleet.orchestrator.records.batches import BatchState
from sweepfleet.orchestrator.records.models import Checkpoint, Conclusion, Failure, SubsetOutcome, Trial
from sweepfleet.orchestrator.records.nights import BatchDate
from sweepfleet.orchestrator.records.outcomes import News, after_news
from tests.capacity.helpers import GB, kind

FLEET = sf.Fleet("demand", query="select", subsets=[], train=lambda config, data: None, space={}, metric="m", trials=1)
TODAY = date(2026, 3, 1)
HEADING = BatchState.new(FLEET, "batch")
TICK_SECONDS = 4
LONGEST_BATCH_SECONDS = 20_000


@dataclass(frozen=True)
class Odds:
    """How likely each thing is, each time that it can happen."""

    at_hand: float = 0
    swept_before: float = 0
    has_a_model: float = 0
    got_worse: float = 0
    too_few_rows: float = 0
    damaged: float = 0
    empty: float = 0
    pull_fails: float = 0
    store_fails: float = 0
    dispatcher_silent: float = 0
    never_placed: float = 0
    dies_starting: float = 0
    lane_lost: float = 0
    out_of_memory: float = 0
    snapshot_missing: float = 0
    displaced: float = 0
    code_fails: float = 0
    interrupted: float = 0


@dataclass
class InStore:
    snapshot: Snapshot
    at_hand: bool
    outcome: SubsetOutcome | None = None
    attempts: dict = field(default_factory=dict)
    """By folder: how many there are, and the last one's conclusion."""
    tasks: list = field(default_factory=list)
    held_until: float = 0
    published: list = field(default_factory=list)


def policy_of(fleet=None, code="code", day=TODAY, **batch):
    return Policy.of(replace(FLEET, **fleet or {}), code, BatchDate(day, day), **batch)


def conclusion(score, peak=GB // 2, day=TODAY, attempt="sweep/1"):
    error = Failure.of("ValueError", "no good") if score is None else None
    facts = {"point": {}, "origin": "", "config": {}, "reports": 1, "batch": "", "node": "", "started": 0, "ended": 1}
    checkpoint = Checkpoint(folder=f"{attempt}/checkpoints/0", files={})
    trial = Trial(number=0, checkpoint=checkpoint, score=score, error=error, peak_memory=peak, **facts)
    return Conclusion(trials=[trial], ending="trials", patience=None, batch="", time=0, run_date=day)


def earlier_night(position, days_ago, outcome):
    """What a sweep of that night had to publish."""
    day, folder = TODAY - timedelta(days_ago), f"{position}/night {days_ago}"
    snapshot = Snapshot(digest="", rows=1, memory=10**6, file=Blob(path="", size=1, checksum=""))
    sweep = Attempts(folder, 1, conclusion(1, day=day, attempt=f"{folder}/1"))
    finish = decide_subset(policy_of(day=day), StoredSubset("0", ChosenRows(snapshot, 0), {}, sweep, outcome), 1)
    return News(Subset({"n": position}), "done", str(day), finish.winner, verdict=finish.verdict)


class World:
    trains, predicts = True, False

    def __init__(
        self, seed, subsets, odds=None, *, nodes=1, autoscaled=False, force=False, fleet=None, max_nodes=None, **limits
    ):
        self.draw, self.odds = random.Random(seed), odds or Odds()
        self.now, self._due, self._order = 1.0, [], itertools.count()
        self._ids = (f"lane-{number}" for number in itertools.count())
        self.kind = kind(2, memory=32 * GB, maximum=nodes, autoscaled=autoscaled)
        self.nodes = {}
        for _ in range(0 if autoscaled else nodes):
            self._add_node()
        # What the executors are doing: the commands that they have yet to answer, and each lane's stage.
        self.unanswered, self.lanes, self.seen = {}, {}, Counter()
        self._final = {}
        self.store = [self._stored_subset(position) for position in range(subsets)]
        policy = policy_of(fleet, force=force)
        rules = BatchRules(
            "batch", policy, Limits(nodes=max_nodes, **limits), (self.kind,), 0, self.trains, self.predicts
        )
        self.state, self._first = begin(rules, [Subset({"n": n}) for n in range(subsets)], {}, self.now)

    @property
    def progress(self):
        return progress_of(self.state, HEADING)

    def run(self):
        self._later(TICK_SECONDS, self._tick)
        if self._happens("interrupted"):
            self._later(self.draw.expovariate(1 / 15), m.Interrupted)
        commands = self._first
        while True:
            for command in commands:
                self._execute(command)
            self._check()
            if self.state.has_ended:
                self._check_end()
                return self
            event = self._next_event()
            self.state, commands = step(self.state, event, self.now) if event else (self.state, ())

    def _next_event(self):
        self.now, _, happen = heapq.heappop(self._due)
        assert self.now < LONGEST_BATCH_SECONDS, "The batch does not end."
        return happen()

    # What must hold

    def _check(self):
        state, progress, limits = self.state, self.progress, self.state.rules.limits
        doing = Counter(type(command) for command in self.unanswered.values())
        open_lanes = {name: lane for name, lane in self.lanes.items() if lane["stage"] != "releasing"}
        assert doing[m.PullRows] <= limits.pulls
        assert doing[m.ClaimLanes] <= 1
        assert len(open_lanes) <= (limits.sweeps or len(open_lanes))
        assert len({lane["node"] or name for name, lane in open_lanes.items()}) <= (limits.nodes or self.kind.maximum)
        assert max(Counter(lane["node"] or name for name, lane in open_lanes.items()).values(), default=0) <= 2
        assert {lane.id for lane in progress.lanes if lane.closed is None} == self.lanes.keys()

        attended = Counter(command.work.position for command in self.unanswered.values() if hasattr(command, "work"))
        for position, subset in enumerate(progress.subsets):
            assert attended[position] <= 1
            part = subset.forecast if state.predicting else subset
            if part.state not in ("queued", "pulling", "waiting", "running"):
                assert self._final.setdefault((position, state.predicting), part) == part
                assert not attended[position]
                continue
            assert (position, state.predicting) not in self._final
            assert part.state in ("pulling", "running") or progress.why_waiting(part)
            if state.starts_work and not attended[position]:
                self._check_its_reason_holds(position, part.reason, doing)

    def _check_its_reason_holds(self, position, reason, doing):
        if reason == "waiting for its turn to pull":
            assert doing[m.PullRows] == self.state.rules.limits.pulls
        elif reason == "another batch is running this sweep":
            assert self.store[position].held_until > self.now - 2 * TICK_SECONDS
        elif reason and "got worse" in reason:
            assert any(each.stage not in ("comparing", "publishing", "ended") for each in self.state.subsets.values())
        else:
            assert reason is None
            assert doing[m.ClaimLanes] or self.state.waiting_for

    def _check_end(self):
        assert not self.lanes
        assert not any(isinstance(each, m.StartTask | m.Publish | m.WriteForecast) for each in self.unanswered.values())
        if self.trains:
            self._check_training()

    def _check_training(self):
        swept_for_worse = sum(each.work_reason == "its refit got worse" for each in self.progress.subsets)
        assert swept_for_worse <= max(1, len(self.store) // 10)
        ran_to_its_end = not (self.state.cancelled or self.state.error or self.state.stopped_early)
        for stored, subset in zip(self.store, self.progress.at_end(None, cancelled=False).subsets, strict=True):
            assert stored.published == ([] if subset.state == "not_run" else [subset.state])
            assert subset.state != "not_run" or not ran_to_its_end
            if subset.state in ("done", "unchanged"):
                assert subset.score is not None
            self.seen[subset.state] += 1

    # The executors

    def _execute(self, command):
        match command:
            case m.LookUp(work):
                self._answer(command, 0.1, lambda: self._found(work, at_hand=self.store[work.position].at_hand))
            case m.PullRows(work):
                self._answer(command, 5, lambda: self._pull(work))
            case m.Publish(work):
                self._answer(command, 0.5, lambda: self._publish(work))
            case m.ClaimLanes(request):
                self._answer(command, 0.3, lambda: m.Granted(self._grant(request)))
            case m.OpenLane(permit):
                self.lanes[permit.id] = {"stage": "placing", "node": permit.node, "shape": permit.shape}
                self.unanswered[id(command)] = command
                if not self._happens("never_placed"):
                    self._later(self.draw.uniform(0, 0.5 if permit.node else 20), lambda: self._place(command))
            case m.StartTask(lane):
                assert self.lanes[lane]["stage"] == "idle"
                self.lanes[lane]["stage"] = "busy"
                self._answer(command, 8, lambda: self._run_task(command))
            case m.ReleaseLane(lane):
                assert self.lanes[lane]["stage"] != "releasing"
                assert self.lanes[lane]["stage"] != "busy" or self.state.stopping
                self.lanes[lane]["stage"] = "releasing"
                self._answer(command, 1, lambda: self.lanes.pop(lane) and m.LaneReleased(lane))

    def _answer(self, command, seconds, carry_out):
        def answer():
            del self.unanswered[id(command)]
            return m.answer(command, carry_out)

        def checked():
            event = answer()
            if isinstance(event, m.CommandFailed) and isinstance(event.error, AssertionError | LookupError | TypeError):
                raise event.error
            return event

        self.unanswered[id(command)] = command
        self._later(self.draw.uniform(0, 2 * seconds), checked)

    def _found(self, work, *, at_hand, pull_seconds=None):
        self._use_store()
        if self._happens("damaged"):
            raise DamagedRecordError("it is damaged", "a/record.json")
        return m.Found(work.position, self._read(work.position) if at_hand else None, pull_seconds)

    def _read(self, position):
        stored, policy = self.store[position], self.state.rules.policy

        def attempts(folder):
            return Attempts(folder, *stored.attempts.get(folder, ()))

        rows = ChosenRows(stored.snapshot, 1)
        found = StoredSubset(key_of(position), rows, {}, attempts(f"{position}/sweep"), stored.outcome)
        if found.winner and policy.refits and not found.sweep.count:
            found = replace(found, basis=stored.outcome.winner.basis, refit=attempts(f"{position}/refit"))
        if isinstance(run := decide_subset(policy, found, 1, False), Run) and run.task == "final fit":
            found = with_attempts(found, run, attempts(run.folder))
        return replace(found, held_elsewhere=stored.held_until > self.now)

    def _pull(self, work):
        if self.state.stopping:
            raise CancelledError
        if self._happens("pull_fails"):
            raise SourceError("the warehouse is away")
        self.store[work.position].at_hand = True
        return self._found(work, at_hand=True, pull_seconds=1)

    def _publish(self, work):
        self._use_store()
        stored = self.store[work.position]
        if winner := work.finish.winner:
            for attempt in filter(None, (winner.attempt, winner.final_attempt)):
                folder, _, number = attempt.rpartition("/")
                assert stored.attempts[folder][0] == int(number)
                assert stored.attempts[folder][1].trials[0].score is not None
            assert bool(winner.final_attempt) == self.state.rules.policy.final_fit
        event = self._add_to_history(work)
        if isinstance(event, m.Published):
            stored.published.append(work.status)
        return event

    def _add_to_history(self, work):
        return m.Published(work.position)

    def _grant(self, request):
        if self._happens("dispatcher_silent"):
            return Grant(reason="the dispatcher is slow to answer")
        # As the dispatcher's client does, name the node on which a lane is about to be placed.
        held = tuple(replace(lane, node=lane.node or self.lanes.get(lane.id, {}).get("node")) for lane in request.held)
        held = tuple(replace(lane, node_type=self.kind) for lane in held)
        return decide("batch", [QueuedRequest(replace(request, held=held))], list(self.nodes.values()), self._ids)

    def _place(self, command):
        name = command.permit.id
        if self.lanes.get(name, {}).get("stage") != "placing":
            return m.CommandFailed(self.unanswered.pop(id(command)), CancelledError())
        self.lanes[name].update(stage="starting", node=command.permit.node or self._add_node())
        self._answer(command, 3, lambda: self._warm_up(name))
        return m.LanePlaced(name, self.lanes[name]["node"])

    def _warm_up(self, name):
        if self.lanes.get(name, {}).get("stage") != "starting":
            raise CancelledError
        if self._happens("dies_starting"):
            raise LaneLostError("its node died")
        self.lanes[name]["stage"] = "idle"
        return m.LaneReady(name)

    def _run_task(self, command):
        lane = self.lanes.get(command.lane, {})
        if lane.get("stage") != "busy":
            raise CancelledError
        lane["stage"] = "idle"
        self._use_store()
        assert lane["shape"].trial.memory >= command.work.least_memory
        result = self._result(command.work, self.store[command.work.position])
        if result.driver_spent:
            lane["stage"] = "dead"
        position = command.work.position
        stored = self._read(position) if isinstance(result.value, Conclusion) else None
        return m.TaskEnded(command.lane, position, result, stored=stored)

    def _result(self, work, stored):
        if self._read(work.position) != work.found:
            return TaskResult()
        folder, _, number = work.run.attempt.rpartition("/")
        count, concluded = stored.attempts.get(folder, (0, None))
        assert int(number) > count or not concluded, "A finished attempt is run again."

        def leave(ending):
            stored.attempts[folder] = (int(number), ending)
            return ending

        leave(None)
        if self._happens("displaced"):
            stored.held_until = self.now + self.draw.uniform(0, 30)
            leave(self.draw.choice([conclusion(1, attempt=work.run.attempt), None]))
            return TaskResult()
        if fault := self._fault_of_the_machine():
            return fault
        if self._happens("too_few_rows"):
            return TaskResult(failure=Failure.of(SKIP, "too few rows"))
        stored.tasks.append(work.run.task)
        score = None if self._happens("code_fails") else 2 + work.position if self._happens("got_worse") else 1
        ending = leave(conclusion(score, self.draw.choice([1, 1, 3]) * GB // 2, attempt=work.run.attempt))
        return TaskResult(ending, cached=frozenset({stored.snapshot.file.checksum}))

    def _fault_of_the_machine(self):
        if self._happens("lane_lost"):
            return TaskResult(faults=[InfrastructureFault.of("Lane lost", "it died")], driver_spent=True)
        if self._happens("out_of_memory"):
            return TaskResult(faults=[InfrastructureFault.of("Out of memory", "raise it", shortage="memory")])
        return TaskResult(snapshot_missing=True) if self._happens("snapshot_missing") else None

    # The rest of the world

    def _stored_subset(self, position):
        size, rows = self.draw.choice([1, 10, 400]) * 10**6, 0 if self._happens("empty") else 1
        file = Blob(path="", size=size, checksum=str(position))
        stored = InStore(Snapshot(digest=str(position), rows=rows, memory=size, file=file), self._happens("at_hand"))
        if self._happens("swept_before"):
            score = self.draw.choice([2, 2, None])
            stored.attempts[f"{position}/sweep"] = (1, conclusion(score, attempt=f"{position}/sweep/1"))
        if self._happens("has_a_model"):
            stored.outcome = after_news(None, earlier_night(position, 1, None), 0)
        return stored

    def _add_node(self):
        name = f"node-{len(self.nodes)}"
        self.nodes[name] = Node(name, Amount(2, 0, 32 * GB), self.kind.name)
        return name

    def _use_store(self):
        if self._happens("store_fails"):
            raise StoreError("the store is away")

    def _tick(self):
        self._later(TICK_SECONDS, self._tick)
        return m.Tick()

    def _happens(self, name):
        happens = self.draw.random() < getattr(self.odds, name)
        self.seen[name] += happens
        return happens

    def _later(self, seconds, happen):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), happen))
