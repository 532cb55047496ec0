# A Ray cluster on AWS, with the store on S3. Start it from this folder with `ray up cluster.yaml`.
# First fill in the REPLACE values, here and in sweepfleet.toml, and put sweepfleet's wheel here (docs/clusters.md).
cluster_name: my-project
max_workers: 11
upscaling_speed: 10
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-west-2
  # Spot capacity differs by zone.
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  # A stopped node keeps its disk, and the bill for it.
  cache_stopped_nodes: false
  security_group:
    GroupName: sweepfleet

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  # With no CPU to offer, the head runs no trials, so none can take the cluster down.
  head:
    resources: {CPU: 0}
    node_config: &node
      InstanceType: m6i.xlarge
      ImageId: ami-REPLACE  # Ubuntu with NVIDIA's driver
      # Ray gives only the head a profile by default, and every node needs the bucket.
      IamInstanceProfile: {Name: sweepfleet}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}

  # Pulls wait on the warehouse here, and not on a GPU.
  pull:
    min_workers: 0
    max_workers: 1
    resources: {CPU: 0, pull: 4}
    node_config:
      <<: *node
      InstanceType: m6i.xlarge

  gpu:
    min_workers: 0
    max_workers: 10
    resources: {}
    node_config:
      <<: *node
      InstanceType: g5.4xlarge  # 16 CPUs, 1 GPU, 64 GiB
      InstanceMarketOptions: {MarketType: spot}

file_mounts:
  # To install from a git URL, drop the wheel here and put the URL in its place below.
  ~/sweepfleet-0.1.0-py3-none-any.whl: ./sweepfleet-0.1.0-py3-none-any.whl
  ~/.ray/auth_token: ~/.ray/auth_token
  # ~/.snowflake: ~/.snowflake

initialization_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=600 update
  - sudo apt-get -o DPkg::Lock::Timeout=600 install -y pipx

# Python, Ray and sweepfleet must match on every node. Add the libraries that your fleets import.
setup_commands:
  - test -d ~/venv || pipx run uv venv --python 3.11 ~/venv
  - >-
    pipx run uv pip install --python ~/venv --compile-bytecode --reinstall-package sweepfleet
    "ray[default,train,tune]==2.61.0" torch==2.13.0 boto3
    "sweepfleet[s3] @ file://$HOME/sweepfleet-0.1.0-py3-none-any.whl"
  - grep -q venv/bin ~/.bashrc || echo 'export PATH="$HOME/venv/bin:$PATH" RAY_AUTH_MODE=token' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

# The dashboard runs any code that it is sent. Reach it through `ray dashboard cluster.yaml`, an SSH tunnel.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_AUTH_MODE=token ray start --head --port=6379 --object-manager-port=8076
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
