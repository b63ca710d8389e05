"""Talking to a cluster's Jobs server."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from orchestrator.record.result import RunFailed
from strategies import UserError

USUAL_ADDRESS = "http://127.0.0.1:8265"
ADDRESS_VARIABLE = "RAY_API_SERVER_ADDRESS"


class JobsServer:
    def __init__(self, address: str | None) -> None:
        ambient = os.environ.get("RAY_ADDRESS", "")
        address = address or os.environ.get(ADDRESS_VARIABLE)
        address = address or (ambient if ambient.startswith("http") else USUAL_ADDRESS)
        self.address = (address if "://" in address else f"http://{address}").rstrip("/")
        for name in (name for name in logging.root.manager.loggerDict if name.startswith("ray")):
            logging.getLogger(name).setLevel(logging.ERROR)
        with self._asking(), _variable(ADDRESS_VARIABLE, self.address):  # it overrides any argument
            self._client = JobSubmissionClient(self.address)

    def submit(self, name: str, entrypoint: str, runtime_env: dict[str, Any]) -> None:
        with self._asking():
            self._client.submit_job(
                entrypoint=entrypoint, submission_id=name, runtime_env=runtime_env
            )

    def follow(self, name: str, show: Callable[[str], None]) -> Any:
        """Returns Ray's record of the job, once it has ended. A broken line is opened again."""
        shown = 0

        async def tail() -> None:
            nonlocal shown
            seen = 0
            async for text in self._client.tail_job_logs(name):
                show(text[max(shown - seen, 0) :])
                shown = max(shown, seen := seen + len(text))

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
                f"Lost touch with {self.address} ({type(error).__name__}). The job may go on: "
                f"ray job logs --address {self.address} --follow {name}"
            ) from None

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise UserError(
                f"{self.address} does not accept the token, or wants one. Set RAY_AUTH_MODE=token, "
                "and RAY_AUTH_TOKEN to that of the cluster: ~/.ray/auth_token on its head has it."
            ) from None
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"Cannot use the Jobs server at {self.address}: {str(error)[:200]}\n"
                "Set submit.address to the Ray dashboard's URL, which has the port 8265. A head "
                "listens only on loopback, unless it is started with --dashboard-host."
            ) from None


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({name: before} if before else {})
