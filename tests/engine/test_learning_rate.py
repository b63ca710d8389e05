"""These tests compare the warm-up fraction and the wsd schedule with those of `transformers`."""

import pytest
import torch
from transformers import get_wsd_schedule

from orchestrator import UserError
from orchestrator.config.resume import carry_over
from orchestrator.config.values import build
from orchestrator.optim.schedule import learning_rate
from tests.support.runs import Run, layout, random_rows

WSD = {"optim.schedule": "wsd", "optim.lr": 2e-3}


def their_rates(warmup, decay, steps, min_lr):
    """Returns the rate of each step. Our warm-up is a step ahead, and begins at 0, not `min_lr`."""

    def factor(ratio):
        optimizer = torch.optim.SGD([torch.zeros(1)])
        arguments = {"decay_type": "linear", "min_lr_ratio": ratio}
        return get_wsd_schedule(optimizer, warmup, decay, steps, **arguments).lr_lambdas[0]

    rising, later = factor(0), factor(min_lr / 2e-3)
    return [2e-3 * (rising(n + 1) if n < warmup else later(n)) for n in range(steps)]


@pytest.mark.parametrize(
    ("keys", "warmup", "decay"),
    [
        ({"optim.warmup_steps": 5, "optim.decay_steps": 30, "optim.min_lr": 5e-4}, 5, 30),
        ({"optim.warmup_fraction": 0.07}, 7, 10),
        ({"optim.warmup_fraction": 0.001, "optim.decay_steps": 99}, 1, 99),
        ({"optim.warmup_fraction": 0.95}, 95, 5),
        ({"optim.decay_steps": 0}, 0, 0),
    ],
)
def test_wsd(keys, warmup, decay):
    optim = build(WSD | keys).optim
    ours = [learning_rate(optim, step, 100) for step in range(1, 101)]
    assert ours == pytest.approx(their_rates(warmup, decay, 100, optim.min_lr), rel=1e-12)


def test_a_run_that_is_resumed_with_more_steps_decays_at_its_new_end(tmp_path, llama):
    keys = WSD | {"optim.warmup_fraction": 0.25, "optim.decay_steps": 2, "train.global_batch": 2}
    first = Run.create(tmp_path, llama, random_rows([9, 14]), keys | {"train.steps": 5}, begin=True)
    assert [line["lr"] for line in first.train(layout())] == pytest.approx(their_rates(2, 2, 5, 0))
    longer = Run.create(tmp_path, llama, random_rows([9, 14]), keys | {"train.steps": 8})
    rates = {line["step"]: line["lr"] for line in longer.train(layout())}
    assert rates == pytest.approx(dict(enumerate(their_rates(2, 2, 8, 0)[5:], 6)))


def test_a_decay_that_is_longer_than_the_epochs_turn_out_to_be_is_refused(tmp_path, llama):
    keys = WSD | {"optim.decay_steps": 50, "train.steps": None, "train.epochs": 1}
    with pytest.raises(UserError, match=r"decay_steps=50 do not fit in the run's 1 step"):
        Run.create(tmp_path, llama, random_rows(), keys)


def test_at_a_resume_one_form_of_the_warm_up_replaces_the_other():
    saved, new = build({"optim.warmup_steps": 5}), build({"optim.warmup_fraction": 0.5})
    assert carry_over(saved, new, {"optim.warmup_fraction"}).optim.warmup_length(20) == 10
