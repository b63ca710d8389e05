"""These tests cover how fast paths are chosen, that they are exact, and how they are dropped."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.engine.loop import TrainLoop
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.protocol.reports import KernelsDropped
from strategies.kernels import attention, logprobs
from strategies.kernels.options import KernelOptions, LogitTransform
from strategies.verify.kernels import check_kernels
from tests.support.ranks import on_ranks
from tests.support.reference import assert_matches, assert_same_curve, single_process
from tests.support.runs import Run, layout, random_rows, save_model

PACKED = {"data.pack": True, "train.global_batch": 7}
PLAIN = KernelOptions(LogitTransform(), fused_attention=True, packed=True, has_dropout=False)
GPT_OSS = {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6}
FAST_OPERATIONS = {"cpu_varlen_attention", "_grouped_mm"}


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("llama", {}, {}),
        ("llama", {"attention_dropout": 0.1}, {"has_dropout": True}),
        ("mistral", {}, {"windowed": True}),
        ("granite", {"logits_scaling": 4.0}, {"fused_loss": LogitTransform(0.25)}),
        (
            "gemma2",
            {"final_logit_softcapping": 2.0},
            {"fused_loss": LogitTransform(1.0, 2.0), "windowed": True, "modifies_scores": True},
        ),
        ("gpt_oss", GPT_OSS, {"grouped_experts": True, "windowed": True, "modifies_scores": True}),
        ("phi", {}, {"fused_loss": None}),  # Its head has a bias.
    ],
)
def test_the_fast_paths_are_found_by_running_the_model(tmp_path, family, changes, expected):
    model = save_model(tmp_path / "m", family, num_hidden_layers=2, **changes)
    run = Run.create(tmp_path, model, random_rows(), PACKED)
    assert run.spec.kernels == replace(PLAIN, **expected)


class _OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        self.names.append(operation.overloadpacket.__name__)
        return operation(*args, **kwargs or {})


def _train_and_record(grid, spec, before=None):
    """Returns the curve, the operations of the last step, and the paths that were dropped."""
    if before:
        before(grid)
    trainer = Trainer(spec, grid)
    trainer.restore(None)
    metrics = [trainer.step(ControlFlags())[0] for _ in range(2)]
    with _OperatorRecorder() as operations:
        metrics.append(trainer.step(ControlFlags())[0])
    return metrics, operations.names, trainer.fallback.dropped


@pytest.mark.parametrize(
    ("family", "changes"), [("gemma2", {"final_logit_softcapping": 2.0}), ("gpt_oss", GPT_OSS)]
)
def test_a_layer_makes_one_attention_call_for_all_documents(tmp_path, family, changes):
    if family == "gpt_oss":  # Packing would change its balancing loss, which is computed per row.
        changes = changes | {"router_aux_loss_coef": 0.0}
    model = save_model(tmp_path / "m", family, num_hidden_layers=2, **changes)
    run = Run.create(tmp_path, model, random_rows(), PACKED)
    ((metrics, names, _),) = on_ranks(
        layout(2, micro_batch=7), _train_and_record, run.spec, cpu=True
    )
    assert_same_curve(metrics, single_process(model, random_rows())[0], keys=["loss", "grad_norm"])
    assert names.count("cpu_varlen_attention") == 2


def test_grouped_experts_never_read_a_tensor_on_the_host(tmp_path):
    model = save_model(tmp_path / "m", "mixtral", intermediate_size=48, num_hidden_layers=2)
    parallel_layout, syncing_ops = (
        layout(2, micro_batch=11),
        {"nonzero", "bincount", "_local_scalar_dense"},
    )
    found, expected = {}, single_process(model, random_rows())[0]
    for kernels in ("auto", "reference"):
        run = Run.create(tmp_path / kernels, model, random_rows(), {"train.kernels": kernels})
        ((metrics, names, _),) = on_ranks(parallel_layout, _train_and_record, run.spec, cpu=True)
        assert_same_curve(metrics, expected)
        # The operations between the first and the last router belong to the layers.
        in_layers = names[names.index("topk") : len(names) - names[::-1].index("topk")]
        found[kernels] = "_grouped_mm" in names, bool(syncing_ops & set(in_layers))
    assert found == {"auto": (True, False), "reference": (False, True)}


def test_the_reference_kernels_turn_every_fast_path_off(tmp_path, llama, reference):
    settings = PACKED | {"train.kernels": "reference", "train.compile": True}
    run = Run.create(tmp_path, llama, random_rows(), settings)
    assert run.spec.kernels == KernelOptions(packed=True)
    metrics, names, _ = on_ranks(layout(tp=2, micro_batch=7), _train_and_record, run.spec)[0]
    assert_same_curve(metrics, reference[0])
    assert not FAST_OPERATIONS & set(names)


def _in_small_chunks(_grid):
    logprobs.LOGITS_PER_CHUNK = 1000


@pytest.mark.parametrize(
    "fields",
    [
        {"tp": 2, "cp": 2},
        {"dp": 2, "zero": 3, "recompute": "full"},
        {"pp": 2, "pp_schedule": "gpipe"},
    ],
    ids=str,
)
def test_packed_documents_and_a_loss_in_chunks(tmp_path, llama, reference, fields):
    run = Run.create(tmp_path, llama, random_rows(), PACKED)
    assert run.spec.kernels == PLAIN
    assert_matches(run, layout(micro_batch=4, **fields), reference, before=_in_small_chunks)


def _ignore_windows_on_rank_1(grid):
    original = attention.varlen_attention
    if grid.rank == 1:
        attention.varlen_attention = lambda *a: original(*a[:-1], a[-1]._replace(window=None))


def _break_the_loss_on_rank_1(grid):
    def missing(*_):
        raise RuntimeError("no kernel image is available for execution on the device")

    if grid.rank == 1:
        logprobs._eager_passes = missing


@pytest.mark.parametrize(
    ("inject_fault", "path", "reason"),
    [
        (_ignore_windows_on_rank_1, "varlen attention", "on rank 1 its output differs from"),
        (_break_the_loss_on_rank_1, "fused loss", "on rank 1 it raised RuntimeError: no kernel"),
    ],
)
def test_a_path_that_fails_on_one_rank_is_dropped_by_all(tmp_path, inject_fault, path, reason):
    model = save_model(tmp_path / "m", "mistral", num_hidden_layers=2)
    run = Run.create(tmp_path, model, random_rows(), PACKED)
    expected = single_process(model, random_rows())
    for metrics, names, dropped in on_ranks(
        layout(2, tp=2, micro_batch=4), _train_and_record, run.spec, inject_fault, cpu=True
    ):
        assert_same_curve(metrics, expected[0])
        assert list(dropped) == [path] and dropped[path].startswith(reason)
        assert ("cpu_varlen_attention" in names) == (path != "varlen attention")


def _reports(grid, spec):
    _break_the_loss_on_rank_1(grid)
    trainer, reports = Trainer(spec, grid), []
    trainer.restore(None)
    TrainLoop(trainer, "test", reports.append, ControlFlags).run()
    return [list(report.reasons) for report in reports if isinstance(report, KernelsDropped)]


def test_the_driver_is_told_once_of_a_dropped_path(tmp_path, llama):
    run = Run.create(tmp_path, llama, random_rows())
    assert on_ranks(layout(dp=2, micro_batch=6), _reports, run.spec) == [[["fused loss"]], []]


def test_every_fast_path_passes_its_check():
    found = check_kernels(torch.device("cpu"), compile=False)
    assert found == dict.fromkeys(["varlen attention", "fused loss", "grouped experts"])


def test_fp8_rounds_more_than_bf16_and_learns_as_well(tmp_path):
    model = save_model(tmp_path / "m", intermediate_size=64, num_hidden_layers=2)
    parallel_layout = layout(2, tp=2, micro_batch=11)
    bf16, fp8 = (
        Run.create(tmp_path / name, model, random_rows(), {"train.precision": name}).train(
            parallel_layout
        )
        for name in ("bf16", "fp8")
    )
    assert_same_curve(
        fp8, bf16, tolerance=2**-4, keys=["loss", "grad_norm"]
    )  # This is e4m3's precision.
    assert abs(fp8[0]["grad_norm"] / bf16[0]["grad_norm"] - 1) > 1e-4
    assert fp8[-1]["loss"] < fp8[0]["loss"] - 0.05
