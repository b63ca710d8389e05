"""The host stager on CUDA's real streams. Only `python -m benchmarks.gpu` collects this file."""

import torch

from orchestrator.engine.trainer import ControlFlags, Trainer
from tests.support.ranks import on_ranks
from tests.support.runs import layout

DELAY_CYCLES = 4 * 10**9
"""This is about 2 s, which is far longer than a step of the small model."""


def _copy_during_a_step(grid, spec):
    trainer = Trainer(spec, grid)
    trainer.restore(None)
    trainer.step(ControlFlags())
    before = [shard.data.to("cpu", copy=True) for shard in trainer.saved_shards]
    host = trainer.stager.allocate(trainer.saved_shards)
    is_pinned = all(shard.data.is_pinned() for shard in host.shards())
    if grid.device.type == "cuda":  # An update that did not wait would now overtake the copy.
        with torch.cuda.stream(trainer.stager._stream):
            torch.cuda._sleep(DELAY_CYCLES)
    staged = trainer.stage(host)
    trainer.step(ControlFlags())
    after = [shard.data for shard in trainer.saved_shards]
    return trainer.stager.is_async, is_pinned, before, [shard.data for shard in staged()], after


def test_the_next_update_waits_for_a_late_copy_to_pinned_memory(run):
    ((is_async, is_pinned, before, copied, after),) = on_ranks(
        layout(), _copy_during_a_step, run.spec
    )
    assert is_async == is_pinned == torch.cuda.is_available()
    torch.testing.assert_close(copied, before, rtol=0, atol=0)
    assert not any(map(torch.equal, before, after))
