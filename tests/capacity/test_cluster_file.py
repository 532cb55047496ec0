import pytest

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.capacity import lane_for, node_types, plan
from sweepfleet.orchestrator.fleet.resources import Resources


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "cluster.yaml").write_text(text)
        return node_types(tmp_path / "cluster.yaml", live=False)

    return read


def test_aws_types_are_sized_offline_and_declared_resources_win(read):
    types = read("""
        max_workers: 5
        head_node_type: head
        available_node_types:
          head: {node_config: {InstanceType: m5.large}}
          gpu: {node_config: {InstanceType: g4dn.12xlarge}, resources: {CPU: 40}, max_workers: 9}
          cpu: {node_config: {InstanceType: c5.xlarge}}
          unused: {node_config: {InstanceType: nonsense}, max_workers: 0}
    """)

    assert [(kind.name, kind.cpu, kind.gpu, kind.maximum, kind.autoscaled) for kind in types] == [
        ("head", 2, 0, 1, False),
        ("gpu", 40, 4, 5, True),
        ("cpu", 4, 0, 5, True),
    ]


def test_memory_that_a_config_leaves_out_limits_nothing(read):
    types = read("available_node_types: {gpu: {resources: {CPU: 64, GPU: 8}, max_workers: 1}}")

    lane = lane_for(Resources(gpu=0.15), types, data_bytes=10**9)

    assert plan(lane, types, max_sweeps=None, max_nodes=None).concurrent_trials == 48
    assert "memory" not in lane.placeholder_for(types[0]).as_ray()


def test_a_kuberay_cluster_without_autoscaling_has_its_replicas(read):
    [kind] = read("""
        kind: RayCluster
        spec:
          headGroupSpec:
            rayStartParams: {num-cpus: "0"}
            template: {spec: {containers: [{}]}}
          workerGroupSpecs:
            - groupName: small
              replicas: 2
              maxReplicas: 9
              template: {spec: {containers: [{resources: {requests: {cpu: 1500m, memory: 4G}}}]}}
    """)

    assert (kind.cpu, kind.memory, kind.maximum, kind.autoscaled) == (2, 4 * 10**9, 2, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no available_node_types"),
        ("a: [", "not valid YAML"),
        ("available_node_types: [gpu]", "Write it as keys and values"),
        ("available_node_types: {gpu: {node_config: {InstanceType: g5.4xlarg}}}", 'Did you mean "g5.4xlarge"'),
        ("available_node_types: {gpu: {}}", "gpu has no known size"),
        ("available_node_types: {gpu: {resources: {CPU: many}}}", "CPU of gpu is 'many'"),
        ("available_node_types: {gpu: {resources: {CPU: 1}, max_workers: -1}}", "max_workers of gpu is -1"),
        ("{kind: RayCluster, spec: {}}", "headgroup has no containers"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(read, text, message):
    with pytest.raises(SweepfleetError, match=message) as caught:
        read(text)

    assert "cluster.yaml" in str(caught.value)


def test_a_missing_config_names_the_setting(tmp_path):
    with pytest.raises(SweepfleetError, match=r"No such file.*cluster\.config"):
        node_types(tmp_path / "gone.yaml", live=False)
