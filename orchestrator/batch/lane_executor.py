"""Carries out the commands that need Ray, each on a thread of its own."""

import threading
import time
from collections.abc import Callable

from sweepfleet.base.units import parse_duration
from sweepfleet.orchestrator.batch import messages as m
from sweepfleet.orchestrator.batch.history import SweepHistory
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.batch.sweep_store import SweepStore
from sweepfleet.orchestrator.batch.work import Work
from sweepfleet.orchestrator.capacity import DispatcherClient
from sweepfleet.orchestrator.cluster.connection import Cluster
from sweepfleet.orchestrator.fleet.definition import prepare_limit
from sweepfleet.orchestrator.lanes import shipping
from sweepfleet.orchestrator.lanes.faults import InfrastructureFault
from sweepfleet.orchestrator.lanes.lane import Lane, LaneLostError
from sweepfleet.orchestrator.lanes.messages import LaneConfig, StoredRows, SweepSettings, TaskResult
from sweepfleet.orchestrator.lanes.sweep import SweepTask
from sweepfleet.orchestrator.records.attempts import Attempt
from sweepfleet.orchestrator.records.models import Opening


def lane_config(spec: BatchSpec, batch: str, *, same_machine: bool) -> LaneConfig:
    fleet, project = spec.fleet, spec.project
    tuning = {name: getattr(fleet, name) for name in ("search", "scheduler", "stop", "callbacks")} | {
        "space": spec.space
    }
    return LaneConfig(
        batch=batch,
        store=spec.store,
        node_dir=spec.settings.cluster.node_dir,
        node_cache=spec.settings.limits.node_cache,
        runtime_env=spec.settings.cluster.runtime_env,
        code=shipping.Code.of(project, spec.identity.sources, same_machine=same_machine),
        for_driver=shipping.dump(tuning, project, "The space, the searcher, the scheduler or a callback"),
        for_hosts=shipping.dump({"train": fleet.train, "prepare": fleet.prepare}, project, "`train` or `prepare`"),
        prepare_timeout=prepare_limit(fleet),
        forced_by=batch if spec.request.force else None,
    )


class LaneExecutor:
    def __init__(
        self, config: LaneConfig, cluster: Cluster, sweeps: SweepStore, history: SweepHistory, tell: m.Listener
    ) -> None:
        self._config, self._cluster, self._sweeps, self._spec = config, cluster, sweeps, sweeps.spec
        self._history, self._tell = history, tell
        self._dispatcher: DispatcherClient | None = None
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
            self._dispatcher = DispatcherClient()
        return m.Granted(self._dispatcher.restate(command.request))

    def _open(self, name: str, lane: Lane) -> m.Event:
        self._tell(m.LanePlaced(name, node := lane.place()))
        self._cluster.check_nodes(node)
        return m.LaneReady(name, tuple(lane.start(self._config)))

    def _release(self, name: str, lane: Lane) -> m.Event:
        lane.close()
        return m.LaneReleased(name)

    def _run(self, command: m.StartTask, lane: Lane) -> m.Event:
        work = command.work
        lease = self._sweeps.lease(work.subset, work.sweep.rows)
        try:
            # The decision to run stands only if no other batch has touched the sweep since.
            if not lease.try_acquire() or self._sweeps.read(work.subset, work.sweep.rows, holding=True) != work.sweep:
                return m.TaskEnded(command.lane, work.position, TaskResult(), work.scored)
            if command.prefetch:
                lane.prefetch(self._rows(command.prefetch))
            task = self._sweep_task(command)
            try:
                result = lane.run(task, lambda trials: self._tell(m.TaskProgressed(work.position, trials)))
            except LaneLostError as error:
                fault = InfrastructureFault.of("Lane lost", "its driver or its node died", str(error))
                result = TaskResult(faults=[fault], driver_spent=True)
        finally:
            lease.release()
        if result.value:
            self._history.add(work.subset, result.value)
        trials = result.value.trials if result.value else task.attempt.trials()
        return m.TaskEnded(command.lane, work.position, result, sum(trial.score is not None for trial in trials))

    def _sweep_task(self, command: m.StartTask) -> SweepTask:
        """Pin the subset to its rows, and open its attempt."""
        spec, fleet, work = self._spec, self._spec.fleet, command.work
        subset, rows, attempt = work.subset, work.sweep.rows, Attempt(spec.store, work.attempt_folder)
        spec.records.pin(self._sweeps.pin_key(subset), rows.snapshot, rows.as_of)
        opening = attempt.opening() or attempt.open(
            Opening(
                subset=subset.json,
                metric=fleet.metric,
                mode=fleet.mode,
                parts=spec.identity.parts_for(rows.snapshot.digest),
                space=spec.space.describe(),
                starts=self._history.starts(subset),
                batch=self._config.batch,
                time=time.time(),
            )
        )
        timeout = None if fleet.trial_timeout is None else parse_duration(fleet.trial_timeout, "trial_timeout")
        every = parse_duration(fleet.checkpoint_every, "checkpoint_every")
        settings = SweepSettings(fleet.name, fleet.metric, fleet.mode, fleet.trials, fleet.patience, timeout, every)
        seed = spec.seed(subset)
        return SweepTask(self._rows(work), attempt, command.can_grow, subset.label, settings, opening.starts, seed)

    def _rows(self, work: Work) -> StoredRows:
        snapshot = work.sweep.rows.snapshot
        prepared = self._spec.identity.prepared_key(work.subset.id, snapshot.digest)
        return StoredRows(work.subset.values, snapshot, prepared if self._spec.fleet.prepare else None)
