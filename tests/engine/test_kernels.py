"""The faster ways give the same numbers. The other tests of parity use the first two as well."""

import pytest
import torch
from strategies.tuning import Tuning
from torch._dynamo.utils import counters

from orchestrator.engine.trainer import Requests, Trainer
from strategies import head
from tests.support.ranks import on_ranks
from tests.support.reference import assert_matches, assert_same_curve
from tests.support.runs import Run, layout, random_rows, save_model

PACKED = {"data.pack": True, "train.global_batch": 7}


@pytest.mark.parametrize(
    ("family", "changes", "fused_loss", "by_document"),
    [
        ("llama", {}, True, True),
        ("mistral", {}, True, False),  # its window
        ("granite", {"logits_scaling": 1.0001}, False, True),
        ("gemma2", {}, False, False),
    ],
)
def test_a_shortcut_is_taken_only_where_it_is_exact(
    tmp_path, family, changes, fused_loss, by_document
):
    run = Run.create(tmp_path, save_model(tmp_path / "m", family, **changes), random_rows(), PACKED)
    assert run.job.tuning == Tuning(fused_loss, by_document)


def _in_small_chunks(_grid):
    head.LOGITS_AT_ONCE = 1000


@pytest.mark.parametrize("fields", [{"tp": 2, "cp": 2}, {"dp": 2, "zero": 3, "recompute": "full"}])
def test_packed_documents_and_a_loss_in_chunks(tmp_path, llama, reference, fields):
    run = Run.create(tmp_path, llama, random_rows(), PACKED)
    assert_matches(run, layout(**fields), reference, before=_in_small_chunks)


def _compiled_twice(grid, job):
    """Tracing is what we can get wrong, so the slow code generator is left out."""
    torch.compiler.set_stance(force_backend="aot_eager")
    graphs = []
    for _ in range(2):
        trainer = Trainer(job, grid)
        trainer.restore(None)
        metrics = [trainer.step(Requests())[0] for _ in range(3)]
        graphs.append(counters["stats"]["unique_graphs"])
    return metrics, graphs


def test_compiled_layers_give_the_curve_and_a_new_plan_compiles_nothing(tmp_path, llama, reference):
    run = Run.create(tmp_path, llama, random_rows(), {"train.compile": True})
    metrics, (first, second) = on_ranks(
        layout(tp=2, micro_batch=11, recompute="full"), _compiled_twice, run.job
    )[0]
    assert_same_curve(metrics, reference[0])
    assert 0 < first == second


def test_fp8_rounds_more_than_bf16_and_learns_as_well(tmp_path):
    pytest.importorskip("torchao")
    model = save_model(tmp_path / "m", intermediate_size=64, num_hidden_layers=2)
    bf16, fp8 = (
        Run.create(tmp_path / name, model, random_rows(), {"train.precision": name}).train(how)
        for name, how in {
            "bf16": layout(2, tp=2, micro_batch=11),
            "fp8": layout(2, tp=2, micro_batch=11),
        }.items()
    )
    assert_same_curve(fp8, bf16, tolerance=2**-4, keys=["loss", "grad_norm"])  # e4m3's rounding
    assert abs(fp8[0]["grad_norm"] / bf16[0]["grad_norm"] - 1) > 1e-4
    assert fp8[-1]["loss"] < fp8[0]["loss"] - 0.05
