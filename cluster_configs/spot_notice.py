"""Turns EC2's notice that it will take a spot node into a drain, on which sweeps save their progress and move.

The AWS configs run it on their nodes: `python -m sweepfleet.cluster_configs.spot_notice METADATA_URL HEAD`.
"""

import sys
import time
from datetime import datetime

import httpx

from sweepfleet.orchestrator.capacity.ray_internals import drain_this_node

_POLL_SECONDS = 2


def await_notice(metadata_url: str) -> datetime:
    """Give the time at which EC2 will take this node, once it has said so."""
    with httpx.Client(base_url=metadata_url, timeout=2, trust_env=False) as metadata:
        while True:
            try:
                if deadline := _notice(metadata):
                    return deadline
            except httpx.HTTPError as error:
                print(f"The instance's metadata cannot be read: {error!r}", file=sys.stderr, flush=True)
            time.sleep(_POLL_SECONDS)


def _notice(metadata: httpx.Client) -> datetime | None:
    token = metadata.put("/latest/api/token", headers={"X-aws-ec2-metadata-token-ttl-seconds": "60"})
    signed = {"X-aws-ec2-metadata-token": token.raise_for_status().text}
    action = metadata.get("/latest/meta-data/spot/instance-action", headers=signed)
    if action.status_code == httpx.codes.NOT_FOUND:
        return None
    return datetime.fromisoformat(action.raise_for_status().json()["time"])


def main(arguments: list[str]) -> int:
    if len(arguments) != 2:
        print("usage: python -m sweepfleet.cluster_configs.spot_notice METADATA_URL HEAD", file=sys.stderr)
        return 2
    metadata_url, head = arguments
    deadline = await_notice(metadata_url)
    if not drain_this_node(head, f"EC2 takes this spot node at {deadline}.", deadline.timestamp()):
        print(f"Ray at {head} has no live node with this machine's address.", file=sys.stderr)
        return 1
    print(f"Ray is draining this node, which EC2 takes at {deadline}.")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
