"""A small web site on loopback."""

import http.server
import threading
from contextlib import contextmanager, suppress


@contextmanager
def site(pages):
    """Serve `{path: (status, headers, bytes or an iterable of them)}`. Yields the port and a log."""
    log = []

    class Handler(http.server.BaseHTTPRequestHandler):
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

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_port, log
        finally:
            server.shutdown()
