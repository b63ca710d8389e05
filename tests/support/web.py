"""This module serves HTTP on loopback: any handler, or a text that needs a password and a token."""

import base64
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "HUSH"
TEXT = b"The lighthouse keeper counts the ships that pass in the night.\n" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        login = base64.b64encode(f"me:{SECRET}".encode()).decode()
        has_token = self.path == f"/d.txt?token={self.server.token}"
        is_allowed = has_token and self.headers["Authorization"] == f"Basic {login}"
        self.send_response(200 if is_allowed else 403)
        self.send_header("Content-Length", str(len(TEXT)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(TEXT)

    def log_message(self, *_):
        return


class _Server(ThreadingHTTPServer):
    token = f"{SECRET}1"

    @property
    def url(self):
        return f"http://me:{SECRET}@127.0.0.1:{self.server_port}/d.txt?token={self.token}"


@contextmanager
def private_file():
    """Yields a server with a `url`. Setting its `token` makes the earlier URL expire."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def serving(handler):
    """Yields the URL of a server with this handler."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
