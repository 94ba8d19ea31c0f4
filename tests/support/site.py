"""A small web site on loopback."""

import http.server
import json
import threading
from contextlib import contextmanager, suppress


@contextmanager
def site(pages):
    """Serve `{path: (status, headers, bytes or an iterable of them)}`. Yields the port and a log."""
    log = []

    class Handler(_Quiet):
        def do_GET(self):
            log.append((self.headers["Host"], self.path))
            status, headers, body = pages.get(self.path, (404, {}, b"Not here"))
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                for data in [body] if isinstance(body, bytes) else body:
                    self.wfile.write(data)

    with _serving(Handler) as port:
        yield port, log


@contextmanager
def api(*answers):
    """Answer each POST with the next `(status, JSON value)`. Yields the URL and a log."""
    log = []

    class Handler(_Quiet):
        def do_POST(self):
            log.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            status, body = answers[len(log) - 1]
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with _serving(Handler) as port:
        yield f"http://127.0.0.1:{port}/v1", log


class _Quiet(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def _serving(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
