"""From a fleet's `Resources` and a subset's size to the shape of its lane."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import counted, format_size, parse_size
from sweepfleet.orchestrator.capacity.room import WHOLE, ticks
from sweepfleet.orchestrator.capacity.shapes import Amount, LaneShape, NodeType
from sweepfleet.orchestrator.fleet.resources import Resources

_MB = 1_000_000
_RUNNER = 800 * _MB
_HELPER = 400 * _MB
_HOST = 700 * _MB
_CUDA_CONTEXT = 800 * _MB
_SMALLEST_TRIAL_CLASS = 1000 * _MB
_SMALLEST_DATA_CLASS = 200 * _MB
# A frame, its features and their tensors.
_COPIES_OF_DATA = 3
_HEADROOM = 1.25


class NeverFitsError(SweepfleetError):
    """No node that the cluster has, or can start, holds the lane."""


def lane_for(
    resources: Resources, types: Sequence[NodeType], *, data_bytes: int, peak: int | None = None, at_least: int = 0
) -> LaneShape:
    """Give the shape of a lane for one sweep.

    Args:
        resources: What the fleet asks for.
        types: The cluster's node types.
        data_bytes: The size of the snapshot as Arrow.
        peak: The most private memory that a trial used in earlier sweeps on data of this size.
        at_least: A floor on a trial's memory, after one ran out of it.
    """
    if not types:
        raise NeverFitsError(
            "No node type of this cluster has a CPU or a GPU for trials. "
            "Add one to the cluster's config, with max_workers above 0."
        )
    bare = _fill_in(resources, types)
    fitting = [kind for kind in types if _has_processors(kind, bare)]
    if not fitting:
        raise NeverFitsError(_refuse_processors(bare, types))
    roomiest = max(fitting, key=lambda kind: kind.memory)

    stated = 0 if resources.memory is None else parse_size(resources.memory, "memory in Resources")
    floor = max(stated, at_least)
    spare = roomiest.memory - bare.footprint.memory - bare.copies * floor
    if spare < 0:
        raise NeverFitsError(_refuse_memory(bare, floor, roomiest, ran_out=at_least > stated))

    if stated and stated >= at_least:
        trial = stated
    else:
        estimate = 0 if stated else _estimate(bare, data_bytes, peak)
        trial = _class_of(max(estimate, floor), _SMALLEST_TRIAL_CLASS)
    shared = _RUNNER + _class_of(data_bytes, _SMALLEST_DATA_CLASS) + _helpers(bare) * _HELPER

    # Estimates yield to the node's size. Mapped data yields first, since it can be read from disk again.
    shared = min(shared, max(spare - bare.copies * (trial - floor), min(_RUNNER, spare // 2)))
    trial = min(trial, floor + (spare - shared) // bare.copies)
    return replace(bare, trial=replace(bare.trial, memory=trial), shared_memory=shared)


def _has_processors(kind: NodeType, shape: LaneShape) -> bool:
    return kind.room().find(shape.footprint._replace(memory=0)) is not None


def _estimate(shape: LaneShape, data_bytes: int, peak: int | None) -> int:
    if peak:
        return int(peak * _HEADROOM)
    return _HOST + (_CUDA_CONTEXT if shape.trial.gpu else 0) + _COPIES_OF_DATA * data_bytes


def _helpers(shape: LaneShape) -> int:
    """Count the processes whose memory nobody stated. Under Train, a trial has a host and a controller."""
    each = 2 if shape.workers_per_trial else sum(not actor.memory for actor in shape.actors)
    return each * shape.parallel_trials


def _class_of(size: int, smallest: int) -> int:
    return smallest << (max(size - 1, 0) // smallest).bit_length()


def _fill_in(resources: Resources, types: Sequence[NodeType]) -> LaneShape:
    """Give the lane's CPUs and GPUs, with each "auto" made a number."""
    shape = LaneShape(
        Amount(*(0 if amount == "auto" else amount for amount in (resources.cpu, resources.gpu))),  # type: ignore[arg-type]
        resources.parallel_trials,
        resources.workers_per_trial,
        tuple(_actor(needs) for needs in resources.actors_per_trial),
    )
    for bundle in (shape.trial, *shape.actors):
        for name, amount in (("cpu", bundle.cpu), ("gpu", bundle.gpu)):
            if amount and not ticks(amount):
                raise SweepfleetError(f"{name} is {amount:g}, but Ray's smallest share is 0.0001. Set it higher.")
    if "auto" not in (resources.cpu, resources.gpu):
        return shape

    known = [kind for kind in types if kind.known]
    if not known:
        raise SweepfleetError(
            '"auto" is a share of a node, but the cluster has no node for trials yet and its node types are unknown. '
            "Set cluster.config in sweepfleet.toml to the cluster's YAML, or give cpu and gpu as numbers."
        )
    # The share is of the type that makes up most of the cluster, so that a small head does not set it.
    known.sort(key=lambda kind: (kind.gpu * kind.maximum if resources.gpu else 0, kind.cpu * kind.maximum))
    shares = [(kind, _share_of(kind, shape, resources)) for kind in reversed(known)]
    filled = next((share for kind, share in shares if kind.room().find(share.footprint) is not None), shares[0][1])
    if not filled.trial.cpu and not filled.trial.gpu:
        raise NeverFitsError('gpu="auto" finds no GPU in this cluster, and cpu is 0. Set cpu=1.')
    return filled


def _actor(needs: Mapping[str, float | str]) -> Amount:
    # Ray gives an actor one CPU unless told otherwise.
    memory = parse_size(needs.get("memory") or 0, "memory in actors_per_trial")
    return Amount(float(needs.get("cpu", 1)), float(needs.get("gpu", 0)), memory)


def _share_of(kind: NodeType, shape: LaneShape, resources: Resources) -> LaneShape:
    if resources.gpu == "auto":
        devices = int(kind.gpu) - math.ceil(shape.total.gpu)
        gpu = (devices // shape.copies or _round_down(1 / math.ceil(shape.copies / devices))) if devices > 0 else 0
        if kind.gpu and not gpu:
            gpu = _round_down((kind.gpu - shape.total.gpu) / shape.copies)
        shape = replace(shape, trial=replace(shape.trial, gpu=gpu))
    if resources.cpu == "auto":
        # CPUs follow the GPUs: a lane that took them all would strand the other devices.
        on_gpus = shape.footprint._replace(cpu=0, memory=0)
        lanes = max(1, kind.room().count(on_gpus)) if on_gpus.shares else 1
        cpu = (kind.cpu / lanes - shape.total.cpu) / shape.copies
        shape = replace(shape, trial=replace(shape.trial, cpu=_round_down(cpu) if cpu > 0 else 1))
    return shape


def _round_down(amount: float) -> float:
    """Round to whole processors or, below one, to Ray's smallest share."""
    return int(amount + 1e-9) or max(ticks(amount), 1) / WHOLE


def _refuse_processors(shape: LaneShape, types: Sequence[NodeType]) -> str:
    gpus = shape.footprint._replace(cpu=0, memory=0)
    with_gpus = [kind for kind in types if kind.room().find(gpus) is not None]
    if with_gpus:
        kind = max(with_gpus, key=lambda kind: kind.cpu)
        which = "largest node type" if len(with_gpus) == len(types) else "largest node type with enough GPUs"
        fixes = _fixes(shape, kind, "cpu", (kind.cpu - shape.parallel_trials * _of_actors(shape, "cpu")) / shape.copies)
        return (
            f"A sweep needs {counted(shape.total.cpu, 'CPU')} on one node{_product(shape, 'cpu')}, "
            f"but the {which}, {kind.name}, has {kind.cpu:g}. {fixes}"
        )
    kind = max(types, key=lambda kind: (kind.gpu, kind.cpu))
    needs = f"A sweep needs {counted(shape.total.gpu, 'GPU')} on one node{_product(shape, 'gpu')}"
    if not kind.gpu:
        where = "in actors_per_trial too" if _of_actors(shape, "gpu") else 'or gpu="auto" to use one where there is one'
        return f"{needs}, but this cluster has no GPU. Set gpu=0, {where}."
    devices = int(kind.gpu - math.ceil(shape.parallel_trials * _of_actors(shape, "gpu")))
    share = (devices // shape.copies or 1 / math.ceil(shape.copies / devices)) if devices > 0 else 0
    split = ", and a share cannot span two devices" if shape.total.gpu <= kind.gpu else ""
    fixes = _fixes(shape, kind, "gpu", share)
    return f"{needs}, but the largest node type, {kind.name}, has {kind.gpu:g}{split}. {fixes}"


def _refuse_memory(shape: LaneShape, floor: int, kind: NodeType, *, ran_out: bool) -> str:
    total = shape.footprint.memory + shape.copies * floor
    each = (kind.memory - shape.footprint.memory) // shape.copies
    fixes = []
    if each >= _MB and not ran_out:
        unit, name = (1000 * _MB, "GB") if each >= 1000 * _MB else (_MB, "MB")
        fixes.append(f'set memory="{each // unit}{name}"')
    if parallel := kind.memory // (total // shape.parallel_trials):
        fixes.append(f"set parallel_trials={parallel}")
    fixes.append("add a node type with more memory")
    cause = "A trial ran out of memory. With more, its sweep needs" if ran_out else "A sweep needs"
    parts = f" ({shape.copies} x {format_size(floor)})" if shape.copies > 1 and not shape.footprint.memory else ""
    advice = ", or ".join(fixes)
    return (
        f"{cause} {format_size(total)} of memory on one node{parts}, but the largest node type that suits it, "
        f"{kind.name}, has {format_size(kind.memory)}. {advice[0].upper()}{advice[1:]}."
    )


def _of_actors(shape: LaneShape, name: str) -> float:
    return float(sum(getattr(actor, name) for actor in shape.actors))


def _product(shape: LaneShape, name: str) -> str:
    each = f"{getattr(shape.trial, name):g}"
    if of_actors := _of_actors(shape, name):
        each = f"({each} + {of_actors:g} for its actors)"
    elif shape.copies == 1:
        return ""
    workers = f" x {counted(shape.workers_per_trial, 'Train worker')}" if shape.workers_per_trial else ""
    return f" ({counted(shape.parallel_trials, 'parallel trial')}{workers} x {each})"


def _fixes(shape: LaneShape, kind: NodeType, name: str, amount: float) -> str:
    """Offer only settings with which the lane does fit `kind`."""
    fixes = []
    if amount > 0:
        trial = replace(shape.trial, **{name: _round_down(amount)})  # type: ignore[arg-type]
        if not _has_processors(kind, replace(shape, trial=trial)) and name == "gpu":
            cpu = (kind.cpu - shape.parallel_trials * _of_actors(shape, "cpu")) / shape.copies
            trial = replace(trial, cpu=_round_down(cpu))
        if _has_processors(kind, replace(shape, trial=trial)):
            also = f" and cpu={trial.cpu:g}" if name == "gpu" and trial.cpu != shape.trial.cpu else ""
            fixes.append(f"{name}={_round_down(amount):g}{also}")
    one = replace(shape, parallel_trials=1).footprint._replace(memory=0)
    parallel = min(kind.room().count(one), shape.parallel_trials - 1)
    if parallel and _has_processors(kind, replace(shape, parallel_trials=parallel)):
        fixes.append(f"parallel_trials={parallel}")
    if not fixes:
        return "Ask for less in Resources and actors_per_trial, or add a larger node type."
    return f"Set {', or '.join(fixes)}."
