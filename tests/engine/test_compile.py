"""Compiled layers: how many graphs they make, and that they give the reference's curve.

Most of these trace with dynamo and AOTAutograd and leave out Inductor, which is slow on a CPU.
"""

import random
from dataclasses import replace

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from transformers.models.llama.modeling_llama import LlamaMLP

from orchestrator.engine.rendezvous import Meeting
from orchestrator.engine.trainer import Requests, Trainer
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, single_process
from tests.support.runs import Run, layout, random_rows, save_model

PACKED = {"data.pack": True, "train.global_batch": 7}
COMPILED = {"train.compile": True}


def _count_graphs(fails_at=None):
    """Returns a list that gets, for each graph of a layer, whether it has the attention.

    A graph whose code has the text `fails_at` does not compile.
    """
    graphs = []
    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph),
        partition_fn=torch._functorch.partitioners.min_cut_rematerialization_partition,
    )

    def count(graph, inputs):
        code = "".join(module.code for module in graph.modules())
        if fails_at and fails_at in code:
            counters["test"]["failed_graphs"] += 1
            raise RuntimeError("no compiler")
        if not torch.is_grad_enabled():  # The loss's graphs have no backward pass to trace.
            return graph.forward
        if "linear" in code or "addmm" in code:
            graphs.append("attention" in code or "varlen_attn" in code)
        return backend(graph, inputs)

    torch.compiler.set_stance(force_backend=count)
    return graphs


def _train(grid, job, steps=3, rank_1_fails_at=None):
    graphs = _count_graphs(rank_1_fails_at if grid.rank == 1 else None)
    trainer, metrics, counts = Trainer(job, grid), [], []
    trainer.restore(None)
    for _ in range(steps):
        metrics.append(trainer.step(Requests())[0])
        counts.append(counters["stats"]["unique_graphs"])
    return metrics, graphs, counts, trainer.fallback.dropped


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tp": 2, "dp": 2, "zero": 3, "micro_batch": 1},
        {"tp": 2, "sequence_parallel": True, "recompute": "selective"},
        {"cp": 2, "recompute": "full"},
    ],
    ids=str,
)
def test_a_packed_layer_is_one_graph_for_all_layers(tmp_path, llama, reference, fields):
    run = Run.create(tmp_path, llama, random_rows(), PACKED | COMPILED)
    for metrics, graphs, _, dropped in on_ranks(
        layout(**{"micro_batch": 7} | fields), _train, run.job
    ):
        assert_same_curve(metrics, reference[0])
        assert (graphs, dropped) == ([True], {})


@pytest.mark.parametrize(
    ("family", "changes", "fields", "kinds"),
    [
        ("gemma2", {}, {}, 2),  # with and without a window
        ("mixtral", {"intermediate_size": 48}, {"recompute": "full"}, 1),
    ],
)
def test_other_families_make_one_graph_for_each_kind_of_layer(
    tmp_path, family, changes, fields, kinds
):
    model = save_model(tmp_path / "m", family, **changes)
    run = Run.create(tmp_path, model, random_rows(), COMPILED)
    ((metrics, graphs, _, dropped),) = on_ranks(layout(micro_batch=11, **fields), _train, run.job)
    assert_same_curve(metrics, single_process(model, random_rows())[0])
    assert (graphs, dropped) == ([True] * kinds, {})


@pytest.mark.parametrize("settings", [{"lora.rank": 4}, {"train.precision": "fp8"}], ids=str)
def test_adapters_and_fp8_stay_inside_the_graph(tmp_path, settings):
    model = save_model(tmp_path / "m", intermediate_size=64, num_hidden_layers=2)
    how, settings = layout(2, tp=2, micro_batch=7), PACKED | settings
    run = Run.create(tmp_path / "a", model, random_rows(), settings | COMPILED)
    metrics, graphs, _, dropped = on_ranks(how, _train, run.job)[0]
    uncompiled = Run.create(tmp_path / "b", model, random_rows(), settings).train(how)
    assert_same_curve(metrics, uncompiled, keys=["loss", "grad_norm"])
    assert (graphs, dropped) == ([True], {})


def _fail_after_the_experts(grid, job):
    """Only the graph that follows the experts takes the residual as an input."""
    return *_train(grid, job, rank_1_fails_at="l_residual_"), counters["test"]["failed_graphs"]


def test_layers_are_compiled_around_the_all_to_all_and_a_failure_does_not_repeat_it(tmp_path):
    model = save_model(tmp_path / "m", "mixtral", intermediate_size=48, num_hidden_layers=2)
    run = Run.create(tmp_path, model, random_rows(), COMPILED)
    ranks = on_ranks(layout(2, dp=2, ep=2, micro_batch=6), _fail_after_the_experts, run.job)
    expected = single_process(model, random_rows())[0]
    for rank, (metrics, graphs, counts, dropped, failed_graphs) in enumerate(ranks):
        assert_same_curve(metrics, expected)
        assert any(graphs) and not dropped and counts[0] == counts[-1]
        assert bool(failed_graphs) == (rank == 1)


@pytest.mark.parametrize("pack", [True, False])
def test_nothing_is_compiled_after_the_first_steps_of_changing_lengths(tmp_path, pack):
    draw = random.Random(0)
    rows = random_rows([int(2 ** draw.uniform(1, 8.9)) for _ in range(300)])
    model = save_model(tmp_path / "m", num_hidden_layers=2, max_position_embeddings=512)
    keys = {"data.pack": pack, "data.seq_len": 512, "train.global_batch": 3, "train.steps": 55}
    run = Run.create(tmp_path, model, rows, COMPILED | keys)
    ((metrics, graphs, counts, _),) = on_ranks(layout(2, micro_batch=2), _train, run.job, 55)
    assert len({(line["tokens"], line["attended_pairs"]) for line in metrics[5:]}) > 25
    assert all(graphs) and graphs and counts[4] == counts[-1]


def _train_then_shrink(grid, job, folder):
    """Two replicas of a TP pair train. Then one pair forms new groups, and trains again."""
    graphs = _train(grid, job)[1]
    grid["world"].all_reduce(torch.zeros(1, device=grid.device)).item()
    if grid.rank >= 2:
        return None
    (meeting := Meeting()).leave()
    smaller = meeting.join(replace(grid.layout, dp=1), grid.rank, grid.device, f"{folder}/again")
    trainer = Trainer(job, smaller)
    trainer.restore(None)
    return [trainer.step(Requests())[0] for _ in range(3)], graphs


def test_a_new_plan_with_the_same_sizes_compiles_nothing(tmp_path, llama, reference):
    run = Run.create(tmp_path, llama, random_rows(), PACKED | COMPILED)
    how = layout(dp=2, tp=2, micro_batch=1)
    metrics, graphs = on_ranks(how, _train_then_shrink, run.job, tmp_path)[0]
    assert_same_curve(metrics, reference[0])
    assert graphs == [True]


def _fail_in_the_loss_after_its_check(grid, job):
    _count_graphs()
    trainer = Trainer(job, grid)
    trainer.restore(None)
    assert not trainer.fallback.dropped
    _count_graphs("logsumexp" if grid.rank == 1 else None)
    return [trainer.step(Requests())[0] for _ in range(3)], None, None, trainer.fallback.dropped


def _fail_in_a_layer(grid, job):
    return _train(grid, job, rank_1_fails_at="linear")


@pytest.mark.parametrize("train", [_fail_in_a_layer, _fail_in_the_loss_after_its_check])
def test_a_compiler_that_fails_on_one_rank_is_dropped_by_all(tmp_path, llama, reference, train):
    run = Run.create(tmp_path, llama, random_rows(), PACKED | COMPILED)
    for metrics, _, _, dropped in on_ranks(layout(dp=2, micro_batch=4), train, run.job):
        assert_same_curve(metrics, reference[0])
        assert dropped == {"compiled layers": "on rank 1 it raised RuntimeError: no compiler"}


def _with_inductor(grid, job):
    # Code without vector instructions builds in a fraction of the time.
    torch._inductor.config.cpp.vec_isa_ok = False
    trainer = Trainer(job, grid)
    trainer.restore(None)
    metrics = [trainer.step(Requests())[0] for _ in range(3)]
    return metrics, trainer.fallback.dropped, dict(counters["inductor"]), counters["graph_break"]


def test_inductor_gives_the_curve_under_tp(tmp_path, llama, reference):
    run = Run.create(tmp_path, llama, random_rows(), PACKED | COMPILED)
    how = layout(tp=2, sequence_parallel=True, micro_batch=7)
    metrics, dropped, inductor, breaks = on_ranks(how, _with_inductor, run.job, timeout=600)[0]
    assert_same_curve(metrics, reference[0])
    assert not dropped and not breaks
    assert inductor.get("fxgraph_cache_miss", 0) + inductor.get("fxgraph_cache_hit", 0) >= 4


def _with_a_graph_break(grid, job):
    forward = LlamaMLP.forward

    def after_a_break(self, hidden):
        torch._dynamo.graph_break()
        return forward(self, hidden)

    LlamaMLP.forward = after_a_break
    return _with_inductor(grid, job)


def test_inductor_gives_the_curve_with_a_graph_break_and_selective_recompute(
    tmp_path, llama, reference
):
    run = Run.create(tmp_path, llama, random_rows(), PACKED | COMPILED)
    how = layout(recompute="selective", micro_batch=7)
    ((metrics, dropped, _, breaks),) = on_ranks(how, _with_a_graph_break, run.job, timeout=600)
    assert_same_curve(metrics, reference[0])
    assert breaks and not dropped
