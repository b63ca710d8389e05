"""These tests run a GPU's default step: bf16, packed rows, every fast path, and Inductor.

The other tests of layouts use fp32, for which CUDA has no FlashAttention. Only `python -m
benchmarks.gpu` collects this file, and its rehearsal on a CPU skips Inductor.
"""

import pytest
import torch
from torch._dynamo.utils import counters

from orchestrator.engine.trainer import ControlFlags, Trainer
from strategies.verify.kernels import check_kernels
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, single_process
from tests.support.runs import Run, layout, random_rows, save_model

SETTINGS = {
    "train.precision": "bf16",
    "train.compile": True,
    "data.pack": True,
    "train.global_batch": 7,
}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
CASES = [
    ("llama", {}),
    ("llama", {"tp": 2, "sequence_parallel": True, "recompute": "selective"}),
    ("llama", {"cp": 2, "zero": 3, "offload": "cpu", "recompute": "full"}),
    ("llama", {"dp": 2, "pp": 2, "tp": 2, "zero": 1}),
    ("gemma3_text", {"dp": 2, "zero": 3}),  # It has sliding windows.
    ("gemma2", {"dp": 2, "zero": 2}),  # It has soft caps, which need flex_attention.
    ("mixtral", {}),
    ("mixtral", {"dp": 2, "ep": 2}),
]


def _choose_backend(grid):
    if grid.device.type == "cpu":
        torch.compiler.set_stance(force_backend="eager")


def _check(grid):
    _choose_backend(grid)
    return check_kernels(grid.device)


def test_every_fast_path_passes_its_check_on_the_device():
    (reasons,) = on_ranks(layout(), _check)
    assert {"fused loss", "compiled layers", "grouped experts"} < reasons.keys()
    assert reasons == dict.fromkeys(reasons)


def _train(grid, spec):
    _choose_backend(grid)
    trainer = Trainer(spec, grid)
    trainer.restore(None)
    checked = counters["stats"]["unique_graphs"]
    metrics = [trainer.step(ControlFlags())[0] for _ in range(3)]
    return metrics, trainer.fallback.dropped, counters["stats"]["unique_graphs"] - checked


@pytest.mark.parametrize(
    ("family", "fields"), CASES, ids=[f"{name}: {layout(2, **fields)}" for name, fields in CASES]
)
def test_the_tuned_step_tracks_fp32(tmp_path, family, fields):
    # Packing changes the balancing loss, which is computed per row.
    changes = {"router_aux_loss_coef": 0.0} if family == "mixtral" else {}
    model = save_model(tmp_path / "m", family, **SIZES, **changes)
    run = Run.create(tmp_path, model, random_rows(), SETTINGS)
    assert run.spec.kernels.fused_attention and run.spec.kernels.fused_loss
    expected = single_process(model, random_rows())[0]
    parallel_layout = layout(2, micro_batch=1, **fields)
    for metrics, dropped, graphs in on_ranks(parallel_layout, _train, run.spec):
        assert not dropped and graphs
        assert_same_curve(metrics, expected, 4 * 2**-8, ["loss", "grad_norm", "target_tokens"])
