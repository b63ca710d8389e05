"""Even shares of the state, copies that overlap with the next step, and refused snapshots."""

import gc
import queue
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.engine import snapshots, staging
from orchestrator.engine.job import Protected, Saved, SnapshotRefused, Stepped, Unprotected
from orchestrator.engine.loop import Loop
from orchestrator.engine.snapshots import Snapshots
from orchestrator.engine.trainer import Requests, Trainer
from orchestrator.state.boxes import Box
from orchestrator.state.checkpoint import Checkpoint
from orchestrator.state.snapshot import Snapshot, extent_of
from tests.engine.test_recovery import ListVault, _fetch_from, whole_of
from tests.support.ranks import on_ranks
from tests.support.runs import Run, layout, random_rows, save_model


def _own_extents(grid, job):
    return [extent_of(box) for box in Trainer(job, grid).boxes(once=True)]


def test_ranks_save_each_number_once_and_even_shares_of_a_large_embedding(tmp_path):
    """The tied embedding is three quarters of the model."""
    model = save_model(tmp_path / "m", vocab_size=4001)
    run = Run.create(tmp_path, model, random_rows())
    (alone,) = on_ranks(layout(), _own_extents, run.job, shared=True)
    total = sum(torch.Size(extent.shape).numel() for extent in alone)
    for degrees in ({"dp": 4}, {"tp": 4}, {"dp": 4, "zero": 1, "shard": 2}, {"dp": 2, "pp": 2}):
        times_saved = {extent.name: torch.zeros(extent.shape) for extent in alone}
        for extents in on_ranks(layout(**degrees), _own_extents, run.job, shared=True):
            for name, shape, offset, size, _ in extents:
                times_saved[name][Box(name, shape, offset, torch.empty(size)).slices] += 1
            share = sum(torch.Size(extent.size).numel() for extent in extents) / total
            assert share < (0.27 if "pp" in degrees else 0.252), degrees  # 5 layers on 2 stages
        assert all(counts.eq(1).all() for counts in times_saved.values()), degrees


class LateStream(TorchDispatchMode):
    """Stands in for CUDA's streams and events. A copy on the side stream runs only when the
    compute stream waits for it, so an update that did not wait would get into the copy."""

    def __init__(self):
        super().__init__()
        self.copies, self.events, self.late_copies = [], [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is torch.ops.aten.copy_.default
        self.copies.append(args[:2])
        return args[0]

    def run(self):
        for target, source in self.copies:
            target.copy_(source)
        for event in self.events:
            event.set()
        self.late_copies += len(self.copies)
        self.copies, self.events = [], []

    def Event(self):
        self.events.append(done := threading.Event())
        return SimpleNamespace(record=id, wait=self.run, synchronize=lambda: done.wait(60))

    @contextmanager
    def stream(self, _stream):
        with self:
            yield

    def current_stream(self):
        return None


def _count_passes(module, _inputs):
    module.passes += 1


def _train_with_late_copies(grid, job):
    trainer, reports, states, threads = Trainer(job, grid), [], {}, set()
    layer = trainer.stages[0].layers[0]
    layer.register_buffer("passes", torch.full((3,), 0.5, dtype=torch.bfloat16))
    layer.register_forward_pre_hook(_count_passes)
    trainer.restore(None)
    del trainer._stages_with_buffers
    trainer.stager.is_async, trainer.stager._runtime = True, (stream := LateStream())
    snapshots.SHARE_OF_TIME["cpu"] = float("inf")
    kept = defaultdict(ListVault)

    def keep(part, arrays, _oldest):
        threads.add(threading.current_thread())
        kept[part.moment.step].keep(part, arrays, None)

    def report(report):
        reports.append(report)
        if isinstance(report, Stepped):
            states[report.metrics["step"]] = {b.name: b.data.clone() for b in trainer.boxes()}
            own.wait_until_sent()

    own = Snapshots(trainer, SimpleNamespace(keep=keep, is_busy=bool), 0)
    addresses = [box.data.data_ptr() for box in own._host_copy.boxes()]
    Loop(trainer, "a", report, Requests, own).run()
    assert addresses == [box.data.data_ptr() for box in own._host_copy.boxes()]
    assert threads and threading.current_thread() not in threads
    assert stream.late_copies == 5 * len(trainer.own_state)  # two snapshots and three checkpoints
    own.hand_over(range(len(own.offer().extents)))
    saved = [report for report in reports if isinstance(report, Saved)]
    as_arrays = {s: {n: t.float().numpy() for n, t in state.items()} for s, state in states.items()}
    return as_arrays, {step: vault.kept for step, vault in kept.items()}, saved


def test_copies_that_overlap_with_the_next_step_hold_exactly_one_step(tmp_path, llama):
    """The model has a bf16 buffer that each forward pass changes."""
    settings = {"train.steps": 4, "checkpoint.every_steps": 1, "checkpoint.keep": 9}
    run = Run.create(tmp_path, llama, random_rows([5, 9]), settings | {"train.global_batch": 2})
    ((states, kept, saved),) = on_ranks(layout(), _train_with_late_copies, run.job, cpu=True)
    assert (sorted(kept), len(saved)) == ([1, 3, 4], 4)
    sources = [Snapshot(whole_of(parts), _fetch_from(parts)) for parts in kept.values()]
    assert {box.data.dtype for box in sources[0].boxes()} == {torch.float32, torch.bfloat16}
    sources += [Checkpoint(run.job.shelf.publish(s.draft, s.progress)) for s in saved]
    for source in sources:
        state = states[source.progress.step]
        assert state["model.model.layers.0.passes"][0] == source.progress.step + 0.5
        boxes = [Box.whole(name, torch.empty(array.shape)) for name, array in state.items()]
        source.fill_all(boxes)
        assert all(box.data.equal(torch.tensor(state[box.name])) for box in boxes)


def test_memory_stays_pinned_for_as_long_as_a_view_of_it_lives(monkeypatch, caplog):
    registered, unregistered, errors = [], queue.SimpleQueue(), [2, 0]

    def register(address, size, _flags):
        registered.append((address, size))
        return errors.pop()

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregistered.put)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "set_device", id)
    view = staging._host_bytes(5000, torch.device("cuda", 0))[100:]
    gc.collect()
    assert registered == [(view.data_ptr() - 100, 5000)] and unregistered.empty()
    del view
    assert unregistered.get(timeout=60) == registered[0][0] and not caplog.text
    assert staging._host_bytes(8, torch.device("cuda", 0)).fill_(1).sum() == 8
    assert "CUDA error 2 while pinning" in caplog.text and unregistered.empty()


def _train_with_a_refusing_vault(grid, job):
    snapshots.SHARE_OF_TIME["cpu"], snapshots.RETRY_SECONDS = float("inf"), 0
    trainer, reports, oldest_by_step, vault = Trainer(job, grid), [], {}, ListVault()
    trainer.restore(None)
    marker = job.shelf.folder.with_name("kept")

    def keep(part, arrays, oldest):
        oldest_by_step[part.moment.step] = oldest and oldest.step
        if grid.rank == 1 and part.moment.step == 1:
            time.sleep(0.3)
            marker.touch()
        if grid.rank == 1 and 2 <= part.moment.step <= 6:
            raise SnapshotRefused("the store is füll.")
        vault.keep(part, arrays, oldest)

    def asked():
        is_timed = loop.stepping_since is not None
        assert not is_timed or marker.exists(), "a step is timed while a peer takes its snapshot"
        return Requests()

    own = Snapshots(trainer, SimpleNamespace(keep=keep, is_busy=bool), 0)
    (loop := Loop(trainer, "", reports.append, asked, own)).run()
    return [r for r in reports if isinstance(r, Protected | Unprotected)], oldest_by_step


def test_a_refused_snapshot_is_reported_once_and_tried_again(tmp_path, llama):
    settings = {"train.steps": 10, "train.global_batch": 2}
    run = Run.create(tmp_path, llama, random_rows([4, 5]), settings)
    first, second = on_ranks(layout(dp=2), _train_with_a_refusing_vault, run.job, cpu=True)
    assert first[0] == [Protected(), Unprotected("the store is füll.")]
    # Every rank keeps the last complete snapshot, of step 1, until that of step 8 is complete.
    assert first[1] == second[1] == {1: None, 2: 1, 4: 1, 6: 1, 8: 1, 9: 8}
