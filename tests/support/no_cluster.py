"""Runs whole batches with no cluster: a lane is a thread, and its host is this process.

All else is the product's own: the commands, the loop, the source, the store, the visits of a block and the target.
"""

import importlib
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from ray import tune

from sweepfleet.base.errors import CancelledError
from sweepfleet.base.values import to_json
from sweepfleet.cache.data import Data
from sweepfleet.cache.node_cache import NodeCache
from sweepfleet.cache.store import StoreError
from sweepfleet.orchestrator.batch import batch
from sweepfleet.orchestrator.batch.executors import lane_executor
from sweepfleet.orchestrator.capacity import Amount
from sweepfleet.orchestrator.capacity.admission import decide
from sweepfleet.orchestrator.capacity.requests import Node, QueuedRequest
from sweepfleet.orchestrator.journal.models import AttemptResult, AttemptStart, Trial, best_trial
from sweepfleet.orchestrator.lanes.block import Block
from sweepfleet.orchestrator.lanes.faults import classify
from sweepfleet.orchestrator.lanes.messages import BlockResult
from sweepfleet.orchestrator.lanes.packed import BlockFiles
from sweepfleet.orchestrator.lanes.tasks import TaskContext
from tests.capacity.helpers import GB, kind

visit = importlib.import_module("sweepfleet.orchestrator.lanes.visit")

_NODE = kind(2, memory=64 * GB, maximum=1)
_this_thread = threading.local()


@contextmanager
def no_cluster():
    """Gives the list of the trials that are run from now on, each as (subset, task, warm start's origin)."""
    trials, functions = [], {}

    def lane_config(spec, *more, **named):
        functions[(config := real_config(spec, *more, **named)).batch] = {**vars(spec.fleet), "space": spec.space}
        return config

    real_config = batch.lane_config
    with (
        mock.patch.multiple(batch, Cluster=_Cluster, lane_config=lane_config, importing_early=_no_imports),
        mock.patch.multiple(lane_executor, Lane=lambda permit: _Lane(functions), LocalDispatcher=_Dispatcher),
        mock.patch.multiple(visit, train=lambda *task: _train(*task, trials), captured=lambda log: ExitStack()),
        mock.patch.object(tune, "report", lambda *given, **named: _this_thread.report(*given, **named)),
    ):
        yield trials


def _no_imports(config, spec, shape):
    return nullcontext(config)


class _Cluster(ExitStack):
    is_embedded = True

    def __init__(self, settings, witness, cancel):
        super().__init__()
        self.at_source, self.node_types = lambda work: work(cancel), lambda: (_NODE,)

    def __getattr__(self, name):
        return lambda *_, **__: None


class _Dispatcher:
    def restate(self, request):
        held = tuple(replace(lane, node="node", node_type=_NODE) for lane in request.held)
        nodes, names = [Node("node", Amount(2, 0, 64 * GB), _NODE.name)], iter(lambda: uuid.uuid4().hex, None)
        return decide(request.batch, [QueuedRequest(replace(request, held=held))], nodes, names)

    def leave(self):
        pass


class _Lane:
    def __init__(self, functions):
        self._functions, self._closed = functions, threading.Event()

    def place(self):
        return "node"

    def start(self, config):
        self._config, self._code = config, self._functions[config.batch]
        return []

    def run(self, visits, can_grow, on_trials, on_cut):
        config = self._config
        block = Block(visits, BlockFiles(config.store, config.models_folder, config.logs_folder))
        while wanted := block.next():
            with tempfile.TemporaryDirectory() as folder:
                lane = (config, None, "node", [self], SimpleNamespace(**self._code), Path(folder), self._closed, None)
                context = TaskContext(wanted, can_grow, block.files, NodeCache(Path(folder, "cache")), *lane)
                visit.visit(context)
            if self._closed.is_set():
                raise CancelledError
            block.add(wanted.position, context.result)
        return BlockResult(block.end())

    def call(self, name, function, folder, timeout):
        try:
            return function(self._code)
        except Exception as error:
            return classify(error)

    def prefetch(self, *_):
        pass

    def close(self):
        self._closed.set()


def _train(context, staged, stored, run, noted):
    """Stands in for a Tuner: it tries the starts that it is given, and then samples."""
    config, wanted, attempt, space = context.config, context.visit, context.attempt, context.tuning.space
    if run.model:
        staged = replace(staged, final=context.fetch(run.model, "held-out"))
    goal = {"subset": wanted.subset.json, "metric": config.policy.metric, "mode": config.policy.mode}
    when = {"batch": config.batch, "time": time.time()}
    attempt.open(AttemptStart(**goal, **when, parts=dict(stored.parts), space=config.space, starts=wanted.starts))
    basis = run.model.basis if run.model else stored.basis
    starts = [(each.point, each.origin) for each in wanted.starts] if run.task == "sweep" else [(basis.point, "")]
    writer, saved = attempt.writer(), attempt.keep_saved(staged.saved) if staged.saved else None
    why = "trials"
    for number in range(len(attempt.trials()), config.policy.trials if run.task == "sweep" else 1):
        if (run.is_one_trial and attempt.count_scored()) or (number and wanted.is_out_of_time()):
            why = "deadline"
            break
        if context.closed.is_set():
            return None
        point, origin = starts[number] if number < len(starts) else (space.sample(wanted.seed + number), "sampled")
        noted.append((wanted.subset.label, run.task, origin))
        found = _trial(context, space.config(point), Data(staged))
        if context.closed.is_set():
            return None
        facts = {"reports": 1, "node": "node", "started": 0, "ended": 0.1, "peak_memory": 1, "saved": saved}
        writer.record(
            Trial(number=number, point=point, origin=origin, config=point, batch=config.batch, **facts, **found)
        )
    trials = attempt.trials()
    best = best_trial(trials, config.policy.mode)
    trials = [each if each is best else each.model_copy(update={"checkpoint": None}) for each in trials]
    params = {name: to_json(value) for name, value in wanted.params.items()}
    ending = {"ending": why, "patience": None, "params": params, "run_date": config.sweep.run_date}
    return attempt.finish(AttemptResult(trials=trials, batch=config.batch, time=time.time(), **ending))


def _trial(context, config, data):
    found = {"score": None}

    def report(metrics, checkpoint=None):
        found["score"] = metrics[context.config.policy.metric]
        found["checkpoint"] = checkpoint and context.attempt.save_checkpoint(Path(checkpoint.path))

    _this_thread.report = report
    try:
        context.tuning.train(config, data)
    except StoreError:
        raise
    except Exception as error:
        return {"score": None, "error": classify(error)}
    return found
