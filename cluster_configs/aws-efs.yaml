# A Ray cluster on AWS, with the store on EFS. Start it from this folder with `ray up cluster.yaml`.
# First fill in the two REPLACE values, and put sweepfleet's wheel in node/ (docs/clusters.md).
cluster_name: my-project
max_workers: 11
upscaling_speed: 10
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-west-2
  # Spot capacity differs by zone. The file system needs a mount target in each.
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
      # Ray gives only the head a profile by default.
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
  ~/node: ./node
  ~/.ray/auth_token: ~/.ray/auth_token
  # ~/.snowflake: ~/.snowflake
  # ~/.sweepfleet.env: ~/.sweepfleet.env  # lines of NAME=value, for Ray and Prefect on the nodes

initialization_commands:
  - bash ~/node/node.sh packages python3-venv nfs-common
  - bash ~/node/node.sh mount-efs fs-REPLACE.efs.us-west-2.amazonaws.com

setup_commands: []
# Add the libraries that your fleets import to this command. Every other node gets the versions that the head has.
# To install sweepfleet from a git URL, put that in place of the wheel's.
head_setup_commands:
  - >-
    bash ~/node/node.sh install-head PYTHON_VERSION boto3
    "sweepfleet @ file://$HOME/node/sweepfleet-SWEEPFLEET_VERSION-py3-none-any.whl"
worker_setup_commands:
  - bash ~/node/node.sh install-like-head

# The dashboard runs any code that it is sent. Reach it through `ray dashboard cluster.yaml`, an SSH tunnel.
head_start_ray_commands:
  - >-
    bash ~/node/node.sh keep ray start --head --port=6379 --object-manager-port=8076
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - bash ~/node/node.sh keep ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
  - bash ~/node/node.sh watch-spot http://169.254.169.254 $RAY_HEAD_IP:6379
