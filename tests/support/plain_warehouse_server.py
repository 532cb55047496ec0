"""fakesnow's server as its users get it, with only the fields added to its login that connector 5 insists on."""

import importlib
import json
import os
import socket
import sys
import threading

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

# As an attribute of the package, a function hides this module.
server = importlib.import_module("fakesnow.server")


async def login(request):
    answer = json.loads((await server.login_request(request)).body)
    answer["data"].update(masterToken="master", sessionId=1, validityInSeconds=3600, masterValidityInSeconds=14400)
    return JSONResponse(answer)


def end_with_parent():
    sys.stdin.read()
    os._exit(0)


threading.Thread(target=end_with_parent, daemon=True).start()
app = Starlette(routes=[Route("/session/v1/login-request", login, methods=["POST"]), *server.routes])
uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([socket.socket(fileno=int(sys.argv[2]))])
