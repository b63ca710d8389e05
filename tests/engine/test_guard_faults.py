"""These tests plant wrong numbers on one rank, and check the curve and the rank that is named."""

from functools import cache
from unittest.mock import patch

import pytest

from orchestrator.engine.guards import compare, exchange
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.protocol.guards import ChecksPassed, Miscomputed, Spike, StateSpoiled
from tests.support.guarded import ROUNDS_BACKWARD, ROUNDS_EVERYWHERE, findings, restarted
from tests.support.ranks import on_ranks
from tests.support.reference import assert_matches, assert_same_curve, single_process
from tests.support.runs import Run, layout, random_rows, save_model
from tests.support.wrong_numbers import CALLBACK, hits, plant

LAYERS, STEPS, ROWS = 2, 7, random_rows([9, 24, 17, 5, 22, 13, 19, 11])


def two_layers(**fields):
    return layout(LAYERS, **fields)


@pytest.fixture(scope="module")
def prepare(tmp_path_factory):
    """Returns a function that gives a new run for a layout, and its reference."""

    @cache
    def of_family(name):
        folder = tmp_path_factory.mktemp(name)
        model = save_model(folder / "model", name, num_hidden_layers=LAYERS)
        settings = {"train.steps": STEPS, "train.global_batch": len(ROWS)}
        run = Run.create(folder / "run", model, ROWS, settings | {"train.callbacks": CALLBACK})
        return run, single_process(model, ROWS, STEPS)

    def run_and_reference(how, settings=None):
        run, reference = of_family("mixtral" if how.ep > 1 else "llama")
        return restarted(run, settings), reference

    return run_and_reference


def named(step, ranks):
    return Miscomputed(step, ranks) if len(ranks) == 1 else Miscomputed(step, (), ranks)


@pytest.mark.parametrize(
    ("how", "rank", "first_suspects"),
    [
        (two_layers(), 0, (0,)),
        (two_layers(dp=2, zero=1, offload="disk"), 1, (1,)),
        (two_layers(dp=3, zero=3, recompute="full"), 1, (1,)),
        (two_layers(dp=2, pp=2, zero=2), 1, (1,)),
        (two_layers(pp=2, pp_schedule="gpipe"), 1, (1,)),
        (two_layers(tp=2, sequence_parallel=True, recompute="selective"), 1, (0, 1)),
        (two_layers(cp=2), 0, (0, 1)),
        (two_layers(dp=2, ep=2), 1, (0, 1)),
    ],
    ids=str,
)
def test_a_fault_that_strikes_once_is_repaired_and_named(prepare, how, rank, first_suspects):
    """An ordinary step traces no collective, so the first fault names only a TP, CP or EP group."""
    run, reference = prepare(how, {"guard.audit_every_steps": 3})
    plant(run.folder, "nan", "forward", rank=rank, step=2)
    plant(run.folder, "huge", "backward", rank=rank, step=5)
    assert_matches(run, how, reference)
    assert [hit["step"] for hit in hits(run.folder)] == [2, 5]
    passed = [ChecksPassed(step) for step in (3, 6, 7)]
    expected = [named(2, first_suspects), passed[0], Miscomputed(5, (rank,)), *passed[1:]]
    assert findings(run) == expected


@pytest.mark.parametrize("how", [two_layers(dp=2), two_layers(dp=2, zero=3)], ids=str)
def test_a_wrong_weight_gradient_names_nobody_at_first_and_its_rank_next_time(prepare, how):
    """Under ZeRO-3 the error lands in both ranks' shards of the reduced gradient."""
    run, reference = prepare(how)
    for step in (5, 6):
        plant(run.folder, "huge", "weights", rank=1, step=step)
    assert_matches(run, how, reference)
    assert findings(run) == [Miscomputed(5, (), (0, 1)), Miscomputed(6, (1,))]


def test_a_fault_during_the_replay_is_repaired_too(prepare):
    run, reference = prepare(how := two_layers(dp=2))
    plant(run.folder, "nan", rank=1, step=2, times=2)
    assert_matches(run, how, reference)
    assert len(hits(run.folder)) == 2 and findings(run) == [Miscomputed(2, (1,))]


@pytest.mark.parametrize(
    ("how", "kind", "rank"),
    [(two_layers(dp=2), "huge", 0), (two_layers(dp=2, pp=2, zero=1), "nan", 2)],
    ids=str,
)
def test_a_gpu_that_is_always_far_off_ends_the_generation_before_the_update(
    prepare, how, kind, rank
):
    run, (curve, _) = prepare(how)
    plant(run.folder, kind, rank=rank, step=5, times=None)
    assert_same_curve(run.train(how), curve[:4])
    assert findings(run) == run.reports[-1:] == [StateSpoiled(5, "replay", (rank,))]
    assert not run.spec.checkpoint_dir.latest()


@pytest.mark.parametrize(
    ("how", "where", "times", "rank", "ranks", "suspects"),
    [
        (two_layers(dp=3), "forward", None, 1, (1,), ()),
        (two_layers(dp=3, zero=1), "backward", None, 2, (2,), ()),
        (two_layers(dp=3, zero=3), "weights", None, 0, (0,), ()),
        (two_layers(dp=2), "forward", None, 1, (), (0, 1)),  # Two results make no majority.
        (two_layers(dp=2), "backward", 1, 1, (1,), ()),
        (two_layers(pp=2), "forward", 1, 0, (0,), ()),  # The error spreads to stage 1, and back.
        (two_layers(pp=2), "backward", 1, 1, (1,), ()),
        (two_layers(dp=2, tp=2), "forward", 1, 3, (3,), ()),
        (two_layers(cp=2), "backward", 1, 1, (1,), ()),
        (two_layers(dp=4, ep=2), "forward", 1, 2, (2,), ()),
    ],
    ids=str,
)
def test_an_audit_finds_a_quiet_fault(prepare, how, where, times, rank, ranks, suspects):
    run, _ = prepare(how, {"guard.audit_every_steps": 1})
    plant(run.folder, "subtle", where, rank=rank, step=2, times=times)
    assert len(run.train(how)) == 1
    assert findings(run) == [ChecksPassed(1), StateSpoiled(2, "audit", ranks, suspects)]


@pytest.mark.parametrize("where", ["forward", "backward", "weights"])
def test_an_audit_in_bf16_finds_a_wrong_sign_which_keeps_the_norm(prepare, where):
    settings = {"guard.audit_every_steps": 1, "train.precision": "bf16"}
    run, _ = prepare(how := two_layers(dp=2), settings)
    plant(run.folder, -1.0, where, rank=1, step=2)
    assert len(run.train(how)) == 1
    assert findings(run) == [ChecksPassed(1), StateSpoiled(2, "audit", (1,))]


@pytest.mark.parametrize(("settings", "step"), [({}, STEPS), ({"guard.audit_every_steps": 2}, 2)])
def test_replicas_are_compared_after_an_audit_and_before_the_last_save(prepare, settings, step):
    run, _ = prepare(how := two_layers(dp=3), settings)
    plant(run.folder, 1.001, "state", rank=2, step=2)
    assert len(run.train(how)) == step - 1 and not run.spec.checkpoint_dir.latest()
    assert findings(run) == [StateSpoiled(step, "checksum", (2,))]


def test_without_audits_a_quiet_fault_goes_unnoticed(prepare):
    run, (curve, _) = prepare(how := two_layers(dp=2), {"guard.audit_every_steps": 0})
    plant(run.folder, "subtle", "forward", rank=1, step=2, times=None)
    metrics = run.train(how)
    assert findings(run) == []
    with pytest.raises(AssertionError):
        assert_same_curve(metrics, curve)


def test_without_replays_a_fault_counts_as_a_spike(prepare):
    run, _ = prepare(how := two_layers(), {"guard.replay": False, "guard.spikes": "skip"})
    plant(run.folder, "huge", rank=0, step=5)
    line = run.train(how)[4]
    assert findings(run) == [Spike(5, line["loss"], line["grad_norm"], True, replayed=False)]


@pytest.mark.parametrize("rounding", [ROUNDS_BACKWARD, ROUNDS_EVERYWHERE])
def test_rounding_in_bf16_passes_the_audits_and_hides_no_culprit(prepare, rounding):
    settings = {"train.precision": "bf16", "train.callbacks": [CALLBACK, rounding]}
    run, _ = prepare(how := two_layers(dp=2, pp=2), settings | {"guard.audit_every_steps": 2})
    plant(run.folder, "huge", rank=1, step=5)
    run.train(how)
    passed = [ChecksPassed(step) for step in (2, 4, 6, 7)]
    assert findings(run) == [*passed[:2], Miscomputed(5, (1,)), *passed[2:]]


def _norms_compared_in_an_audit(grid, spec):
    (trainer := Trainer(spec, grid)).restore(None)
    counting = patch.object(compare, "distance", wraps=compare.distance)
    with counting as distance, patch.object(exchange, "GATHERED_BYTES", 1000):  # Many pieces.
        trainer.step(ControlFlags())
    assert trainer.guard.has_passed_audit
    return distance.call_count


def test_a_ranks_work_in_an_audit_does_not_grow_with_the_replicas(prepare):
    counts = set()
    for how in (two_layers(), two_layers(dp=3)):
        run, _ = prepare(how, {"guard.audit_every_steps": 1})
        counts |= {*on_ranks(how, _norms_compared_in_an_audit, run.spec, shared=True)}
    assert len(counts) == 1 and min(counts) > 0
