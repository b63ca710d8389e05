"""These tests check spikes that the data causes, and that a replay leaves nothing behind."""

import itertools
import json
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from examples import own_model
from orchestrator.common.checksum import checksum
from orchestrator.data.sequences import shuffled
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.protocol.guards import ChecksPassed, Miscomputed, ReplaysStopped, Spike
from orchestrator.state.manifest import MANIFEST, read_manifest, read_train_state
from tests.support.guarded import findings, restarted
from tests.support.ranks import on_ranks
from tests.support.reference import adamw, assert_same_curve, assert_same_weights, load_model
from tests.support.runs import Run, layout, random_rows, save_model
from tests.support.wrong_numbers import CALLBACK, hits, plant

LAYERS, STEPS, BATCH, POISON, POISONED_STEP = 2, 8, 4, 258, 6
ORDER = [shuffled(index, STEPS * BATCH, "0 0") for index in range(STEPS * BATCH)]
ROWS = random_rows([12] * len(ORDER), vocabulary=POISON)
ROWS[ORDER[(POISONED_STEP - 1) * BATCH]]["input_ids"][5] = POISON
_CALLS = itertools.count()


def poisoned_loss(logits, labels):
    """This cross-entropy gives one token a huge weight."""
    losses = F.cross_entropy(logits.float().mT, labels, reduction="none")
    return (losses * torch.where(labels == POISON, 1000, 1)).sum(), (labels != -100).sum()


def unrepeatable_loss(logits, labels):
    total, count = own_model.loss(logits, labels)
    return total * (1 + next(_CALLS)), count


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory, model):
    settings = {"train.steps": STEPS, "train.global_batch": BATCH}
    settings |= {"train.loss": f"{__name__}:poisoned_loss"}
    return Run.create(tmp_path_factory.mktemp("run"), model, ROWS, settings)


def plain_loop(folder, skipped_step=None):
    """Returns the losses and the last weights of a loop that leaves out one step's update."""
    model, curve = load_model(folder).train(), []
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == x] for x in (1, 0))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = adamw(groups)
    for step in range(1, STEPS + 1):
        ids = torch.tensor([ROWS[n]["input_ids"] for n in ORDER[(step - 1) * BATCH : step * BATCH]])
        total, count = poisoned_loss(model(ids).logits[:, :-1], ids[:, 1:])
        (total / count).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        if step != skipped_step:
            optimizer.step()
        optimizer.zero_grad()
        curve.append({"loss": (total / count).item()})
    return curve, model.state_dict()


def spike_in(metrics, **fields):
    line = metrics[POISONED_STEP - 1]
    return Spike(POISONED_STEP, line["loss"], line["grad_norm"], replayed=True, **fields)


def test_a_spike_that_comes_back_changes_no_bit_under_warn(poisoned, model):
    how, run = layout(LAYERS, dp=3), restarted(poisoned)
    metrics, weights = run.train(how), run.weights()
    assert findings(run) == [spike_in(metrics, skipped=False, on_other_gpus=True)]
    assert not any("skipped" in line for line in metrics)
    curve, expected = plain_loop(model)
    assert_same_curve(metrics, curve)
    assert_same_weights(weights, expected)

    run = restarted(poisoned, {"guard.spikes": "off"})
    assert_same_curve(run.train(how), metrics, tolerance=0, keys=["loss", "grad_norm"])
    assert findings(run) == []
    torch.testing.assert_close(run.weights(), weights, atol=0, rtol=0)


def test_skip_leaves_the_update_out_also_right_after_a_resume_under_another_layout(poisoned, model):
    run = restarted(poisoned, {"guard.spikes": "skip"})
    metrics = run.train(layout(LAYERS, dp=2, zero=3), until=POISONED_STEP - 1)
    metrics += run.train(layout(LAYERS, pp=2))
    assert findings(run) == [spike_in(metrics, skipped=True, on_other_gpus=False)]
    assert [line["step"] for line in metrics if line.get("skipped")] == [POISONED_STEP]
    curve, weights = plain_loop(model, POISONED_STEP)
    assert_same_curve(metrics, curve)
    assert_same_weights(run.weights(), weights)


def test_a_checkpoint_without_a_window_resumes_with_an_empty_one(poisoned):
    run, how = restarted(poisoned, {"guard.spikes": "skip"}), layout(LAYERS)
    run.train(how, until=POISONED_STEP - 1)
    fields = read_manifest(saved := run.spec.checkpoint_dir.latest())
    assert len(fields.pop("spike_window")["log_losses"]) == POISONED_STEP - 1
    (saved / MANIFEST).write_text(json.dumps(fields | {"crc32": checksum(fields)}))
    assert len(run.train(how)) == 3 and findings(run) == []
    assert len(read_train_state(run.spec.checkpoint_dir.latest()).spike_window.log_losses) == 3


def test_an_overflow_in_fp16_costs_no_replay_but_a_wrong_loss_does(tmp_path, model):
    settings = {"train.precision": "fp16", "train.callbacks": CALLBACK, "train.steps": 2}
    run = Run.create(tmp_path / "run", model, random_rows(), settings)
    plant(run.folder, "huge", rank=0)  # A replay would clear it, so the step would not be skipped.
    plant(run.folder, "nan", "forward", rank=0, step=2)
    first, second = run.train(layout(LAYERS))
    assert first["skipped"] and second["loss_scale"] == first["loss_scale"] / 2
    assert "skipped" not in second and findings(run) == [Miscomputed(2, (0,))]


def _operations_of_a_step(grid, spec):
    """Returns how often the second step calls each collective, and reads a value on the host."""
    trainer = Trainer(spec, grid)
    trainer.restore(None)
    trainer.step(ControlFlags())
    reads, tolist = [], torch.Tensor.tolist
    counting = patch.object(torch.Tensor, "tolist", lambda x: reads.append(1) or tolist(x))
    with counting, torch.profiler.profile() as profile:
        trainer.step(ControlFlags())
    names = (event.name for event in profile.events())
    waits = Counter(name for name in names if name.startswith(("c10d::", "aten::item")))
    return waits + Counter(tolist=len(reads))


def test_an_ordinary_step_has_no_more_collectives_or_waits_than_without_guards(tmp_path, model):
    run, how = Run.create(tmp_path / "run", model, random_rows()), layout(LAYERS, dp=2, pp=2)
    off, default, audited = (
        on_ranks(how, _operations_of_a_step, restarted(run, settings).spec, shared=True)
        for settings in ({"guard.replay": False}, {}, {"guard.audit_every_steps": 2})
    )
    assert default == off and audited[0].total() > 2 * off[0].total() > 0


class Counting(nn.Module):
    """This layer keeps two running sums. It updates one in place, and rebinds the other."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(64, 64)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, hidden):
        self.calls += 1
        self.mean = self.mean + hidden.detach().square().mean()
        return hidden + self.out(hidden) * (self.calls + self.mean).sin()


def counting_model():
    model = own_model.make()
    model.blocks = nn.ModuleList([Counting(), Counting()])
    return model


@pytest.mark.parametrize(
    ("family", "changes", "settings", "fields"),
    [
        ("llama", {"attention_dropout": 0.3}, {}, {"dp": 3, "zero": 2, "offload": "cpu"}),
        ("llama", {"intermediate_size": 48}, {"train.precision": "fp8"}, {"dp": 2}),
        ("llama", {}, {"lora.rank": 2, "lora.dropout": 0.2}, {"dp": 2, "zero": 3}),
        ("mixtral", {}, {"train.precision": "bf16"}, {"dp": 2, "ep": 2, "zero": 1}),
        ("llama", {}, {}, {"pp": 2, "pp_schedule": "zero_bubble"}),
        (
            "llama",
            {},
            {"model.path": None, "model.factory": f"{__name__}:counting_model"},
            {"dp": 2},
        ),
    ],
    ids=["dropout", "fp8", "lora", "experts", "zero bubble", "buffers"],
)
def test_audits_and_replays_change_no_bit(tmp_path, family, changes, settings, fields):
    folder = save_model(tmp_path / "model", family, num_hidden_layers=LAYERS, **changes)
    plain = Run.create(tmp_path / "run", folder, random_rows(), settings)
    how = layout(LAYERS, **fields)
    expected = plain.train(how)
    guarded = restarted(plain, {"guard.audit_every_steps": 2, "train.callbacks": CALLBACK})
    plant(guarded.folder, "nan", "forward", rank=0)
    keys = expected[0].keys() & {"loss", "grad_norm", "aux_loss"}
    assert_same_curve(guarded.train(how), expected, tolerance=0, keys=keys)
    repaired, *passed = findings(guarded)
    assert len(hits(guarded.folder)) == 1 and replace(
        repaired, ranks=(), suspects=()
    ) == Miscomputed(1, ())
    assert passed == [ChecksPassed(2), ChecksPassed(3)]


def test_a_loss_that_never_repeats_stops_the_replays_and_blames_no_gpu(poisoned):
    settings = {"train.loss": f"{__name__}:unrepeatable_loss", "guard.spikes": "off"}
    run = restarted(poisoned, settings | {"guard.audit_every_steps": 1, "train.steps": 3})
    assert len(run.train(layout(LAYERS, dp=2))) == 3
    stopped, *passed = findings(run)
    assert passed == [ChecksPassed(step) for step in (1, 2, 3)]
    assert isinstance(stopped, ReplaysStopped) and "train.loss" in stopped.reason
