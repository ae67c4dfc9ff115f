"""An OpenAI-compatible server on the loopback interface with fault injection."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from gmsa_jax.clients import Endpoint


def build_response(message, finish_reason="stop", prompt_tokens=7):
    """Return the status, headers and body of a chat completion."""
    choices = [{"message": message, "finish_reason": finish_reason}]
    return 200, {}, json.dumps({"choices": choices, "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": 3}})


class Server(ThreadingHTTPServer):
    """Answers with `reply(body)`, after using up `faults`: "drop", or (status, headers, text)."""

    def __init__(self, reply):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply, self.faults, self.bodies, self.headers = reply, [], [], []

    def endpoint(self, **options):
        return Endpoint(**{"url": f"http://127.0.0.1:{self.server_port}/v1", "model": "mock", "cache": None} | options)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.headers.append(self.headers)
        answer = self.server.faults.pop(0) if self.server.faults else self.server.reply(body)
        if answer == "drop":
            return
        if isinstance(answer, str):
            answer = build_response({"role": "assistant", "content": answer})
        status, headers, text = answer
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(text.encode()),
            **headers,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(reply=lambda body: body["messages"][-1]["content"].upper()):
    with Server(reply) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
