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
from sweepfleet.cache.rows.index import Snapshot
from sweepfleet.cache.rows.profile import Profile
from sweepfleet.cache.sources import UnreachableError
from sweepfleet.cache.store import Blob, DamagedRecordError, StoreError
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.loop.state import BatchRules
from sweepfleet.orchestrator.batch.loop.step import begin, step
from sweepfleet.orchestrator.batch.progress import progress_of
from sweepfleet.orchestrator.capacity import Amount, Grant
from sweepfleet.orchestrator.capacity.admission import decide
from sweepfleet.orchestrator.capacity.requests import Node, QueuedRequest
from sweepfleet.orchestrator.fleet.settings import Limits
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.batches import BatchState
from sweepfleet.orchestrator.journal.models import AttemptResult, Checkpoint, Failure, SubsetOutcome, Trial
from sweepfleet.orchestrator.journal.nights import BatchDate
from sweepfleet.orchestrator.journal.norms import Norm, UsualRows
from sweepfleet.orchestrator.journal.outcomes import SubsetUpdate, after_update
from sweepfleet.orchestrator.lanes.faults import SKIP, InfrastructureFault
from sweepfleet.orchestrator.lanes.lane import LaneLostError
from sweepfleet.orchestrator.lanes.messages import BlockResult, VisitResult
from sweepfleet.orchestrator.policy.batch_checks import BatchChecks
from sweepfleet.orchestrator.policy.row_checks import CheckedQuery, RowChecks
from sweepfleet.orchestrator.policy.rules import Policy
from sweepfleet.orchestrator.policy.stored import SMALL_BYTES, Attempts, ChosenRows, StoredSubset
from sweepfleet.orchestrator.policy.training import Finish, Run, with_attempts
from sweepfleet.orchestrator.policy.training import decide as decide_subset
from tests.capacity.helpers import GB, kind

FLEET = sf.Fleet("demand", query="select", subsets=[], train=lambda config, data: None, space={}, metric="m", trials=1)
TODAY = date(2026, 3, 1)
HEADING = BatchState.new(FLEET, "batch")
TICK_SECONDS = 4
LONGEST_BATCH_SECONDS = 20_000
UNDER_WAY = ("queued", "pulling", "waiting", "running")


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
    is_small: float = 0
    overdue: float = 0
    rows_doubled: float = 0
    custom_objects: float = 0


@dataclass
class InStore:
    snapshot: Snapshot
    at_hand: bool
    outcome: SubsetOutcome | None = None
    attempts: dict = field(default_factory=dict)
    """By folder: how many there are, and the last one's result."""
    packed: dict = field(default_factory=dict)
    """The same for small refits, of which only their batch knows."""
    tasks: list = field(default_factory=list)
    held_until: float = 0
    is_small: bool = False
    published: list = field(default_factory=list)
    passed: bool = False
    """Whether the custom check has passed its rows."""


def policy_of(fleet=None, code="code", day=TODAY, **batch):
    return Policy.of(replace(FLEET, **fleet or {}), code, BatchDate(day, day), **batch)


def attempt_result(score, peak=GB // 2, day=TODAY, attempt="sweep/1"):
    error = Failure.of("ValueError", "no good") if score is None else None
    facts = {"point": {}, "origin": "", "config": {}, "reports": 1, "batch": "", "node": "", "started": 0, "ended": 1}
    checkpoint = Checkpoint(folder=f"{attempt}/checkpoints/0", files={})
    trial = Trial(number=0, checkpoint=checkpoint, score=score, error=error, peak_memory=peak, **facts)
    return AttemptResult(trials=[trial], ending="trials", patience=None, batch="", time=0, run_date=day)


def earlier_night(position, days_ago, outcome):
    """What a sweep of that night had to publish."""
    day, folder = TODAY - timedelta(days_ago), f"{position}/night {days_ago}"
    snapshot = Snapshot(digest="", rows=1, memory=10**6, file=Blob(path="", size=1, checksum=""))
    sweep = Attempts(folder, 1, attempt_result(1, day=day, attempt=f"{folder}/1"))
    finish = decide_subset(policy_of(day=day), StoredSubset("0", ChosenRows(snapshot, 0), {}, sweep, outcome), 1)
    return SubsetUpdate(Subset({"n": position}), "done", str(day), finish.winner, verdict=finish.verdict)


class World:
    trains, predicts, pull_error, has_checks = True, False, UnreachableError, False
    deadline = None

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
        self._final, self.blocks = {}, {}
        self.store = [self._stored_subset(position) for position in range(subsets)]
        policy, listed = policy_of(fleet, force=force), [Subset({"n": n}) for n in range(subsets)]
        rules = BatchRules(
            "batch", policy, Limits(nodes=max_nodes, **limits), (self.kind,), 0, self.trains, self.predicts
        )
        rules = replace(rules, checks=self._checks(listed)) if self.has_checks else rules
        self.state, self._first = begin(replace(rules, deadline=self.deadline), listed, {}, self.now)

    @property
    def progress(self):
        return progress_of(self.state, HEADING.model_copy(update={"to": "target"}) if self.predicts else HEADING)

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
        attended.update(position for block in self.blocks.values() for position in block)
        for position, subset in enumerate(progress.subsets):
            assert attended[position] <= 1
            parts = [each for each in (subset if self.trains else None, subset.forecast) if each]
            for step_, part in enumerate(parts):
                if part.state not in UNDER_WAY:
                    fixed = part.model_copy(update={"forecast": None, "cost": 0})
                    assert self._final.setdefault((position, step_), fixed) == fixed
                else:
                    assert (position, step_) not in self._final
            if (part := parts[-1]).state not in UNDER_WAY:
                assert not attended[position]
                continue
            assert (
                part.state in ("pulling", "running")
                or part.reason
                or (part.state == "waiting" and progress.waiting_for)
            )
            if not state.stopping and not attended[position]:
                self._check_its_reason_holds(position, part.reason, doing)

    def _check_its_reason_holds(self, position, reason, doing):
        if reason == "waiting to pull":
            assert doing[m.PullRows] == self.state.rules.limits.pulls
        elif reason == "another batch is running this sweep":
            assert self.store[position].held_until > self.now - 2 * TICK_SECONDS
        elif reason and "the checks need" in reason:
            assert doing[m.LookUp] or doing[m.PullRows], "The gate waits for something other than rows."
            self.seen["waited at the gate"] += 1
        elif reason and "got worse" in reason:
            assert position in self.state.worse
        else:
            assert reason is None
            # The dispatcher hears of one more small subset only at the next tick, and a lane may wait for more.
            is_small = any(each.position == position and each.seconds is not None for each in self.state.waiting)
            # Nor is it asked before then when a lane goes straight on to its next block, and none is free.
            busy = self.state.lanes_that_are("busy")
            went_on = len(busy) == len(self.state.lanes) and any(self.now - each.since <= TICK_SECONDS for each in busy)
            can_wait = is_small or went_on or self.state.lanes_that_are("idle")
            assert doing[m.ClaimLanes] or self.state.waiting_for or can_wait

    def _check_end(self):
        assert not self.lanes
        assert not any(isinstance(each, m.RunBlock | m.Publish | m.WriteForecast) for each in self.unanswered.values())
        if self.trains:
            self._check_training()
        if self.state.gate.has_stopped_the_batch:
            self.seen["stopped by a check"] += 1

    def _check_training(self):
        swept_for_worse = sum(each.work_reason == "its refit got worse" for each in self.progress.subsets)
        assert swept_for_worse <= max(1, len(self.store) // 10)
        ran_to_its_end = not (self.state.cancelled or self.state.error or self.state.stopped_early)
        for stored, subset in zip(self.store, self.progress.at_end(None, cancelled=False).subsets, strict=True):
            assert stored.published == ([] if subset.state in ("not_run", "suspect") else [subset.state])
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
                assert self.state.gate.is_open or (work.trains and not work.training), "It has passed a closed gate."
                assert not (work.finish and work.finish.winner and self.has_custom) or self.store[work.position].passed
                self._answer(command, 0.5, lambda: self._publish(work))
            case m.ClaimLanes(request):
                self._answer(command, 0.3, lambda: m.Granted(self._grant(request)))
            case m.OpenLane(permit):
                self.lanes[permit.id] = {"stage": "placing", "node": permit.node, "shape": permit.shape}
                self.unanswered[id(command)] = command
                if not self._happens("never_placed"):
                    self._later(self.draw.uniform(0, 0.5 if permit.node else 20), lambda: self._place(command))
            case m.RunBlock(lane, works):
                assert self.lanes[lane]["stage"] == "idle"
                assert len(works) == 1 or all(each.task != "sweep" for each in works)
                self.lanes[lane]["stage"], self.blocks[lane] = "busy", {each.position: each for each in works}
                self.seen["a block of many"] += len(works) > 1
                self._answer(command, 8, lambda: self._run_block(command))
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
        if not at_hand:
            return m.NotAtHand(work.position)
        return m.Found(work.position, self._read(work) if work.trains else None, None, pull_seconds)

    def _read(self, work):
        position, earlier = work.position, work.training and work.training.stored
        stored, policy = self.store[position], self.state.rules.policy

        def attempts(folder):
            for each in (earlier.refit, earlier.final) if earlier and stored.is_small else ():
                if each and each.folder == folder and each.result and folder not in stored.attempts:
                    return each
            return Attempts(folder, *stored.attempts.get(folder, ()))

        rows = ChosenRows(stored.snapshot, 1)
        found = StoredSubset(key_of(position), rows, {}, attempts(f"{position}/sweep"), stored.outcome)
        if found.winner and policy.refits and not found.sweep.count:
            found = replace(found, basis=stored.outcome.winner.basis, refit=attempts(f"{position}/refit"))
            found = replace(found, is_small=stored.is_small)
        if isinstance(run := decide_subset(policy, found, 1, False), Run) and run.task == "final fit":
            found = with_attempts(found, run, attempts(run.folder))
        return replace(found, held_elsewhere=stored.held_until > self.now)

    def _pull(self, work):
        if self.state.stopping:
            raise CancelledError
        if self._happens("pull_fails"):
            raise self.pull_error("the warehouse is away")
        self.store[work.position].at_hand = True
        return self._found(work, at_hand=True, pull_seconds=1)

    def _publish(self, work):
        self._use_store()
        stored = self.store[work.position]
        if work.finish and (winner := work.finish.winner):
            for attempt in filter(None, (winner.attempt, winner.final_attempt)):
                folder, _, number = attempt.rpartition("/")
                count, ending = stored.attempts.get(folder) or stored.packed[folder]
                assert (count, ending.is_scored) == (int(number), True)
            assert bool(winner.final_attempt) == self.state.rules.policy.final_fit
        event = self._add_to_history(work)
        if isinstance(event, m.Published) and work.finish:
            stored.published.append(work.after_training(work.finish).state)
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

    def _run_block(self, command):
        lane, works = self.lanes.get(command.lane, {}), list(self.blocks.pop(command.lane).values())
        if lane.get("stage") != "busy":
            raise CancelledError
        lane["stage"] = "idle"
        self._use_store()
        assert all(lane["shape"].trial.memory >= work.least_memory for work in works)
        if self._happens("lane_lost"):
            lane["stage"], fault = "dead", InfrastructureFault.of("Lane lost", "it died")
            visits = {work.position: VisitResult(faults=[fault]) for work in works}
            return m.BlockEnded(command.lane, BlockResult(visits, runner_spent=True))
        going_on = None
        if len(works) > 1 and self._happens("overdue"):
            *works, slow = works[: self.draw.randint(1, len(works))]
            lane["stage"], self.blocks[command.lane], going_on = "busy", {slow.position: slow}, slow.position
            self._answer(command, 30, lambda: self._run_block(command))
        visits = {work.position: self._visit(work, self.store[work.position]) for work in works}
        cached = frozenset(self.store[position].snapshot.file.checksum for position in visits)
        return m.BlockEnded(command.lane, BlockResult(visits, going_on, cached))

    def _visit(self, work, stored):
        result, training, policy = VisitResult(), work.training, self.state.rules.policy
        if training and work.run and not training.is_packed(work.run) and self._read(work) != training.stored:
            return result
        if self.has_custom and not work.is_checked:
            if self._meets_a_fault(result):
                return result
            result.is_checked, stored.passed = True, not self._happens("custom_objects")
            if not stored.passed:
                result.objection = Failure.of("ValueError", "bad rows")
                return result
        ending = Finish("done", work.own)
        while training and isinstance(ending := training.next(policy), Run):
            if (ending.task == "sweep" and result.tasks) or not (value := self._task(work, training, ending, result)):
                return result
            result.tasks.append((ending, value))
            training = training.after(ending, value)
            if isinstance(value, AttemptResult) and not value.is_scored:
                return result
        return self._with_forecast(work, ending, result) if isinstance(ending, Finish) else result

    def _with_forecast(self, work, finish, result):
        return result

    def _task(self, work, training, run, result):
        stored, number = self.store[work.position], int(run.attempt.rpartition("/")[2])
        attempts = stored.packed if training.is_packed(run) else stored.attempts
        count, finished = stored.attempts.get(run.folder, (0, None))
        if number <= count and finished:
            assert run.task == "final fit", "A finished attempt is run again."
            return finished

        def leave(ending):
            attempts[run.folder] = (number, ending)
            return ending

        leave(None)
        if attempts is stored.attempts and self._happens("displaced"):
            stored.held_until = self.now + self.draw.uniform(0, 30)
            leave(self.draw.choice([attempt_result(1, attempt=run.attempt), None]))
            return None
        if self._meets_a_fault(result):
            return None
        if self._happens("too_few_rows"):
            result.failure = Failure.of(SKIP, "too few rows")
            return None
        stored.tasks.append(run.task)
        score = None if self._fails(work) else 2 + work.position if self._happens("got_worse") else 1
        return leave(attempt_result(score, self.draw.choice([1, 1, 3]) * GB // 2, attempt=run.attempt))

    def _fails(self, work):
        return self._happens("code_fails")

    def _meets_a_fault(self, result):
        if self._happens("out_of_memory"):
            result.faults.append(InfrastructureFault.of("Out of memory", "raise it", shortage="memory"))
        else:
            result.snapshot_missing = self._happens("snapshot_missing")
        return result.faults or result.snapshot_missing

    # The rest of the world

    @property
    def has_custom(self):
        return self.state.rules.checks.has_custom

    def _checks(self, subsets):
        """Every subset had 30 rows last night."""
        for stored in self.store:
            rows = stored.snapshot.rows * (60 if self._happens("rows_doubled") else 31)
            stored.snapshot = stored.snapshot.model_copy(update={"rows": rows})
        by_id, usual = {each.id: each for each in subsets}, UsualRows("", 30, Profile(), TODAY, 1)
        had_rows = {each.id: each.json for each in subsets}
        norm = Norm(rows={"key": dict.fromkeys(by_id, usual)}, had_rows={"query": had_rows})
        rows = RowChecks(CheckedQuery("query", "key"), TODAY, by_id, norm, rows=1.5, coverage=0.5)
        return BatchChecks((rows,), norm, 100 if self.predicts else None, self.odds.custom_objects > 0)

    def _stored_subset(self, position):
        size, rows = self.draw.choice([1, 10, 400]) * 10**6, 0 if self._happens("empty") else 1
        file = Blob(path="", size=size, checksum=str(position))
        stored = InStore(Snapshot(digest=str(position), rows=rows, memory=size, file=file), self._happens("at_hand"))
        stored.is_small = size <= SMALL_BYTES and self._happens("is_small")
        if self._happens("swept_before"):
            score = self.draw.choice([2, 2, None])
            stored.attempts[f"{position}/sweep"] = (1, attempt_result(score, attempt=f"{position}/sweep/1"))
        if self._happens("has_a_model"):
            stored.outcome = after_update(None, earlier_night(position, 1, None), 0)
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
