"""This module checks that every node can write to the checkpoint folder and read from it."""

import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from orchestrator.cluster.diagnostic_pool import Call, DiagnosticPool, reason_for
from orchestrator.commands.doctor.diagnosis import Check, location_of
from orchestrator.common.format import format_bytes
from orchestrator.common.storage import as_path, check_bucket, is_url, storage_errors
from orchestrator.config.ray_job import persistent_folder
from orchestrator.config.schema import Config
from orchestrator.planner.hardware import Node
from strategies import UserError

BLOCK_BYTES = 8 * 2**20
FILE_BYTES = 256 * 2**20
"""A node with real GPUs writes this much, unless that takes too long or there is little room."""
WRITE_SECONDS = 5
MIN_FREE_BYTES = 2**30
MAX_SHARE_OF_FREE_SPACE = 0.25
MARKER = "driver"
REMEDY = "Set run.dir or checkpoint.dir to a folder that all nodes share, or to an s3:// URL."


def checkpoint_folder(config: Config) -> str:
    """Returns where a run with this config would save. Without a run.dir, that is under runs/."""
    if config.checkpoint.dir:
        return config.checkpoint.dir
    if config.run.dir:
        return f"{config.run.dir.rstrip('/')}/checkpoints"
    return str(persistent_folder() / "runs")


def check_checkpoints(pool: DiagnosticPool, path: str) -> Check:
    check = Check("checkpoints", f"The folder is {path}.")
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(_scratch_folder(path, check))
        except (OSError, UserError) as error:
            reason = error.strerror if isinstance(error, OSError) and error.strerror else error
            check.report(f"The driver cannot write to {path}. {str(reason).rstrip('.')}.", REMEDY)
            return check
        size = FILE_BYTES
        if not is_url(path):
            free = shutil.disk_usage(folder).free
            size = min(size, int(MAX_SHARE_OF_FREE_SPACE * free) // max(len(pool.by_node()), 1))
            check.summary = f"The folder is {path}, with {format_bytes(free)} free."
            if free < MIN_FREE_BYTES:
                remedy = "Free some space. A checkpoint takes 12 bytes for each trained parameter."
                check.report(f"Only {format_bytes(free)} is free in {path}.", remedy)
        _check_nodes(check, pool, path, folder, size)
    return check


def _check_nodes(check: Check, pool: DiagnosticPool, path: str, folder: Path, size: int) -> None:
    first = {node: workers[:1] for node, workers in pool.by_node().items()}

    def on_nodes(
        action: str, function: Callable[..., Any], args: dict[Node, tuple[Any, ...]]
    ) -> dict[Node, Any]:
        calls = {node: Call(first[node], function, (folder, *args[node])) for node in args}
        results = pool.run(calls, take_turns=False)
        for node, result in results.items():
            if result.failure:
                message = f"The {node} cannot {action} {path}. {reason_for(result.failure)}"
                check.report(message, f"Check that node's permissions and mounts. {REMEDY}", node)
        return {node: result.result for node, result in results.items() if not result.failure}

    sizes = {node: (node.id, min(size, BLOCK_BYTES) if node.virtual else size) for node in first}
    speeds = on_nodes("write to", _write, sizes)
    writers = {node.id: node for node, speed in speeds.items() if speed}
    for node in speeds:
        if node.id not in writers:
            check.report(f"The {node} does not see the driver's files in {path}.", REMEDY, node)
    unseen = on_nodes("read", _unseen, {node: (node.id, [*writers]) for node in writers.values()})
    for node, names in unseen.items():
        if names:
            message = f"The {node} does not see the file that {writers[names[0]]} wrote in {path}."
            check.report(message, REMEDY, node)
    faulty = {problem.node for problem in check.problems}
    for node in first:
        gb_s = speeds[node] / 1e9 if node.id in writers else None
        result = "ok" if node in unseen and node.id not in faulty else "failed"
        check.measurements.append(location_of(node) | {"write_gb_s": gb_s, "result": result})


@contextmanager
def _scratch_folder(path: str, check: Check) -> Iterator[Path]:
    """Makes a hidden folder in `path` with a marker in it, and removes it after the block."""
    folder = as_path(path) / f".doctor-{uuid.uuid4().hex[:12]}"
    with ExitStack() as stack:
        with storage_errors(path):
            check_bucket(path)
            if not is_url(path):
                for parent in reversed(folder.parents):
                    if not parent.exists():
                        stack.callback(_remove_if_empty, parent)
                folder.mkdir(parents=True)
                stack.callback(_remove, folder, check)
            (folder / MARKER).write_bytes(b"")
            if is_url(path):
                stack.callback(_remove, folder, check)
        yield folder


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):  # A run may have started there meanwhile.
        folder.rmdir()


def _remove(folder: Any, check: Check) -> None:
    try:
        if is_url(str(folder)):
            for name in folder.fs.find(folder.path):
                folder.fs.rm_file(name)  # Unlike `rm`, this raises if S3 denies it.
        else:
            shutil.rmtree(folder)
    except Exception as error:  # An S3 client raises many types of exception.
        remedy = "Remove it, and allow deleting there, or a run could not remove old checkpoints."
        check.report(f"The driver cannot remove {folder}: {str(error).rstrip('.')}.", remedy)


def _write(_grid: object, folder: Path, name: str, size: int) -> float | None:
    """Returns the bytes written per second, or None if the driver's marker is not there."""
    if not (folder / MARKER).exists():
        return None
    block = name.encode() + os.urandom(min(size, BLOCK_BYTES))
    started, written = time.perf_counter(), 0
    with (folder / name).open("wb") as file:
        while not written or (written < size and time.perf_counter() - started < WRITE_SECONDS):
            written += file.write(block)
        if not is_url(str(folder)):
            file.flush()
            os.fsync(file.fileno())
    return written / (time.perf_counter() - started)


def _unseen(_grid: object, folder: Path, node_id: str, names: Sequence[str]) -> list[str]:
    """Returns the `names` that this node cannot list, or the next one if it reads back wrongly."""
    listed = {file.name for file in folder.iterdir()}
    if missing := [name for name in names if name not in listed]:
        return missing
    following = names[(names.index(node_id) + 1) % len(names)]
    with (folder / following).open("rb") as file:
        return [] if file.read(len(following)) == following.encode() else [following]
