"""This module is the client of a cluster's Ray Jobs server."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from orchestrator.cluster.ray_internals import with_variables
from orchestrator.record.result import RunFailed
from strategies import UserError

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
ADDRESS_VARIABLE = "RAY_API_SERVER_ADDRESS"


class JobsServer:
    """This class submits and follows jobs. `address` defaults to Ray's environment variables."""

    def __init__(self, address: str | None) -> None:
        ray_address = os.environ.get("RAY_ADDRESS", "")
        address = address or os.environ.get(ADDRESS_VARIABLE)
        address = address or (ray_address if ray_address.startswith("http") else DEFAULT_ADDRESS)
        self.address = (address if "://" in address else f"http://{address}").rstrip("/")
        for name in list(logging.root.manager.loggerDict):
            if name.startswith("ray"):
                logging.getLogger(name).setLevel(logging.ERROR)
        # Ray prefers this variable to the client's argument, so the two must agree.
        with self._as_user_errors(), with_variables({ADDRESS_VARIABLE: self.address}):
            self._client = JobSubmissionClient(self.address)

    def submit(self, name: str, command: str, runtime_env: dict[str, Any]) -> None:
        with self._as_user_errors():
            self._client.submit_job(entrypoint=command, submission_id=name, runtime_env=runtime_env)

    def follow(self, name: str, show: Callable[[str], None]) -> Any:
        """Streams the job's log, and returns its last `JobInfo`. A reconnect repeats no text."""
        shown = 0

        async def tail() -> None:
            nonlocal shown
            seen = 0
            async for text in self._client.tail_job_logs(name):
                show(text[max(shown - seen, 0) :])
                seen += len(text)
                shown = max(shown, seen)

        try:
            while True:
                with suppress(Exception):
                    asyncio.run(tail())
                if (info := self._client.get_job_info(name)).status.is_terminal():
                    show(self._client.get_job_logs(name)[shown:])
                    return info
                time.sleep(1)
        except (OSError, RuntimeError) as error:
            raise RunFailed(
                f"Lost the connection to {self.address} ({type(error).__name__}). The job may "
                f"still be running: ray job logs --address {self.address} --follow {name}"
            ) from None

    @contextmanager
    def _as_user_errors(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise UserError(
                f"This machine has no Ray token, or {self.address} does not accept the token. Set "
                "RAY_AUTH_MODE=token, and set RAY_AUTH_TOKEN to the token in ~/.ray/auth_token on "
                "the cluster's head. For a cluster without a token, set RAY_AUTH_MODE=disabled."
            ) from None
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"Cannot use the Jobs server at {self.address}: {str(error)[:200]}\n"
                "Set submit.address to the Ray dashboard's URL, which has the port 8265. A head "
                "listens only on loopback, unless it is started with --dashboard-host."
            ) from None
