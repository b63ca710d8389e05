"""One run has a spike from its data, a GPU that spikes twice, and a GPU that is quietly wrong."""

import torch
import torch.nn.functional as F

from orchestrator.data.sequences import shuffled
from orchestrator.state.checkpoint_dir import LocalCheckpointDir, step_of
from tests.support import wrong_numbers
from tests.support.drivers import Undisturbed, curve, events, lines_of
from tests.support.reference import TOLERANCE, assert_same_curve
from tests.support.runs import layout, random_rows, save_model

STEPS, BATCH, RARE_TOKEN = 24, 4, 258
GPU_SPIKES, DATA_SPIKE, QUIETLY_WRONG_FROM = (5, 7), 11, 15


def weighted_loss(logits, labels):
    weights = 1 + 499 * (labels == RARE_TOKEN)
    losses = F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none")
    return torch.dot(losses, weights.flatten().float()), (labels != -100).sum()


def test_wrong_numbers_are_blamed_on_their_gpus_and_leave_no_trace(cluster, start, tmp_path):
    rows = random_rows([12] * STEPS * BATCH, vocabulary=RARE_TOKEN)
    bad_row = shuffled((DATA_SPIKE - 1) * BATCH, len(rows), "0 0")
    rows[bad_row]["input_ids"][5] = RARE_TOKEN
    settings = {"train.steps": STEPS, "train.global_batch": BATCH, "optim.lr": 3e-4}
    settings["train.loss"] = f"{__name__}:weighted_loss"
    model = save_model(tmp_path / "model", num_hidden_layers=2)
    undisturbed = Undisturbed(tmp_path / "undisturbed", model, rows, settings)
    callbacks = f"train.callbacks=[{wrong_numbers.CALLBACK},tests.support.paced:DiesAndWaits]"
    checks = "guard.audit_every_steps=6", "checkpoint.every_steps=4", "checkpoint.keep=1"
    cluster.add_node(4)

    folder = tmp_path / "run"
    for step in GPU_SPIKES:
        wrong_numbers.plant(folder, "huge", rank=0, step=step)
    (hold := tmp_path / f"wait-after-{GPU_SPIKES[-1] + 1}").touch()
    with start(*undisturbed.overrides, "strategy=ddp", callbacks, *checks) as run:
        run.event("corruption", 2)
        spiking, _, quiet, _ = run.event("plan")["workers"]
        wrong_numbers.plant(folder, "subtle", pid=quiet["pid"], step=QUIETLY_WRONG_FROM, times=None)
        hold.unlink()
        run.ends_with(0)

    (spike,) = events(folder, "spike")
    assert spike["step"] == DATA_SPIKE and spike["on_other_gpus"]
    assert spike["files"] == [undisturbed.run.spec.config.data.path]
    assert bad_row + 1 in [one["document"] for one in spike["documents"]]
    found = [(e["step"], e["check"], e["node"], e["pid"]) for e in events(folder, "corruption")]
    expected = [(step, "spike", spiking["node"], spiking["pid"]) for step in GPU_SPIKES]
    assert found == [*expected, (18, "audit", quiet["node"], quiet["pid"])]
    assert [e["gpu"] for e in events(folder, "gpu_left_out")] == [spiking["gpu"], quiet["gpu"]]
    assert [len(plan["workers"]) for plan in events(folder, "plan")] == [4, 3, 2]
    assert not events(folder, "failure")

    paused, rolled_back = events(folder, "restore")
    assert paused["source"] == "memory"
    # Snapshots are taken by the clock, so the latest may be from before the last good step.
    good_states = [("checkpoint", 12), *(("memory", step) for step in range(8, 13))]
    assert (rolled_back["source"], rolled_back["step"]) in good_states
    assert [event["good_step"] for event in events(folder, "rollback")] == [12]
    saved = LocalCheckpointDir.at(str(folder / "checkpoints")).list_complete()
    assert list(map(step_of, saved)) == [STEPS]

    reference = undisturbed.run.train(layout(2), cpu=True)
    assert_same_curve(curve(folder), reference, keys=["step", "tokens", "loss", "grad_norm"])
    undisturbed.assert_same_state(saved[-1])
    spoiled = lines_of(folder / "metrics.jsonl")[QUIETLY_WRONG_FROM - 1]
    assert abs(spoiled["grad_norm"] - reference[spoiled["step"] - 1]["grad_norm"]) > TOLERANCE
