import re

import pytest
import ray
from hypothesis import given
from hypothesis import strategies as st

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.capacity import NeverFitsError, lane_for, plan, this_machine
from sweepfleet.orchestrator.fleet.resources import Resources
from tests.capacity.helpers import GB, kind


def lane(*types, data_bytes=0, peak=None, at_least=0, **resources):
    return lane_for(Resources(**resources), types, data_bytes=data_bytes, peak=peak, at_least=at_least)


def planned(*types, max_sweeps=None, max_nodes=None, **resources):
    return plan(lane(*types, **resources), types, max_sweeps=max_sweeps, max_nodes=max_nodes)


def refusal(*types, **resources):
    with pytest.raises(NeverFitsError) as caught:
        lane(*types, **resources)
    return str(caught.value)


def test_two_trials_on_16_cpus_and_one_gpu_get_8_cpus_and_half_a_gpu_each():
    auto = {"cpu": "auto", "gpu": "auto", "parallel_trials": 2}

    trial = lane(kind(16, 1), **auto).trial

    assert (trial.cpu, trial.gpu) == (8, 0.5)
    assert planned(kind(16, 1), **auto).concurrent_trials == 2


@pytest.mark.parametrize(("cpu", "trials"), [(1, 8), (2, 4), (3, 2), (8, 1), (0.5, 16), (0.1, 80), (1.5, 5)])
def test_8_cpus_run_as_many_trials_as_divide_into_them(cpu, trials):
    assert planned(kind(8), cpu=cpu).concurrent_trials == trials


@pytest.mark.parametrize(("gpu", "parallel", "trials"), [("auto", 16, 16), (0.25, 16, 16), (1, 4, 4), (4, 1, 1)])
def test_4_gpus_are_shared_by_16_trials_or_given_whole(gpu, parallel, trials):
    assert planned(kind(32, 4), gpu=gpu, parallel_trials=parallel).concurrent_trials == trials


def test_a_trial_s_own_actors_are_counted():
    rllib = {"cpu": 1, "gpu": 0.5, "actors_per_trial": [{"cpu": 1}] * 4 + [{}]}

    assert lane(kind(16, 2), **rllib).total.cpu == 6
    assert planned(kind(16, 2), **rllib).concurrent_trials == 2


def test_gpu_shares_are_packed_per_device():
    result = planned(kind(64, 8), gpu=0.15)

    assert result.concurrent_trials == 48
    assert "0.8 GPUs would lie idle" in result.explanation[1]
    assert "each runs 6" in result.explanation[1]


@pytest.mark.parametrize("parallel", range(1, 24))
def test_auto_shares_fit_however_they_divide(parallel):
    assert planned(kind(12, 3), cpu="auto", gpu="auto", parallel_trials=parallel).concurrent_sweeps >= 1


def test_auto_cpus_follow_the_gpus_so_that_no_device_is_stranded():
    assert lane(kind(48, 4), cpu="auto", gpu=0.5).trial.cpu == 6


def test_auto_is_a_share_of_the_nodes_that_make_up_the_cluster():
    types = kind(2, name="head"), kind(16, 2, maximum=4)

    assert lane(*types, cpu="auto", parallel_trials=2).trial.cpu == 8
    assert lane(types[0], gpu="auto").trial.gpu == 0


def test_auto_leaves_room_for_actors_and_divides_among_train_workers():
    assert lane(kind(16), cpu="auto", parallel_trials=2, actors_per_trial=[{"cpu": 3}]).trial.cpu == 5
    assert lane(kind(16, 4), gpu="auto", workers_per_trial=2).trial.gpu == 2


def test_a_gpu_is_refused_by_a_cluster_with_none():
    assert "this cluster has no GPU. Set gpu=0" in refusal(kind(8), gpu=1)


def test_a_trial_as_large_as_a_node_runs():
    assert planned(kind(16, 1, 64 * GB), cpu=16, gpu=1, memory="64GB", data_bytes=GB).concurrent_trials == 1


def test_a_refusal_gives_the_numbers_and_a_setting_that_fits():
    assert refusal(kind(16, name="gpu"), cpu=9, parallel_trials=2) == (
        "A sweep needs 18 CPUs on one node (2 parallel trials x 9), but the largest node type, gpu, has 16. "
        "Set cpu=8, or parallel_trials=1."
    )
    assert "cannot span two devices. Set gpu=0.5, or parallel_trials=2." in refusal(
        kind(16, 2), gpu=0.6, parallel_trials=3
    )
    assert 'Set memory="8GB", or set parallel_trials=1' in refusal(kind(8, 0, 16 * GB), memory="9GB", parallel_trials=2)
    assert "ran out of memory" in refusal(kind(8, 0, 16 * GB), at_least=17 * GB)
    assert "No node type" in refusal()


def test_a_share_below_ray_s_smallest_is_refused():
    with pytest.raises(SweepfleetError, match=r"0\.0001"):
        lane(kind(8), cpu=0.00001)


@given(
    cpu=st.sampled_from([0.3, 1, 5, 20]),
    gpu=st.sampled_from([0, 0.15, 0.6, 1, 4]),
    parallel=st.integers(1, 9),
    workers=st.sampled_from([None, 1, 3]),
    node=st.sampled_from([kind(8, 1), kind(16, 2), kind(4, 4)]),
)
def test_every_setting_that_a_refusal_offers_fits(cpu, gpu, parallel, workers, node):
    asked = {"cpu": cpu, "gpu": gpu, "parallel_trials": parallel, "workers_per_trial": workers}
    try:
        lane(node, **asked)
        offers = [""]
    except NeverFitsError as error:
        offers = str(error).rpartition(" Set ")[2].split(", or ")

    for offer in offers:
        numbers = re.findall(r"(\w+)=(\d+(?:\.\d+)?)", offer)
        fix = {name: float(number) if "." in number else int(number) for name, number in numbers}
        assert planned(node, **asked | fix).concurrent_sweeps >= 1


def test_memory_grows_with_the_snapshot_in_doubling_classes():
    lanes = [lane(kind(8), data_bytes=int(size * GB)) for size in (0, 0.05, 0.3, 0.35, 1, 2)]

    assert [each.trial.memory / GB for each in lanes] == [1, 1, 2, 2, 4, 8]
    assert len(set(lanes)) == 4
    assert lanes[-1].holds(lanes[0])
    assert not lanes[0].holds(lanes[-1])
    assert not lanes[-1].holds(lane(kind(8), cpu=2))


def test_mapped_data_counts_once_a_sweep():
    one, four = (lane(kind(8), memory="2GB", data_bytes=10 * GB, parallel_trials=count) for count in (1, 4))

    assert one.total.memory >= 2 * GB + 10 * GB + 0.8 * GB
    assert four.total.memory - one.total.memory == 3 * 2 * GB


def test_a_recorded_peak_replaces_the_estimate_but_not_the_user_s_figure():
    assert lane(kind(8), data_bytes=10 * GB, peak=GB).trial.memory == 2 * GB
    assert lane(kind(8), peak=5 * GB).trial.memory == 8 * GB
    assert lane(kind(8), memory="3GB", peak=5 * GB).trial.memory == 3 * GB
    assert lane(kind(8), memory="3GB", at_least=6 * GB).trial.memory == 8 * GB


@given(
    data_bytes=st.integers(0, 200 * GB),
    at_least=st.integers(0, 4 * GB),
    parallel=st.integers(1, 4),
    memory=st.sampled_from([None, "100MB", "4GB"]),
)
def test_an_estimate_is_cut_to_the_node_and_a_view_is_not(data_bytes, at_least, parallel, memory):
    shape = lane(kind(8, 0, 16 * GB), data_bytes=data_bytes, at_least=at_least, parallel_trials=parallel, memory=memory)

    assert shape.total.memory <= 16 * GB
    assert shape.trial.memory >= max(at_least, 100_000_000)


def test_the_plan_names_what_limits_it():
    nodes = kind(16, 2, maximum=10)

    free, by_nodes, by_sweeps = (
        planned(nodes, gpu=0.5, parallel_trials=2, **limits) for limits in ({}, {"max_nodes": 3}, {"max_sweeps": 5})
    )

    assert (free.concurrent_sweeps, free.concurrent_trials, free.nodes) == (20, 40, 10)
    assert (by_nodes.concurrent_sweeps, by_nodes.nodes) == (6, 3)
    assert (by_sweeps.concurrent_sweeps, by_sweeps.nodes) == (5, 3)
    assert "limited by its GPUs. 12 CPUs would lie idle" in free.explanation[1]
    assert "limits.nodes = 3" in by_nodes.explanation[-1]
    assert "limits.sweeps = 5" in by_sweeps.explanation[-1]
    assert "limited by its memory" in planned(kind(8, 0, 8 * GB)).explanation[1]


def test_the_autoscaler_s_own_cap_is_spent_on_the_roomiest_type():
    small, large = (kind(cpu, maximum=3, name=str(cpu), autoscaled=True, cluster_maximum=4) for cpu in (2, 8))

    assert planned(small, large).concurrent_sweeps == 3 * 8 + 2


def test_this_machine_is_found_without_starting_ray(monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 6}')

    machine = this_machine()

    assert (machine.cpu, machine.maximum) == (6, 1)
    assert machine.memory == this_machine().memory > 0
    assert not ray.is_initialized()
