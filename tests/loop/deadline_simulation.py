"""Nights with a deadline: the real loop, policy, history and admission, around lanes whose work takes simulated time.

Trials are uneven, some pulls are very slow, nodes are lost, and a second batch competes for the lanes. Each night is
played twice with the same luck: first with only refits and forecasts, to learn what those need, then with a deadline.
"""

import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import timedelta

from sweepfleet.base.errors import CancelledError
from sweepfleet.cache.rows.index import Snapshot
from sweepfleet.cache.store import Blob
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.loop import metering
from sweepfleet.orchestrator.batch.loop.state import BatchRules
from sweepfleet.orchestrator.batch.loop.step import begin, step
from sweepfleet.orchestrator.batch.loop.usage import Usage
from sweepfleet.orchestrator.batch.progress import progress_of
from sweepfleet.orchestrator.capacity import Amount, HeldLane, LaneRequest, lane_for
from sweepfleet.orchestrator.capacity.admission import decide
from sweepfleet.orchestrator.capacity.requests import Node, QueuedRequest
from sweepfleet.orchestrator.fleet.settings import Limits
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.models import AttemptResult, Checkpoint, Trial
from sweepfleet.orchestrator.journal.outcomes import SubsetUpdate, after_update
from sweepfleet.orchestrator.journal.timings import Timings
from sweepfleet.orchestrator.lanes.faults import InfrastructureFault
from sweepfleet.orchestrator.lanes.lane import LaneLostError
from sweepfleet.orchestrator.lanes.messages import BlockResult, Forecasted, ForecastRows, VisitResult
from sweepfleet.orchestrator.policy.forecasting import ToForecast
from sweepfleet.orchestrator.policy.stored import Attempts, ChosenRows, StoredSubset
from sweepfleet.orchestrator.policy.training import Finish, Run
from tests.capacity.helpers import GB, kind
from tests.loop.simulation import HEADING, TODAY, policy_of

START = 1000.0
TICK_SECONDS = 20
LANE_START, HOST_START, WIND_DOWN = 8, 2, 3
LANES_ON_A_NODE = 2
NEW_NODE_SECONDS = 120


@dataclass
class Member:
    """A subset, with what it usually takes."""

    subset: Subset
    size: float
    joins: int = 0
    outcome: object = None


@dataclass
class Luck:
    """What a night has in store, whichever batch meets it."""

    seed: str
    slow_pulls: float = 0
    losses: tuple = ()
    """When a node is lost."""
    rival: float | None = None
    """When a second batch arrives."""
    worse: frozenset = frozenset()

    def factor(self, spread, *key):
        return random.Random(f"{self.seed} {key}").lognormvariate(-(spread**2) / 2, spread)


@dataclass
class Lane:
    shape: object
    node: str
    owner: str
    running: object = None


class Night:
    """One batch. `members` get their new outcomes."""

    def __init__(self, members, number, luck, *, nodes, deadline=None, timings=None, **fleet):
        self.members, self.number, self.luck, self.now = members, number, luck, START
        self.day, self.id = TODAY + timedelta(number), f"night {number}"
        self.policy = policy_of({"retune": "7d", "retune_if_worse": 0.25, "trials": 25, **fleet}, day=self.day)
        self.kind = kind(LANES_ON_A_NODE, memory=64 * GB, maximum=nodes)
        self._due, self._order, self._ids = [], itertools.count(), (f"lane-{n}" for n in itertools.count())
        self.nodes, self.lanes, self.queue = {}, {}, {}
        self.pulled, self.trials, self.results = set(), {}, {}
        self.written, self.sweeps, self.seconds = {}, [], Counter()
        """By position, when its forecasts were written and from which model; and when which sweep began."""
        for _ in range(nodes):
            self._add_node()
        rules = BatchRules(self.id, self.policy, Limits(), (self.kind,), predicts=True, timings=timings or Timings())
        winners = {each.subset.id: each.outcome.winner for each in members if each.outcome}
        known = {subset: Usage.of(winner) for subset, winner in winners.items() if winner}
        self.deadline = deadline and START + deadline
        rules = replace(rules, deadline=self.deadline)
        self.state, self._first = begin(rules, [each.subset for each in members], known, self.now)
        self.warned_at_start = bool(self.state.warnings)

    def run(self):
        self._later(TICK_SECONDS, self._tick)
        if (table := self.state.timetable) and not table.is_late:
            # A real batch ticks twice a second, which matters only here.
            self._later(table.lanes_end + 0.5 - self.now, m.Tick)
        for at in self.luck.losses:
            self._later(at, self._lose_a_node)
        if self.luck.rival is not None:
            self._later(self.luck.rival, self._rival_asks)
        commands = self._first
        while not self.state.has_ended:
            for command in commands:
                self._execute(command)
            at, _, happen = heapq.heappop(self._due)
            assert at < START + 10**6, "The batch does not end."
            self._measure(at)
            event = happen()
            self.state, commands = step(self.state, event, self.now) if event else (self.state, ())
        heading = HEADING.model_copy(update={"to": "target", "started": START, "ended": self.now + WIND_DOWN})
        self.batch = progress_of(self.state, heading).at_end(self.state.error, cancelled=False)
        self.took = self.batch.ended - START
        if self.deadline:
            self._measure(max(self.deadline, self.now))
        return self

    def _measure(self, until):
        """While a sweep waits or has been put off, every lane that neither a first pass nor the rival has counts."""
        state, passed, self.now = self.state, until - self.now, until
        if not (passed and self.deadline):
            return
        if any(
            (work.is_second_sweep and work.stage in ("parked", "awaiting lane"))
            or (work.stage == "ended" and work.trained.deferred and work.position not in dict(self.sweeps))
            for work in state.subsets.values()
        ):
            running = [lane.running.works[0].is_second_sweep for lane in self.lanes.values() if lane.running]
            rivals = sum(lane.owner == "rival" for lane in self.lanes.values())
            self.seconds["left"] += passed * (LANES_ON_A_NODE * len(self.nodes) - rivals - running.count(False))
            self.seconds["sweeping"] += passed * running.count(True)

    def _execute(self, command):
        match command:
            case m.LookUp(work):
                position = work.position
                self._later(0.05, lambda: self._found(work) if position in self.pulled else m.NotAtHand(position))
            case m.PullRows(work):
                seconds = 16 * self.members[work.position].size * self.luck.factor(0.5, "pull", work.position)
                is_slow = random.Random(f"{self.luck.seed} slow {work.position}").random() < self.luck.slow_pulls
                self._later(seconds * (40 if is_slow else 1), lambda: self._found(work))
            case m.Publish(work):
                self._later(0.2, lambda: self._publish(work))
            case m.WriteForecast(work, rows):
                self._later(2.5, lambda: self._write(work.position, rows.model))
            case m.ClaimLanes(request):
                self._later(0.05, lambda: m.Granted(self._grant(request)))
            case m.OpenLane(permit):
                self.lanes[permit.id] = Lane(permit.shape, permit.node, self.id)
                self._later(0.1, lambda: m.LanePlaced(permit.id, permit.node))
                self._later(LANE_START, lambda: self._ready(command))
            case m.RunBlock(name, [work]):
                self._begin_visit(command, name, work)
            case m.ReleaseLane(name):
                if (lane := self.lanes.pop(name, None)) and lane.running:
                    self._later(0.1, lambda: m.CommandFailed(lane.running, CancelledError()))
                self._later(0.5, lambda: m.LaneReleased(name))

    def _found(self, work):
        position, member = work.position, self.members[work.position]
        self.pulled.add(position)
        outcome, size, parts = member.outcome, int(member.size * 10**8), {"rows": str(self.number)}
        file = Blob(path="", size=size, checksum=f"{position} {self.number}")
        rows = ChosenRows(Snapshot(digest=file.checksum, rows=1, memory=size, file=file), START)
        stored = StoredSubset(member.subset.id, rows, parts, self._attempts(position, "sweep"), outcome)
        if (winner := stored.winner) and winner.parts == parts:
            stored = replace(stored, known=winner, basis=winner.basis)
        elif winner:
            stored = replace(stored, basis=winner.basis, refit=self._attempts(position, "refit"))
        return m.Found(
            position, stored if work.trains else None, ToForecast(rows, stored.serving and stored.serving.model)
        )

    def _attempts(self, position, task):
        folder = f"{position}/{self.number}/{task}"
        return Attempts(folder, int(folder in self.trials), self.results.get(folder))

    def _publish(self, work):
        member, finish = self.members[work.position], work.finish
        if finish:
            facts = {"verdict": finish.verdict, "deferred": finish.deferred, "date": self.policy.date}
            update = SubsetUpdate(member.subset, finish.status, self.id, finish.winner, finish.failure, **facts)
            member.outcome = after_update(member.outcome, update, self.now)
        return m.Published(work.position, member.outcome)

    def _write(self, position, model):
        self.written.setdefault(position, []).append((self.now, model))
        return m.ForecastWritten(position)

    def _ready(self, command):
        if command.permit.id not in self.lanes:
            return m.CommandFailed(command, LaneLostError("its node died"))
        return m.LaneReady(command.permit.id)

    # A visit is played as a generator, which yields the seconds that each of its steps takes.

    def _begin_visit(self, command, name, work):
        if (lane := self.lanes.get(name)) is None:
            self._later(1, lambda: _lost(command))
            return
        lane.running, result = command, VisitResult()
        steps = self._visit(work, result)

        def go_on():
            if name not in self.lanes:
                return None
            if (following := next(steps, None)) is None:
                lane.running = None
                return m.BlockEnded(name, BlockResult({work.position: result}))
            task, seconds = following
            result.steps[task] = result.steps.get(task, 0) + seconds
            return self._later(seconds, go_on)

        self._later(0.05, go_on)

    def _visit(self, work, result):
        position, size, training = work.position, self.members[work.position].size, work.training
        model, until = work.to_forecast.serving, work.until or float("inf")
        if work.is_second_sweep:
            self.sweeps.append((position, self.now))
        while training and isinstance(ending := training.next(self.policy), Run):
            if self.now >= until:
                result.is_out_of_time = True
                if training.defers:
                    break
                training = replace(training, defers=True)
                continue
            if "staging" not in result.steps:
                yield "staging", 12 * size
            if value := (yield from self._train(position, ending, until)):
                result.tasks.append((ending, value))
                training = training.after(ending, value)
        if training and isinstance(ending, Finish):
            model = ending.winner
        elif training and not isinstance(ending, Run):
            return
        if model and not (work.first_pass and work.first_pass.model == model.id):
            yield "forecast", 16 * size * self.luck.factor(0.3, "forecast", position)
            result.forecast = Forecasted(model.id, model.code, ForecastRows(model.id, 1, b""))

    def _train(self, position, run, until):
        trials, wanted = self.trials.setdefault(run.folder, []), self.policy.trials if run.task == "sweep" else 1
        while len(trials) < wanted and self.now < until and not (run.is_one_trial and trials):
            # A sweep's trials differ by their configs, far more than one config's differ from night to night.
            spread, began = 0.8 if run.task == "sweep" and trials else 0.25, self.now
            seconds = 120 * self.members[position].size * self.luck.factor(spread, "trial", position, len(trials))
            if began + seconds > until:
                yield run.task, until - began + HOST_START
                break
            yield run.task, seconds
            score = (3 if position in self.luck.worse and run.task == "refit" else 1) - 0.001 * len(trials)
            facts = {"point": {}, "origin": "", "config": {}, "reports": 1, "node": "", "peak_memory": GB // 4}
            checkpoint = Checkpoint(folder=run.attempt, files={})
            times = {"batch": self.id, "started": began, "ended": self.now}
            trials.append(Trial(number=len(trials), checkpoint=checkpoint, score=score, **facts, **times))
        if not trials:
            return None
        ending = "trials" if len(trials) == wanted else "deadline"
        facts = {"patience": None, "batch": self.id, "time": self.now, "run_date": self.day}
        self.results[run.folder] = AttemptResult(trials=list(trials), ending=ending, **facts)
        return self.results[run.folder]

    # The cluster

    def _grant(self, request):
        held = tuple(replace(lane, node=self._node_of(lane), node_type=self.kind) for lane in request.held)
        request, (earlier, at) = replace(request, held=held), self.queue.get(request.batch, (None, 0))
        queued = earlier.later(request, self.now - at) if earlier else QueuedRequest(request, newcomer=True)
        others = [each for name, (each, _) in self.queue.items() if name != request.batch]
        grant = decide(request.batch, [queued, *others], list(self.nodes.values()), self._ids)
        self.queue[request.batch] = queued.after(grant), self.now
        return grant

    def _node_of(self, lane):
        return self.lanes[lane.id].node if lane.id in self.lanes else lane.node

    def _rival_asks(self, idle=None, *, again=True):
        """The second batch has sweeps of a few minutes for every lane that it can get."""
        own = {name: lane for name, lane in self.lanes.items() if lane.owner == "rival"}
        held = tuple(HeldLane(name, lane.shape, lane.node, name != idle) for name, lane in own.items())
        shape = lane_for(self.policy.resources, (self.kind,), data_bytes=0)
        grant = self._grant(LaneRequest("rival", 0, None, None, (self.kind,), held, ((shape, 20),)))
        self.lanes |= {permit.id: Lane(permit.shape, permit.node, "rival") for permit in grant.open}
        for name in grant.give_back:
            self.lanes.pop(name, None)
        for name in (*(permit.id for permit in grant.open), idle):
            if name in self.lanes:
                seconds = 400 * self.luck.factor(0.5, "rival", name)
                self._later(seconds, lambda name=name: self._rival_asks(name, again=False))
        if again:
            self._later(3 * TICK_SECONDS, self._rival_asks)

    def _lose_a_node(self):
        node = self.nodes.pop(next(iter(self.nodes)), None) if len(self.nodes) > 1 else None
        for name in [name for name, lane in self.lanes.items() if node and lane.node == node.id]:
            if running := self.lanes.pop(name).running:
                self._later(1, lambda running=running: _lost(running))
        if node:
            self._later(NEW_NODE_SECONDS, self._add_node)

    def _add_node(self):
        name = f"node-{next(self._order)}"
        self.nodes[name] = Node(name, Amount(LANES_ON_A_NODE, 0, 64 * GB), self.kind.name)

    def _tick(self):
        self._later(TICK_SECONDS, self._tick)
        return m.Tick()

    def _later(self, seconds, happen):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), happen))


def _lost(command):
    fault = InfrastructureFault.of("Lane lost", "its node died")
    visits = {work.position: VisitResult(faults=[fault]) for work in command.works}
    return m.BlockEnded(command.lane, BlockResult(visits, runner_spent=True))


def members_of(sizes):
    return [Member(Subset({"n": position}), size) for position, size in enumerate(sizes)]


@dataclass
class Tally:
    """What many nights have shown."""

    nights: Counter = field(default_factory=Counter)
    seconds: Counter = field(default_factory=Counter)
    waits: list = field(default_factory=list)
    """For each sweep that was put off, the nights until it got a lane. Those that still wait at the end count too."""
    missed: list = field(default_factory=list)
    shares: list = field(default_factory=list)
    """For each night on which sweeps waited for long, their share of the lane time that was left."""

    @property
    def share(self):
        return self.seconds["sweeping"] / self.seconds["left"]


def play(seed, nights, tally):
    """Play one fleet's nights, from its first. A fifth of its subsets join later."""
    draw = random.Random(seed)
    members, nodes = (
        members_of(draw.lognormvariate(0, 0.6) for _ in range(draw.randint(10, 24))),
        draw.choice([1, 2, 3]),
    )
    for member in members[-len(members) // 5 :]:
        member.joins = draw.randrange(nights)
    members.sort(key=lambda member: member.joins)
    timings, waiting = Timings(), Counter()
    for number in range(nights):
        present = [member for member in members if member.joins <= number]
        usual = 160 * len(present) / (LANES_ON_A_NODE * nodes)
        luck = Luck(
            f"{seed} {number}",
            slow_pulls=draw.choice([0, 0, 0.1]),
            losses=tuple(draw.uniform(0, 3 * usual) for _ in range(draw.choice([0, 0, 1, 2]))),
            rival=draw.choice([None, None, draw.uniform(0, usual)]),
            worse=frozenset(position for position in range(len(present)) if draw.random() < 0.03),
        )
        needed = _without_sweeps(present, number, luck, nodes)
        slack = draw.choice([draw.uniform(0.5, 1.1), 1 / 0.9, draw.uniform(1 / 0.9, 2), *[draw.uniform(2, 6)] * 2])
        night = Night(present, number, luck, nodes=nodes, deadline=needed * slack, timings=timings).run()
        timings = metering.timings_after(night.state, night.batch) or timings
        _count(night, tally, fits=slack >= 1 / 0.9)
        for position, member in enumerate(present):
            if position in dict(night.sweeps) and waiting[position]:
                tally.waits.append(waiting.pop(position))
            elif member.outcome and member.outcome.deferred and position not in dict(night.sweeps):
                waiting[position] += 1
    tally.waits += waiting.values()
    return tally


def _without_sweeps(members, number, luck, nodes):
    """Give the seconds of a batch without a deadline, in which a new subset gets one trial and no other is swept."""
    copies = [
        replace(each, outcome=each.outcome and each.outcome.model_copy(update={"deferred": None})) for each in members
    ]
    for each in copies:
        if winner := each.outcome and each.outcome.winner:
            whole = winner.model_copy(update={"basis": winner.basis.model_copy(update={"ending": "trials"})})
            each.outcome = each.outcome.model_copy(update={"winner": whole})
    return Night(copies, number, luck, nodes=nodes, trials=1, retune="never", retune_if_worse=None).run().took


def _count(night, tally, *, fits):
    batch, served = (
        night.batch,
        {position for position, writes in night.written.items() if writes[0][0] <= night.deadline},
    )
    assert batch.error is None
    for position, subset in enumerate(batch.subsets):
        assert (subset.forecast.state == "done") == (position in night.written) != subset.forecast.has_failed
        assert position not in night.written or subset.forecast.model == night.written[position][-1][1]
    is_whole = len(served) == len(batch.subsets)
    tally.nights.update(
        {
            "all": 1,
            "late": batch.ended > night.deadline,
            "fit": fits,
            "fit, with a refit skipped": fits and any(each.state == "not_run" for each in batch.subsets),
            "fit, with a warning": fits and night.warned_at_start,
            "did not fit, with every forecast": not fits and is_whole,
            "did not fit, with a warning at the start": not fits and night.warned_at_start,
            "with sweeps deferred": batch.deferred > 0,
        }
    )
    tally.missed += [night.luck.seed] * (fits and not is_whole)
    tally.seconds += night.seconds
    if night.seconds["left"] > 0.25 * LANES_ON_A_NODE * night.kind.maximum * (night.deadline - START):
        tally.shares.append(night.seconds["sweeping"] / night.seconds["left"])
