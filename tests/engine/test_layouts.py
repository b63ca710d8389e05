"""Schedules, families and mixed layouts, each against the single-process loop."""

import random
from functools import cache

import pytest

from tests.support.reference import (
    assert_matches,
    assert_same_curve,
    assert_same_weights,
    single_process,
)
from tests.support.runs import FAMILIES, Run, layout, random_rows, save_model, save_rows

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble"]
HELD_OUT = random_rows([7, 20, 4])


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @cache
    def model_and_reference(name):
        model = save_model(tmp_path_factory.mktemp(name), name)
        return model, single_process(model, random_rows(), held_out=HELD_OUT)

    return model_and_reference


@pytest.fixture
def check(family, tmp_path):
    def check(name, **fields):
        model, reference = family(name)
        assert_matches(evaluated(tmp_path, model), split(**fields), reference)

    return check


def evaluated(folder, model, settings=None):
    """After every step, so that an evaluation that disturbed training would show."""
    held_out = {"data.eval_path": str(save_rows(folder / "held_out.jsonl", HELD_OUT))}
    return Run.create(folder, model, random_rows(), held_out | (settings or {}))


def split(**fields):
    return layout(chunks=2 if fields.get("pp_schedule") == "interleaved" else 1, **fields)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedule(check, schedule):
    check("llama", dp=2, pp=2, zero=2, pp_schedule=schedule)


@pytest.mark.parametrize("name", FAMILIES)
def test_family_under_pp_with_zero_3(check, name):
    check(name, dp=2, pp=2, zero=3)


@pytest.mark.parametrize("name", FAMILIES)
def test_family_under_tp(check, name):
    check(name, tp=2, micro_batch=4)


def sampled(count):
    choose, found = random.Random(7).choice, []
    while len(found) < count:
        name = choose(list(FAMILIES))
        dp, pp, tp, cp, zero = choose([1, 2, 4]), *(choose([1, 2]) for _ in "ptc"), choose(range(4))
        fields = {
            "dp": dp,
            "pp": pp,
            "tp": tp,
            "cp": cp,
            "ep": choose([1, min(dp, 2)]) if "num_experts_per_tok" in FAMILIES[name] else 1,
            "zero": zero,
            "shard": choose([dp, min(dp, 2)]) if zero else 1,
            "micro_batch": choose([2, 3, 4]),
            "sequence_parallel": tp > 1 and choose([False, True]),
            "pp_schedule": choose(SCHEDULES) if pp > 1 else "1f1b",
            "recompute": choose(["none", "selective", "full"]),
            "offload": choose(["none", "cpu", "disk"]),
        }
        if 4 <= dp * pp * tp * cp <= 8:
            found.append((name, fields))
    return found


MIXED = [
    ("llama", {"cp": 2, "tp": 2, "sequence_parallel": True}),
    ("gemma2", {"cp": 3, "pp": 2, "zero": 3}),
    ("gpt2", {"cp": 2, "tp": 2, "pp_schedule": "zero_bubble"}),
    ("phi3", {"tp": 4, "sequence_parallel": True}),
    ("qwen3", {"tp": 2, "dp": 2, "zero": 3, "sequence_parallel": True, "recompute": "selective"}),
    ("qwen3_moe", {"dp": 2, "ep": 2, "pp": 2, "zero": 3, "recompute": "full"}),
    ("qwen3_moe", {"dp": 2, "ep": 2, "cp": 2, "zero": 2, "recompute": "selective"}),
    ("mixtral", {"dp": 2, "ep": 2, "tp": 2, "sequence_parallel": True}),
    ("mixtral", {"dp": 4, "ep": 2, "pp": 2, "zero": 3, "pp_schedule": "zero_bubble"}),
    ("llama", {"pp": 2, "dp": 2, "zero": 3, "offload": "disk"}),
    ("llama", {"pp": 4, "offload": "cpu", "micro_batch": 1, "pp_schedule": "zero_bubble"}),
    *sampled(8),
]


@pytest.mark.parametrize(("name", "fields"), MIXED, ids=[f"{n}: {split(**f)}" for n, f in MIXED])
def test_mixed_layout(check, name, fields):
    check(name, **fields)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("llama", {"zero": 3, "offload": "cpu", "recompute": "full"}),
        ("llama", {"dp": 2, "pp": 2, "zero": 2, "pp_schedule": "zero_bubble"}),
        ("gpt2", {"cp": 2, "tp": 2, "sequence_parallel": True, "recompute": "selective"}),
        ("mixtral", {"dp": 2, "ep": 2, "pp": 2, "zero": 1}),
    ],
)
def test_bf16_tracks_it_within_rounding(family, tmp_path, name, fields):
    model, (history, _) = family(name)
    run = evaluated(tmp_path, model, {"train.precision": "bf16"})
    assert_same_curve(run.train(split(**fields)), history, tolerance=4 * 2**-8)


def test_a_checkpoint_of_one_mixed_layout_resumes_under_another(family, tmp_path):
    model, (history, weights) = family("mixtral")
    run = evaluated(tmp_path, model)
    metrics = run.train(split(dp=2, ep=2, tp=4, zero=3, offload="disk"), until=1)
    metrics += run.train(split(cp=2, pp=2, zero=2, pp_schedule="interleaved"), until=2)
    metrics += run.train(split(dp=4, ep=4, zero=3, shard=2, offload="cpu"))
    assert_same_curve(metrics, history)
    assert_same_weights(run.weights(), weights)


def test_cp_with_packed_documents_and_a_sliding_window(family, tmp_path):
    model, reference = family("qwen2")
    run = evaluated(tmp_path, model, {"data.pack": True, "train.global_batch": 7})
    assert_matches(run, split(cp=2, pp=2), reference)
