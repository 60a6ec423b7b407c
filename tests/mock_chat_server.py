"""An OpenAI-compatible server on the loopback interface, whose replies a test scripts."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serve_replies(monkeypatch, create_reply, prefix="CHAT"):
    """Point PREFIX_URL at the server, and yield the list of its requests. `create_reply` gets a request's body."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_json(404, {})

        def do_POST(self):
            requests.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            text = create_reply(body)
            usage = {"completion_tokens": len(text.split())}
            self.send_json(200, {"choices": [{"message": {"content": text}}], "usage": usage})

        def send_json(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 32)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv(f"{prefix}_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv(f"{prefix}_MODEL", "mock")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        try:
            yield requests
        finally:
            server.shutdown()
