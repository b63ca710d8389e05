"""A second optimizer, SGD with momentum, added without a change to the engine or the planner."""

from dataclasses import replace
from functools import partial

import torch

from orchestrator.commands.setup.workload import workload
from orchestrator.config.optimizers import ADAMW, OptimizerSpec
from orchestrator.optim.base import Optimizer
from orchestrator.planner.memory import unsharded_state
from orchestrator.state.checkpoint import Checkpoint
from tests.support.memory import peaks
from tests.support.reference import assert_same_curve, assert_same_weights, single_process
from tests.support.runs import Run, layout, random_rows, save_model
from tests.support.snapshots import merged, train_with_snapshots

MOMENTUM, LR, STEPS = 0.9, 0.1, 5
SGD = OptimizerSpec(f"{__name__}:MomentumSGD", slots=("momentum",))


class MomentumSGD(Optimizer):
    def update(self, group):
        (momenta,) = group.slots
        for weight, gradient, momentum in zip(group.weights, group.gradients, momenta, strict=True):
            momentum.mul_(MOMENTUM).add_(gradient / group.grad_divisor)
            momentum.add_(weight, alpha=group.weight_decay)
            weight.sub_(momentum, alpha=group.lr)


def test_sgd_matches_torch_through_a_checkpoint_a_resize_and_a_snapshot(tmp_path, llama):
    run = Run.create(tmp_path, llama, random_rows(), {"optim.lr": LR, "train.steps": STEPS})
    run.spec = replace(run.spec, optimizer=SGD)
    metrics = run.train(layout(dp=2, zero=1), until=2)
    saved = run.spec.checkpoint_dir.latest()
    assert {name.partition(".")[0] for name in Checkpoint(saved).shapes()} == {"model", "momentum"}

    ranks = train_with_snapshots(run, layout(tp=2, zero=3, offload="cpu"), saved, until=4)
    snapshots = merged(*(rank.snapshots for rank in ranks))
    (last,) = train_with_snapshots(run, layout(), snapshots)
    assert [line["step"] for line in last.metrics] == [4, 5]

    sgd = partial(torch.optim.SGD, momentum=MOMENTUM)
    curve, weights = single_process(llama, random_rows(), rates=[LR] * STEPS, optimizer=sgd)
    assert_same_curve(metrics + ranks[0].metrics[:1] + last.metrics, curve)
    assert_same_weights(run.weights(), weights)


def test_the_planner_counts_the_slots(tmp_path):
    """The model is mostly state, and `peaks` checks the estimate against the measured memory."""
    model = save_model(tmp_path / "m", hidden_size=64, intermediate_size=256)
    settings = {"train.global_batch": 1, "data.seq_len": 2, "cluster.gpu_memory_gib": 1}
    run, found = Run.create(tmp_path, model, random_rows([2]), settings), []
    for optimizer, state_bytes, traffic_bytes in ((ADAMW, 16, 32), (SGD, 12, 24)):
        run.spec = replace(run.spec, optimizer=optimizer)
        work = workload(run.spec, run.model)
        assert unsharded_state(work, 4)[0] == state_bytes * work.model.trainable_params
        assert work.optimizer.traffic_bytes == traffic_bytes
        found += peaks(run, layout(micro_batch=1))
    assert found[1] < 0.8 * found[0]
