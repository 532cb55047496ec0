# Ray's real autoscaler on one machine: each node is a process, and its CPUs and GPUs are only numbers.
# Start it with `python -m sweepfleet.cluster_configs.local cluster.yaml`, and end it with Ctrl-C.
cluster_name: my-project
max_workers: 3
upscaling_speed: 10
idle_timeout_minutes: 0.5

provider:
  type: external
  module: ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider
  gcs_address: 127.0.0.1:6379
  head_node_id: fffffffffffffffffffffffffffffffffffffffffffffffffff00000
  use_node_id_as_ip: true
  disable_node_updaters: true
  disable_launch_config_check: true
  launch_multiple: true

# The provider knows its head by this name only.
head_node_type: ray.head.default
available_node_types:
  ray.head.default:
    max_workers: 0
    resources: {CPU: 0}
    node_config: {}
  gpu:
    min_workers: 0
    max_workers: 3
    # The provider refuses a figure for memory. Each node reports this machine's.
    resources: {CPU: 2, GPU: 1, object_store_memory: 100000000}
    node_config: {}

# Ray's schema asks for these, though nothing here is reached by SSH.
auth: {}
docker: {}
file_mounts: {}
cluster_synced_files: []
initialization_commands: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands: []
worker_start_ray_commands: []
