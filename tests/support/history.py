"""Writes a fleet's records as batches would, without running any."""

import math
import random
import tempfile
import time
from pathlib import Path
from unittest import mock

from sweepfleet.base.processes import Process
from sweepfleet.base.values import key_of
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.journal.batches import BatchState, ForecastState, LaneState, Span, SubsetState
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.models import (
    AttemptResult,
    AttemptStart,
    Failure,
    Skipped,
    Trial,
    WinnerRecord,
    best_trial,
    commonest_error,
)
from sweepfleet.orchestrator.journal.outcomes import SubsetUpdate, unasked, verdict_on

SPACE = {
    "dropout": {"kind": "float", "low": 0.0, "high": 0.5, "log": False, "step": None},
    "layers": {"kind": "int", "low": 1, "high": 5, "log": False, "step": 1},
    "lr": {"kind": "float", "low": 1e-4, "high": 0.1, "log": True, "step": None},
    "optimizer": {"kind": "choice", "values": ["adam", "sgd", "lion"]},
    "epochs": {"kind": "constant", "value": 6},
}
ELSEWHERE = Process(machine="another machine", pid=1, born=0)


class History:
    def __init__(self, store, name="demand"):
        self.records = FleetRecords(Store(str(store)), name)
        self.records.store.initialise()
        self._batches = 0

    def batch(self, *, ago=0, metric="loss", mode="min", space=SPACE, process=ELSEWHERE, **more):
        """Begin a batch, so many seconds ago. Begin them oldest first. `more` may have `to`, `trains` and `params`."""
        self._batches += 1
        state = BatchState(
            id=f"batch-{self._batches:04}",
            fleet=self.records.fleet,
            metric=metric,
            mode=mode,
            trials=12,
            process=process,
            started=time.time() - ago,
            updated=0,
            **more,
        )
        return PlayedBatch(self.records, state, space)


class PlayedBatch:
    """A subset is a dict, or the name of a region. Lane n is on node n // 4, and is ready ten seconds in."""

    def __init__(self, records, state, space):
        self.id = state.id
        self._records, self._state, self._space = records, state, space
        self._subsets, self._spans, self._positions = [], {}, {}

    def done(
        self, subset, scores=(3.0, 1.0, 2.0), *, configs=None, model=None, lane=0, seconds=60, pulled=True, held=None
    ):
        """A score of None is a failed trial. `model` maps the names of the winner's files to their bytes.

        `held` holds the winner back: it has the scores that `evaluate` gave to it and to the serving model.
        """
        subset, state = _subset(subset), self._state
        attempt, trials, made = self._sweep(subset, scores, configs, lane, seconds)
        ended = self._spans[lane][-1].ended
        best = best_trial(trials, state.mode)
        winner = WinnerRecord(
            config=best.config,
            score=best.score,
            trial=best.number,
            checkpoint=model and _checkpoint(attempt, model),
            attempt=attempt.folder,
            trials=len(trials),
            failed_trials=sum(score is None for score in scores),
            trial_error=error.summary if (error := commonest_error(trials)) else None,
            params={},
            code=key_of("code"),
            time=ended,
            rows=int(seconds * 317),
            data_bytes=10**6,
            peak_memory=10**9,
            trial_seconds=0.8 * seconds,
            **made,
        )
        last = self._records.latest(subset.id)
        verdict = unasked(last and last.serving, winner)
        if held:
            verdict = verdict_on(winner, last.serving, False, "it is over 10% worse on the same rows")
            verdict = verdict.model_copy(update={"score": held[0], "rival_score": held[1], "evaluated": True})
        self._publish(subset, "done", ended, winner=winner, verdict=verdict)
        serving = {"serving": winner.id if verdict.serves else verdict.rival, "promoted": verdict.serves}
        facts = {"trials": len(trials), "score": best.score, "model": winner.id, "verdict": verdict, **serving}
        return self.lists(subset, "done", pulled=pulled, **facts)

    def failed(self, subset, message="no good", *, kind="ValueError", lane=0, seconds=20, configs=None):
        """With `configs`, a trial of each has failed. Otherwise the sweep never began."""
        subset = _subset(subset)
        traceback = f'Traceback (most recent call last):\n  File "fleet.py", line 31, in <module>\n{kind}: {message}'
        log = self._attempt(subset).save_log("trial-0", f"of {subset.label}".encode())
        error = Failure.of(kind, message, traceback).with_log(log)
        if configs:
            attempt, *_ = self._sweep(subset, [None] * len(configs), configs, lane, seconds)
            error = error.model_copy(update={"attempt": attempt.folder})
        else:
            self.stay(lane, seconds)
        self._publish(subset, "failed", self._spans[lane][-1].ended, error=error)
        return self.lists(subset, "failed", error=error, pulled=True)

    def forecast(self, subset, state="done", *, rows=7, error=None, lane=0, seconds=2):
        """End a subset's forecast, which is from its serving model. A batch that trains must have listed it."""
        subset = _subset(subset)
        if not self._state.trains:
            self.lists(subset, {"fallback": "done", "no_model": "failed"}.get(state, state))
        position, model = self._positions[subset.id], self._records.serving_model(subset.id)
        if state in ("done", "fallback", "failed"):
            self.stay(lane, seconds, task="forecast", position=position)
        if error:
            log = Attempt(self._records.store, f"{self._records.folder}/forecasts/{subset.id}").save_log(
                "predict", b"oops"
            )
            error = Failure.of("KeyError", error, f"Traceback (most recent call last):\nKeyError: {error}", log=log)
        made = ForecastState(
            state=state, rows=rows * (state in ("done", "fallback")), model=model and model.id, error=error
        )
        self._subsets[position] = self._subsets[position].model_copy(update={"forecast": made})
        return self

    def empty(self, subset):
        self._publish(_subset(subset), "empty", self._state.started + 1)
        return self.lists(subset, "empty", pulled=True)

    def skipped(self, subset, reason):
        self._publish(_subset(subset), "skipped", self._state.started + 1, skipped=Skipped(reason=reason, parts={}))
        return self.lists(subset, "skipped", reason=reason, pulled=True)

    def unchanged(self, subset):
        winner = self._records.latest(_subset(subset).id).winner
        self._publish(_subset(subset), "done", self._state.started + 1, winner=winner)
        return self.lists(subset, "unchanged", trials=winner.trials, score=winner.score)

    def running(self, subset, *, trials=0, lane=0):
        self.stay(lane, None)
        return self.lists(subset, "running", trials=trials)

    def lists(self, subset, state, *, pulled=False, **fields):
        entry = SubsetState(subset=_subset(subset).json, state=state, pulled=pulled, pull_seconds=2 * pulled, **fields)
        self._positions[_subset(subset).id] = len(self._subsets)
        self._subsets.append(entry)
        return self

    def stay(self, lane, seconds, *, lost=False, task="sweep", position=None):
        """Put the next subset on a lane. A twentieth of its stay is staging, and four fifths are trials."""
        spans = self._spans.setdefault(lane, [])
        started = spans[-1].ended if spans else self._state.started + 10
        times = {} if lost or not seconds else {"staging_seconds": 0.05 * seconds, "trial_seconds": 0.8 * seconds}
        if task not in ("sweep", "refit", "final fit"):
            times.pop("trial_seconds", None)
        position = len(self._subsets) if position is None else position
        spans.append(Span(subset=position, started=started, ended=seconds and started + seconds, task=task, **times))
        return started, spans[-1].ended

    def save(self, *, silent_for=0, **fields):
        """Save it as a batch that has not ended."""
        started, closed = self._state.started, fields.get("ended")
        lanes = tuple(
            LaneState(
                id=f"lane-{lane}",
                hosts=1,
                node=_node(lane),
                opened=started,
                placed=started,
                ready=started + 10,
                closed=closed,
                spans=tuple(spans),
            )
            for lane, spans in sorted(self._spans.items())
        )
        fields = {"subsets": tuple(self._subsets), "lanes": lanes, "updated": time.time() - silent_for, **fields}
        self._records.save_batch(self._state.model_copy(update=fields))
        return self

    def end(self, **fields):
        """End it ten seconds after its last sweep."""
        ended = 10 + max((spans[-1].ended for spans in self._spans.values()), default=self._state.started)
        return self.save(ended=ended, updated=ended, **fields)

    def _sweep(self, subset, scores, configs, lane, seconds):
        state, attempt = self._state, self._attempt(subset)
        started, ended = self.stay(lane, seconds)
        parts = {"rows": key_of(subset.id, self.id), "space": key_of(self._space)}
        made = {"metric": state.metric, "mode": state.mode, "parts": parts, "batch": self.id}
        attempt.open(AttemptStart(subset=subset.json, space=self._space, starts=[], time=started, **made))
        configs = configs or [{"lr": 0.001 * (number + 1), "epochs": 6} for number in range(len(scores))]
        each = 0.8 * seconds / len(scores)
        trials = [
            Trial(
                number=number,
                point=config,
                origin="sobol" if number < 5 else "ax",
                config=config,
                score=score,
                reports=6,
                error=Failure.of("RuntimeError", "the loss is <nan>") if score is None else None,
                batch=self.id,
                node=_node(lane),
                started=started + number * each,
                ended=started + (number + 1) * each,
                peak_memory=10**9,
            )
            for number, (score, config) in enumerate(zip(scores, configs, strict=True))
        ]
        attempt.finish(AttemptResult(trials=trials, ending="trials", patience=None, batch=self.id, time=ended))
        return attempt, trials, made

    def _attempt(self, subset):
        return Attempt(self._records.store, f"{self._records.sweep_folder(subset.id, key_of(self.id))}/1")

    def _publish(self, subset, status, at, **outcome):
        with mock.patch("sweepfleet.orchestrator.journal.fleet_records.time", mock.Mock(time=lambda: at)):
            publish(self._records, subset, status, self.id, **outcome)


def publish(records, subset, status, batch, winner=None, verdict=None, **more):
    """As a batch does under promote="always", unless a verdict is given."""
    last = records.latest(subset.id)
    verdict = verdict or (winner and unasked(last and last.serving, winner))
    return records.publish(SubsetUpdate(subset, status, batch, winner, verdict=verdict, **more))


def large_fleet(store, subsets=1000, trials=20, lanes=24):
    """Two nights of a fleet. In the second, most are trained again, a few fail or are held back, and all predict."""
    history, noise = History(store), random.Random(0)
    keys = [{"region": ("amer", "apac", "emea")[number % 3], "store": number} for number in range(subsets)]
    for night, days in enumerate((2, 1)):
        batch, busy = history.batch(ago=days * 86400, to="s3://lake/forecasts" if night else None), [0.0] * lanes
        for key in keys:
            lane, seconds, luck = busy.index(min(busy)), noise.lognormvariate(4.5, 0.6), noise.random()
            if night and luck < 0.1:
                batch.unchanged(key)
                continue
            if night and luck < 0.12:
                batch.failed(key, f"store {key['store']} has too few rows to split", lane=lane, seconds=seconds)
            elif night and luck < 0.125:
                configs = [_drawn(noise) for _ in range(trials)]
                batch.failed(
                    key, "CUDA out of memory", kind="OutOfMemoryError", lane=lane, seconds=seconds, configs=configs
                )
            else:
                configs = [_drawn(noise) for _ in range(trials)]
                scores = [(1 + key["store"] % 7) * (_loss(each) + noise.gauss(0, 0.02)) for each in configs]
                held = (min(scores), min(scores) / noise.uniform(1.1, 1.6)) if night and luck > 0.97 else None
                pulled = not night or luck < 0.7
                batch.done(key, scores, configs=configs, lane=lane, seconds=seconds, pulled=pulled, held=held)
            busy[lane] += seconds
        for number, key in enumerate(keys * night):
            error = "'price'" if noise.random() < 0.003 else None
            batch.forecast(key, "failed" if error else "done", rows=28, error=error, lane=number % lanes)
        batch.end()
    return history


def _drawn(noise):
    return {
        "dropout": noise.uniform(0, 0.5),
        "layers": noise.randint(1, 5),
        "lr": 10 ** noise.uniform(-4, -1),
        "optimizer": noise.choice(SPACE["optimizer"]["values"]),
        "epochs": 6,
    }


def _loss(config):
    """Best at the top of the range of lr."""
    misses = (config["dropout"] - 0.2) ** 2 + 0.01 * (config["layers"] - 3) ** 2 + 0.03 * (config["optimizer"] == "sgd")
    return 1 + misses - 0.2 * math.log10(config["lr"] * 10)


def _subset(given):
    return given if isinstance(given, Subset) else Subset(given if isinstance(given, dict) else {"region": given})


def _node(lane):
    return key_of(lane // 4)


def _checkpoint(attempt, files):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        return attempt.save_checkpoint(Path(folder))
