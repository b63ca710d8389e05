"""A server on loopback that stands in for the receiver of `log.webhook`."""

import json
import os
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from unittest.mock import patch

from tests.support.web import SECRET, serving


def accept(request):
    answer(request, 200)


def answer(request, status, **headers):
    request.send_response(status)
    for name, value in headers.items():
        request.send_header(name, value)
    request.end_headers()


@contextmanager
def hook(respond=accept):
    """Yields the hook's `url`, whose path is a secret, and the `events` and `requests` it gets."""
    found = SimpleNamespace(events=[], requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            found.requests.append(self)
            found.events.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            respond(self)

        def do_GET(self):
            found.requests.append(self)
            accept(self)

        def log_message(self, *_):
            return

    with serving(Handler) as address, patch.dict(os.environ, no_proxy="127.0.0.1"):
        found.url = f"{address}/services/{SECRET}"
        yield found
