#!/usr/bin/env bash
# Sets up a node of the cluster in cluster.yaml, which says when each step runs. Every step can be run again.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
venv=$HOME/venv
uv=$HOME/uv/bin/uv

# Nobody is there to answer a question, so whatever asks one must fail.
exec </dev/null
export GIT_TERMINAL_PROMPT=0 PIP_NO_INPUT=1
as_root() { sudo -n "$@"; }

# packages NAME...: installs Ubuntu's packages.
packages() {
  local apt=(env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 apt-get --yes --quiet
    -o DPkg::Lock::Timeout=600 -o Dpkg::Options::=--force-confdef -o Dpkg::Options::=--force-confold)
  # A new machine updates itself, and `apt-get update` does not wait for that to end.
  for _ in {1..30}; do as_root "${apt[@]}" update && break || sleep 10; done
  as_root "${apt[@]}" install "$@"
  # Otherwise a nightly security update would restart Ray in the middle of a batch.
  as_root mkdir -p /etc/needrestart/conf.d
  echo '$nrconf{override_rc}{qr(^sweepfleet-)} = 0;' | as_root tee /etc/needrestart/conf.d/sweepfleet.conf >/dev/null
}

# mount-efs HOST: mounts the file system at /mnt/efs, now and after every reboot.
mount-efs() {
  # Without lookupcache=positive, a node goes on missing a peer's new file for up to a minute.
  local options=nfsvers=4.1,rsize=1048576,wsize=1048576,hard,timeo=600,retrans=2,noresvport,lookupcache=positive
  as_root mkdir -p /mnt/efs
  as_root sed -i '\| /mnt/efs nfs4 |d' /etc/fstab
  echo "$1:/ /mnt/efs nfs4 $options,_netdev,nofail 0 0" | as_root tee -a /etc/fstab >/dev/null
  as_root systemctl daemon-reload
  as_root systemctl start mnt-efs.mount
  as_root install -d -o "$(id -un)" -g "$(id -gn)" /mnt/efs/sweepfleet
}

# install-head PYTHON REQUIREMENT...: installs these, and notes every version. Ray copies the notes to each new node.
install-head() {
  make_venv "$1"
  "$uv" pip install --python "$venv" --compile-bytecode --constraints "$here/constraints.txt" \
    --reinstall-package sweepfleet pip "${@:2}"
  "$venv/bin/python" -c 'import platform; print(platform.python_version())' >"$here/head-python"
  "$uv" pip freeze --python "$venv" --color never >"$here/head-packages"
}

# install-like-head: Ray refuses a node whose Python differs from the head's, even in its patch version.
install-like-head() {
  make_venv "$(<"$here/head-python")"
  "$uv" pip install --python "$venv" --compile-bytecode --no-deps \
    --reinstall-package sweepfleet --requirements "$here/head-packages"
}

# keep ray start ARGUMENT...: starts Ray, in place of any that runs, and again after every reboot.
keep() {
  # Otherwise the end of this user's last SSH session would empty /dev/shm, under Ray and every DataLoader.
  as_root loginctl enable-linger "$(id -un)"
  # The launcher names the node and its resources in RAY_ variables, which it would not set again after a reboot.
  export RAY_AUTH_MODE=token
  (umask 077 && { declare -p "${!RAY_@}"; printf '%q ' exec "$@"; echo; } >"$HOME/.start-ray")
  service ray "/bin/bash $HOME/.start-ray" Type=oneshot RemainAfterExit=yes TimeoutStartSec=600 LimitNOFILE=65536 \
    OOMPolicy=continue Environment=OMP_NUM_THREADS=1
}

# watch-spot METADATA_URL HEAD: tells Ray when EC2 gives this node its two minutes' notice.
watch-spot() {
  service spot-notice "$venv/bin/python -P -m sweepfleet.cluster_configs.spot_notice $1 $2" \
    Restart=on-failure RestartSec=2
}

# prefect POOL [API_URL]: keeps a Prefect worker for POOL running, and a server too unless API_URL names one.
prefect() {
  local api=${2:-http://127.0.0.1:4200/api}
  "$venv/bin/prefect" --no-prompt config set "PREFECT_API_URL=$api"
  if [ $# = 1 ]; then
    service prefect-server "$venv/bin/prefect --no-prompt server start --host 127.0.0.1" Restart=always RestartSec=5 \
      Environment=PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE=prefect.server.concurrency.lease_storage.filesystem
    curl --fail --silent --retry 60 --retry-delay 2 --retry-all-errors --output /dev/null "$api/health"
  fi
  service prefect-worker "$venv/bin/prefect --no-prompt worker start --type process --pool $1" \
    Restart=always RestartSec=5 OOMPolicy=continue
  for _ in {1..30}; do "$venv/bin/prefect" work-pool inspect "$1" &>/dev/null && return || sleep 2; done
  echo "The Prefect worker did not start. See: journalctl -u sweepfleet-prefect-worker" >&2
  return 1
}

make_venv() {
  if [ ! -x "$uv" ]; then
    python3 -m venv "$HOME/uv"
    "$HOME/uv/bin/pip" install --quiet --constraint "$here/constraints.txt" uv
  fi
  # uv can fetch any patch version of its own Pythons, while Ubuntu's changes with every update.
  export UV_PYTHON_PREFERENCE=${UV_PYTHON_PREFERENCE:-only-managed}
  case $("$venv/bin/python" --version 2>/dev/null) in
    "Python $1" | "Python $1".*) ;;
    *) "$uv" venv --no-project --clear --python "$1" "$venv" ;;
  esac
  local line='export PATH="$HOME/venv/bin:$PATH" RAY_AUTH_MODE=token'
  grep -qsxF "$line" "$HOME/.bashrc" || echo "$line" >>"$HOME/.bashrc"
}

# service NAME COMMAND SETTING...: runs COMMAND as this user, now and after every reboot.
service() {
  as_root tee "/etc/systemd/system/sweepfleet-$1.service" >/dev/null <<END
[Unit]
Wants=network-online.target
After=network-online.target
RequiresMountsFor=/mnt/efs

[Service]
User=$(id -un)
WorkingDirectory=$HOME
Environment="PATH=$venv/bin:$PATH" RAY_AUTH_MODE=token
EnvironmentFile=-$HOME/.sweepfleet.env
ExecStart=$2
$(printf '%s\n' "${@:3}")

[Install]
WantedBy=multi-user.target
END
  as_root systemctl daemon-reload
  as_root systemctl enable "sweepfleet-$1.service"
  as_root systemctl restart "sweepfleet-$1.service"
}

case ${1:-} in
  packages | mount-efs | install-head | install-like-head | keep | watch-spot | prefect) "$@" ;;
  *) echo "usage: node.sh STEP [ARGUMENT...], where this file's comments describe each STEP" >&2 && exit 2 ;;
esac
