"""Carries out the commands that need Ray, each on a thread of its own."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.batch.executors.lane_messages import prepared_key, visit_of
from sweepfleet.orchestrator.batch.executors.subset_reader import SubsetReader
from sweepfleet.orchestrator.batch.executors.warm_lanes import WarmLanes
from sweepfleet.orchestrator.batch.executors.warm_starts import WarmStarts
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.capacity import DispatcherClient, DispatcherLine, LanePermit, LocalDispatcher
from sweepfleet.orchestrator.capacity.reservation import remove_groups_of_killed_trials
from sweepfleet.orchestrator.cluster.connection import Cluster
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.journal.models import AttemptResult, StoredProposal
from sweepfleet.orchestrator.lanes.faults import InfrastructureFault
from sweepfleet.orchestrator.lanes.lane import Lane, LaneLostError
from sweepfleet.orchestrator.lanes.messages import BlockResult, LaneConfig, Visit, VisitResult
from sweepfleet.orchestrator.policy.stored import StoredSubset
from sweepfleet.orchestrator.policy.training import Run

# A smaller file is copied sooner than the runner can be asked to copy it.
_WORTH_PREFETCHING = 256 * 2**10


class LaneExecutor:
    def __init__(
        self,
        config: LaneConfig,
        cluster: Cluster,
        reader: SubsetReader,
        tell: m.Listener,
        warm: WarmLanes | None = None,
    ) -> None:
        self._config, self._cluster, self._reader, self._spec = config, cluster, reader, reader.spec
        self._warm_starts, self._tell = WarmStarts(reader), tell
        self._dispatcher: DispatcherLine | None = None
        self._lanes: dict[str, Lane] = {}
        # With `warm`, a lane that is idle and sound is handed on, in place of being closed.
        self._warm, self._permits, self._sound = warm, dict[str, LanePermit](), set[str]()
        self._threads: list[threading.Thread] = []

    def execute(self, command: m.LaneCommand) -> None:
        match command:
            case m.ClaimLanes():
                self._spawn(command, lambda: self._claim(command))
            case m.OpenLane(permit):
                lane = self._lanes[permit.id] = (self._warm.take(permit) if self._warm else None) or Lane(permit)
                self._permits[permit.id] = permit
                self._spawn(command, lambda: self._open(permit.id, lane))
            case m.RunBlock(name):
                lane = self._lanes[name]
                self._sound.discard(name)
                self._spawn(command, lambda: self._noting_soundness(self._run(command, lane)))
            case m.ReleaseLane(name) if self._warm and name in self._sound:
                self._warm.keep(self._permits.pop(name), self._lanes.pop(name), self._config.batch)
                self._tell(m.LaneReleased(name))
            case m.ReleaseLane(name):
                lane = self._lanes.pop(name)
                self._spawn(command, lambda: self._release(name, lane))

    def get_ready(self) -> None:
        """New rows nearly always mean work, so Ray starts during the first pull."""

        def connect() -> None:
            # The first claim tries again, and says what is wrong.
            with suppress(SweepfleetError):
                self._cluster.connect()

        if not self._threads:
            self._start(connect)

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.close()
        for thread in self._threads:
            thread.join()
        if self._dispatcher:
            self._tidy_up()
            self._dispatcher.leave()

    def _tidy_up(self) -> None:
        if self._spec.policy.resources.workers_per_trial:
            remove_groups_of_killed_trials()

    def _spawn(self, command: m.LaneCommand, carry_out: Callable[[], m.Event]) -> None:
        self._start(lambda: self._tell(m.answer(command, carry_out)))

    def _start(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=work, daemon=True)
        self._threads = [*(each for each in self._threads if each.is_alive()), thread]
        thread.start()

    def _claim(self, command: m.ClaimLanes) -> m.Event:
        self._cluster.connect()
        self._tidy_up()
        if self._warm:
            grant = self._warm.restate(command.request, self._new_dispatcher)
            self._sound.difference_update(grant.give_back)
            return m.Granted(grant)
        self._dispatcher = self._dispatcher or self._new_dispatcher()
        return m.Granted(self._dispatcher.restate(command.request))

    def _new_dispatcher(self) -> DispatcherLine:
        if self._warm:
            self._cluster.stay_connected(self._warm.connection)
        return LocalDispatcher() if self._cluster.is_embedded else DispatcherClient()

    def _noting_soundness(self, ended: m.BlockEnded) -> m.Event:
        if not ended.result.runner_spent:
            self._sound.add(ended.lane)
        return ended

    def _open(self, name: str, lane: Lane) -> m.Event:
        node = lane.place()
        self._tell(m.LanePlaced(name, node, self._cluster.type_of(node)))
        self._cluster.check_nodes(node)
        warnings = lane.start(self._config)
        self._permits[name] = replace(self._permits[name], node=node)
        self._sound.add(name)
        return m.LaneReady(name, tuple(warnings))

    def _release(self, name: str, lane: Lane) -> m.Event:
        lane.close()
        return m.LaneReleased(name)

    def _run(self, command: m.RunBlock, lane: Lane) -> m.BlockEnded:
        work, reader = command.works[0], self._reader
        visits = [visit_of(self._spec, each) for each in command.works]
        if not (work.training and work.run) or work.training.is_packed(work.run):
            return m.BlockEnded(command.lane, self._result(visits, command, lane))
        stored = work.training.stored
        lease = reader.lease(stored)
        try:
            # The decision to run stands only if no other batch has touched the subset since.
            if not lease.try_acquire() or reader.read_again(work, work.rows, holding=True) != stored:
                return m.BlockEnded(command.lane, BlockResult({work.position: VisitResult()}))
            if work.task == "sweep":
                visits = [replace(visits[0], starts=self._begin_sweep(work.subset, work.run, stored, visits[0].seed))]
            result = self._result(visits, command, lane)
        finally:
            lease.release()
        if visit := result.visits.get(work.position):
            if result.runner_spent and visit.faults:
                visit.scored = Attempt(self._spec.store, work.run.attempt).count_scored()
            for run, value in visit.tasks:
                if run.task == "sweep" and not run.is_one_trial and isinstance(value, AttemptResult):
                    self._warm_starts.add(work.subset, value)
        return m.BlockEnded(command.lane, result)

    def _begin_sweep(self, subset: Subset, run: Run, stored: StoredSubset, seed: int) -> list[StoredProposal]:
        """Give its warm starts. One that a deadline has cut short gets new ones, since more has been learnt by now."""
        start, unfinished = Attempt(self._spec.store, run.attempt).start(), self._reader.unfinished
        if stored.sweep.result and stored.sweep.result.ending == "deadline":
            start = None
        starts = start.starts if start else self._warm_starts.starts(subset, seed, unfinished.attempts.get(subset.id))
        if not self._spec.request.no_promote:
            unfinished.begin(subset.id, run.attempt)
        return starts

    def _result(self, visits: Sequence[Visit], command: m.RunBlock, lane: Lane) -> BlockResult:
        left = [visit.position for visit in visits]

        def tell_trials(trials: int) -> None:
            if len(left) == 1:
                self._tell(m.TrialsFinished(left[0], trials))

        def tell_cut(result: BlockResult) -> None:
            left[:] = [position for position in left if position == result.going_on]
            self._tell(m.BlockEnded(command.lane, result))

        if (following := command.prefetch) and following.rows.snapshot.file.size > _WORTH_PREFETCHING:
            lane.prefetch(following.rows.snapshot, prepared_key(self._spec, following))
        try:
            return lane.run(visits, command.can_grow, tell_trials, tell_cut)
        except LaneLostError as error:
            fault = InfrastructureFault.of("Lane lost", "its runner or its node died", str(error))
            return BlockResult({position: VisitResult(faults=[fault]) for position in left}, runner_spent=True)
