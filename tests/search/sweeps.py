"""Runs sweeps as a lane does, without Tune."""

import json

from ray.tune.search import Searcher

from sweepfleet.orchestrator.search import Observation, SweepSearcher, warm_starts


def searcher(space, search="random", **settings):
    defaults = {
        "metric": "loss",
        "mode": "min",
        "seed": 0,
        "trials": 20,
        "patience": None,
        "starts": [],
        "finished": [],
        "unfinished": [],
    }
    return SweepSearcher(space, search=search, **defaults | settings)


def all_starts(space, siblings, **settings):
    defaults = {"search": "ax", "mode": "min", "trials": 20, "patience": None, "seed": 0, "own": None}
    return warm_starts(space, siblings=siblings, **defaults | settings)


def run(search, objective, limit=1000):
    """Run trials one by one until the searcher has finished, and give them as the store would."""
    observations = []
    for number in range(limit):
        config = search.suggest(str(number))
        if config == Searcher.FINISHED:
            break
        score = objective(config)
        search.on_trial_complete(str(number), None if score is None else {"loss": score}, error=score is None)
        proposal = search.proposal(str(number))
        observations.append(Observation(stored(proposal.point), score, proposal.origin))
    return observations


def stored(point):
    return json.loads(json.dumps(point, allow_nan=False))


def origins(search, count):
    return [search.proposal(str(number)).origin for number in range(count)]


def distinct(observations):
    return len({json.dumps(each.point, sort_keys=True) for each in observations})


def history(space, objective, seed=0, **settings):
    return list(run(searcher(space, seed=seed, **settings), objective))
