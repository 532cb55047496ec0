"""Carries out the commands that need Ray, each on a thread of its own."""

import threading
from collections.abc import Callable
from functools import partial

from sweepfleet.orchestrator.batch import messages as m
from sweepfleet.orchestrator.batch.history import SweepHistory
from sweepfleet.orchestrator.batch.lane_tasks import evaluation_task, forecast_task, opened_task, stored_rows
from sweepfleet.orchestrator.batch.subset_reader import SubsetReader
from sweepfleet.orchestrator.capacity import DispatcherClient, DispatcherLine, LocalDispatcher
from sweepfleet.orchestrator.cluster.connection import Cluster
from sweepfleet.orchestrator.lanes.faults import InfrastructureFault
from sweepfleet.orchestrator.lanes.lane import Lane, LaneLostError
from sweepfleet.orchestrator.lanes.messages import LaneConfig, TaskResult
from sweepfleet.orchestrator.lanes.tasks import Task

# A smaller file is copied sooner than the driver can be asked to copy it.
_WORTH_PREFETCHING = 256 * 2**10


class LaneExecutor:
    def __init__(
        self, config: LaneConfig, cluster: Cluster, reader: SubsetReader, history: SweepHistory, tell: m.Listener
    ) -> None:
        self._config, self._cluster, self._reader, self._spec = config, cluster, reader, reader.spec
        self._history, self._tell = history, tell
        self._dispatcher: DispatcherLine | None = None
        self._lanes: dict[str, Lane] = {}
        self._threads: list[threading.Thread] = []

    def execute(self, command: m.LaneCommand) -> None:
        match command:
            case m.ClaimLanes():
                self._spawn(command, lambda: self._claim(command))
            case m.OpenLane(permit):
                lane = self._lanes[permit.id] = Lane(permit)
                self._spawn(command, lambda: self._open(permit.id, lane))
            case m.StartTask(name):
                lane = self._lanes[name]
                self._spawn(command, lambda: self._run(command, lane))
            case m.ReleaseLane(name):
                lane = self._lanes.pop(name)
                self._spawn(command, lambda: self._release(name, lane))

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.close()
        for thread in self._threads:
            thread.join()
        if self._dispatcher:
            self._dispatcher.leave()

    def _spawn(self, command: m.LaneCommand, carry_out: Callable[[], m.Event]) -> None:
        thread = threading.Thread(target=lambda: self._tell(m.answer(command, carry_out)), daemon=True)
        self._threads = [*(each for each in self._threads if each.is_alive()), thread]
        thread.start()

    def _claim(self, command: m.ClaimLanes) -> m.Event:
        if self._dispatcher is None:
            self._cluster.connect()
            self._dispatcher = LocalDispatcher() if self._cluster.is_embedded else DispatcherClient()
        return m.Granted(self._dispatcher.restate(command.request))

    def _open(self, name: str, lane: Lane) -> m.Event:
        self._tell(m.LanePlaced(name, node := lane.place()))
        self._cluster.check_nodes(node)
        return m.LaneReady(name, tuple(lane.start(self._config)))

    def _release(self, name: str, lane: Lane) -> m.Event:
        lane.close()
        return m.LaneReleased(name)

    def _run(self, command: m.StartTask, lane: Lane) -> m.Event:
        spec, reader, work, rows = self._spec, self._reader, command.work, command.work.rows
        ended = partial(m.TaskEnded, command.lane, work.position)
        if work.predicts:
            return ended(self._result(forecast_task(spec, work, command.can_grow), command, lane))
        lease, read = reader.lease(work.found), partial(reader.read, work.subset, rows, holding=True)
        try:
            # The decision to run stands only if no other batch has touched the subset since.
            if not lease.try_acquire() or read(among_worst=work.among_worst) != work.found:
                return ended(TaskResult(), work.scored)
            if work.task == "evaluate":
                return ended(self._result(evaluation_task(spec, work, command.can_grow), command, lane), work.scored)
            task = opened_task(spec, self._config.batch, self._history, work, command.can_grow)
            if task.settings.searches and not spec.request.no_promote:
                reader.unfinished.begin(work.subset.id, task.attempt.folder)
            if (result := self._result(task, command, lane)).value is None:
                return ended(result, task.attempt.count_scored())
            if task.settings.searches:
                self._history.add(work.subset, result.value)
            return ended(result, stored=read(among_worst=work.among_worst))
        finally:
            lease.release()

    def _result(self, task: Task, command: m.StartTask, lane: Lane) -> TaskResult:
        if command.prefetch and command.prefetch.rows.snapshot.file.size > _WORTH_PREFETCHING:
            lane.prefetch(stored_rows(self._spec, command.prefetch))
        try:
            return lane.run(task, lambda trials: self._tell(m.TaskProgressed(command.work.position, trials)))
        except LaneLostError as error:
            fault = InfrastructureFault.of("Lane lost", "its driver or its node died", str(error))
            return TaskResult(faults=[fault], driver_spent=True)
