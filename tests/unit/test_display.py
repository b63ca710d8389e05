"""The terminal says why a step was skipped."""

import math

import pytest

from orchestrator.record.display import Display


@pytest.mark.parametrize(("norm", "is_said"), [(0.6, False), (math.inf, True), (math.nan, True)])
def test_a_skipped_spike_is_not_called_a_gradient_that_is_not_finite(norm, is_said, capsys):
    metrics = {"step": 7, "loss": 0.9, "step_seconds": 1.0, "tokens_per_second": 1.0}
    Display().step(metrics | {"grad_norm": norm, "skipped": True}, steps=7)
    shown = capsys.readouterr().out
    assert "step 7/7" in shown
    assert ("its gradient was not finite" in shown) == is_said
