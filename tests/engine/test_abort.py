"""A whole recovery without Ray. The test is the driver, and files are the snapshot store."""

import os
import pickle
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from orchestrator.engine.job import Stepped
from orchestrator.engine.loop import Loop
from orchestrator.engine.snapshots import Snapshots
from orchestrator.engine.trainer import Requests, Trainer
from orchestrator.state.ledger import newest_whole
from orchestrator.state.snapshot import Snapshot
from tests.support.ranks import Placement, Ranks, abort_groups
from tests.support.reference import assert_same_curve, single_process
from tests.support.runs import Run, layout, random_rows

STEPS, FAILING_STEP = 5, 3


class FileSink:
    """Keeps each part of a snapshot in a file, which outlives the rank that wrote it."""

    def __init__(self, folder):
        self._folder = folder

    def keep(self, part, arrays, oldest):
        (draft := self._folder / part.name).write_bytes(pickle.dumps((part, arrays)))
        draft.rename(draft.with_suffix(".part"))

    def is_busy(self):
        return False

    def newest(self, step=STEPS):
        """Returns the newest complete snapshot up to that step, or None."""
        kept = [pickle.loads(file.read_bytes()) for file in self._folder.glob("*.part")]
        arrays = {part.name: values for part, values in kept}
        parts = [("here", part) for part, _ in kept if part.moment.step <= step]
        whole = newest_whole(parts, recorded=STEPS)

        def fetch(wanted):
            return [arrays[place.part][place.number][slices] for place, slices in wanted]

        return whole and Snapshot(whole, fetch)


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline, "the other processes never got there"
        time.sleep(0.02)


def _fail_in_mid_step(trainer, folder, fault):
    def hook(*_):
        if trainer.progress.step + 1 == FAILING_STEP:
            wait_for(FileSink(folder).newest)
            time.sleep(0.5)  # by then the others wait for this rank in a collective
            (folder / "failed").touch()
            os.kill(os.getpid(), fault)

    trainer.stages[0].layers[0].register_forward_hook(hook)


def _halt_and_abort(grid, folder, halted):
    """As under the driver, every survivor is halted before the first one aborts."""
    wait_for((folder / "failed").exists)
    time.sleep(0.5)
    halted.set()
    (folder / f"{grid.rank}.halted").touch()
    wait_for(lambda: len(list(folder.glob("*.halted"))) == grid.layout.gpus - 1)
    abort_groups()


def _until_the_failure(grid, job, folder, fault):
    halted, reports = threading.Event(), []
    trainer = Trainer(job, grid, halted.is_set)
    trainer.restore(None)
    snapshots = Snapshots(trainer, FileSink(folder), 0)
    aborter = threading.Thread(target=_halt_and_abort, args=(grid, folder, halted), daemon=True)
    if grid.rank == grid.layout.gpus - 1:
        _fail_in_mid_step(trainer, folder, fault)
    else:
        aborter.start()
    try:
        Loop(trainer, "first", reports.append, Requests, snapshots).run()
    except Exception:
        if not (folder / "failed").exists():
            raise
    aborter.join()
    return os.getpid(), trainer.progress.step, _metrics(reports)


def _from_the_snapshot(grid, job, folder, step):
    trainer, reports = Trainer(job, grid), []
    trainer.restore(FileSink(folder).newest(step))
    Loop(trainer, "second", reports.append, Requests).run()
    return os.getpid(), dist.get_backend(), _metrics(reports)


def _metrics(reports):
    return [report.metrics for report in reports if isinstance(report, Stepped)]


@pytest.mark.parametrize(
    ("fault", "before", "after"),
    [
        pytest.param(signal.SIGKILL, layout(dp=2, pp=2, zero=1), layout(dp=3, zero=3), id="killed"),
        pytest.param(signal.SIGSTOP, layout(dp=3, zero=3), layout(tp=2), id="frozen"),
    ],
)
def test_the_survivors_abort_form_new_groups_and_keep_the_curve(
    tmp_path, llama, fault, before, after
):
    run = Run.create(tmp_path, llama, random_rows(), {"train.steps": STEPS})
    (folder := tmp_path / "shared").mkdir()
    ranks = Ranks(Placement.of(before.gpus))
    try:
        ranks.start(before, f"{folder}/first", _until_the_failure, run.job, folder, fault)
        pids, steps, early = zip(*ranks.results(after.gpus), strict=True)
        restored = FileSink(folder).newest().progress.step
        ranks.start(after, f"{folder}/second", _from_the_snapshot, run.job, folder, restored)
        later_pids, backends, late = zip(*ranks.results(after.gpus), strict=True)
    finally:
        ranks.kill()
    assert set(steps) == {FAILING_STEP - 1} and 0 < restored < FAILING_STEP
    assert later_pids == pids
    assert set(backends) == {"nccl" if torch.cuda.is_available() else "gloo"}
    history, _ = single_process(llama, random_rows(), steps=STEPS)
    assert_same_curve(early[0][:restored] + late[0], history)
