"""A local S3 server, which a test can stop and start again."""

import logging
from contextlib import contextmanager

import pytest
from moto.server import ThreadedMotoServer

from orchestrator.common.storage import as_path


class S3Server:
    def __init__(self, address="127.0.0.1"):
        self.address, self.port = address, 0

    def start(self):
        self._server = ThreadedMotoServer(self.address, self.port, verbose=False)
        self._server.start()
        self.port = self._server.get_host_and_port()[1]

    def stop(self):
        self._server.stop()
        self._server._server.server_close()


@contextmanager
def serving_s3():
    """Starts a server that has the bucket `s3://bucket`, and points the AWS variables at it."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := S3Server()).start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "a")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "b")
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
        as_path("s3://bucket").fs.mkdirs("bucket", exist_ok=True)
        try:
            yield server
        finally:
            server.stop()
