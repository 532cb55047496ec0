"""A stand-in on loopback for EC2's instance metadata service, in the version that needs a token."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def instance_metadata(answers):
    """Give its URL. Each question about a spot notice takes the next of `answers`: a status, or the notice's time."""

    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            asked = self.path == "/latest/api/token" and "X-aws-ec2-metadata-token-ttl-seconds" in self.headers
            self.answer(200 if asked else 400, "a-token")

        def do_GET(self):
            if self.headers["X-aws-ec2-metadata-token"] != "a-token":
                self.answer(401)
            elif self.path != "/latest/meta-data/spot/instance-action":
                self.answer(404)
            elif isinstance(answer := answers.pop(0), int):
                self.answer(answer)
            else:
                self.answer(200, json.dumps({"action": "terminate", "time": answer}))

        def answer(self, status, text=""):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
