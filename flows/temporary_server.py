"""Prefect's temporary server as a program: it serves on an inherited socket, and ends when its input closes.

Prefect's own launcher leaves the server running when its parent is killed, and takes ports by guessing.
"""

import asyncio
import os
import socket
import sys
import threading
import time

import uvicorn

from sweepfleet.base.importing import lasting_imports

_GRACE_SECONDS = 3


def main() -> None:
    with lasting_imports():
        from prefect.server.api.server import create_app

        app = create_app(ephemeral=True, final=True)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="on"))

    def end_with_parent() -> None:
        sys.stdin.buffer.read()
        server.should_exit = True
        time.sleep(_GRACE_SECONDS)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    asyncio.run(server.serve([socket.socket(fileno=int(sys.argv[1]))]))
    os._exit(0)


if __name__ == "__main__":
    main()
