"""These tests check which steps count as spikes."""

import json
import math
import random
from dataclasses import asdict

import pytest

from orchestrator.config.values import build
from orchestrator.config.yaml_file import read_yaml
from orchestrator.state.spike_window import MAX_STREAK, WINDOW_STEPS, SpikeWindow


def noisy(count, loss=2.0, norm=1.0, spread=0.05):
    draw = random.Random(count)
    factors = [
        (draw.lognormvariate(0, spread), draw.lognormvariate(0, 3 * spread)) for _ in range(count)
    ]
    return [(loss * a, norm * b) for a, b in factors]


def spikes_in(steps):
    """Returns the indices of the spikes, and the last window."""
    window, found = SpikeWindow(), []
    for index, step in enumerate(steps):
        found += [index] * window.is_spike(*step)
        window = window.after(*step)
    return found, window


@pytest.mark.parametrize("spread", [0, 0.05, 0.3])
def test_noise_is_no_spike(spread):
    found, window = spikes_in(noisy(5000, spread=spread))
    assert found == [] and len(window.log_losses) == WINDOW_STEPS


@pytest.mark.parametrize("spike", [(3.5, 1.0), (2.0, 20.0), (math.nan, 1.0), (2.0, math.inf)])
def test_a_high_loss_or_norm_is_a_spike(spike):
    assert spikes_in([*noisy(200), spike, *noisy(9)])[0] == [200]


@pytest.mark.parametrize("index", [25, 60, 110])
def test_a_spike_is_found_while_the_loss_falls_steeply(index):
    steps = [(loss * (0.2 + 4 * 0.9**i), norm) for i, (loss, norm) in enumerate(noisy(200))]
    assert spikes_in(steps)[0] == []
    steps[index] = (steps[0][0] / 2, 1.0)  # This is far below the window's first losses.
    assert spikes_in(steps)[0] == [index]


def test_harder_batches_that_come_now_and_then_are_no_spikes():
    steps = noisy(2000, loss=0.02, spread=0.3)
    steps[::20] = noisy(100, loss=0.5, spread=0.1)
    assert spikes_in(steps)[0] == []


def test_a_fall_is_no_spike_and_a_step_without_targets_does_not_count():
    window = spikes_in(noisy(200))[1]
    assert not window.is_spike(0.1, 0.01) and window.after(0.0, 0.0) == window


def test_a_huge_spike_does_not_hide_the_next():
    assert spikes_in([*noisy(200), (1e9, 1e30), *noisy(3), (4.0, 1.0)])[0] == [200, 204]


def test_an_early_spike_does_not_hide_a_huge_one():
    norms = 1.79, 1.72, 1.92, 1.62, 500.0, 1.83, 26000.0, 1.7, 21000.0
    assert spikes_in([(2.0, norm) for norm in norms])[0] == [4, 6, 8]


def test_a_lasting_change_of_level_becomes_the_new_normal():
    found, _ = spikes_in([*noisy(200), *noisy(200, 20.0, 1e4), (40.0, 1e4)])
    assert found == [*range(200, 200 + MAX_STREAK), 400]


def test_spikes_that_keep_coming_become_normal():
    steps = [(4.0, 30.0) if index % 10 == 9 else step for index, step in enumerate(noisy(1000))]
    found, _ = spikes_in([*noisy(200), *steps])
    assert found and max(found) < 400


def test_the_window_survives_json():
    window = spikes_in([*noisy(200), (9.0, 1.0)])[1]
    assert window.streak and SpikeWindow.from_json(json.loads(json.dumps(asdict(window)))) == window


def test_off_needs_no_quotes_in_yaml(tmp_path):
    (path := tmp_path / "config.yaml").write_text("guard.spikes: off")
    assert build(read_yaml(path), check_conflicts=False).guard.spikes == "off"
