"""This module records in the run folder what is known about a hang."""

from contextlib import suppress
from itertools import count
from typing import Any

from orchestrator.common.secrets import hide_secrets
from orchestrator.protocol.worker import Failure
from orchestrator.record.folder import RunFolder


def hang_fields(failure: Failure, folder: RunFolder, step: int) -> dict[str, Any]:
    """Writes the ranks' stacks to logs/, and returns what a hang adds to its `failure` event."""
    fields: dict[str, Any] = {"ranks": list(failure.ranks)} if failure.cause == "hang" else {}
    if failure.stacks:
        names = (f"logs/stacks-after-step-{step}-{number}.txt" for number in count(1))
        name = next(name for name in names if not (folder.path / name).exists())
        with suppress(OSError):  # A full disk must not stop the recovery.
            (folder.path / name).parent.mkdir(exist_ok=True)
            folder.replace(name, hide_secrets(failure.stacks))
            fields["stacks"] = name
    return fields
