"""These tests compare outcomes with the rounding errors that a pretrained model has in bf16.

The sizes are those of SmolLM2-135M, in which one in a hundred outputs of its norms was moved by one
unit in the last place. A few huge activations amplify that, and a small random model has none.
"""

import pytest

from orchestrator.engine.guards.compare import TOLERANCES, Comparison, Entry, Label, Outcome
from strategies import Layout

FIRST, LATE = (Label(f"layer {n}", "activation", is_forward=True) for n in (0, 28))
RECEIVED = Label("input", "activation", is_forward=True, is_received=True)
LOSS, WEIGHT = Label("loss", "loss", is_forward=True), Label("norm.weight", "weight")
EARLIEST_GRADIENT = Label("first layer", "gradient")


def agree(factors, share=1.0):
    """Compares an outcome with one whose norms are larger by the given factors."""
    labels = [RECEIVED, FIRST, LATE, WEIGHT, EARLIEST_GRADIENT, LOSS]
    a, b = (
        Outcome(0, {x: Entry(x, 100 * each.get(x, 1), 0) for x in labels}, [norm], True, False)
        for each, norm in (({}, 1.0), (factors, share))
    )
    comparison = Comparison(Layout(stages=(30,)), TOLERANCES["bf16"], 48, False, lambda x: [[x]])
    return comparison.agree(a, b)


@pytest.mark.parametrize("earlier", [FIRST, RECEIVED])
def test_a_late_layer_may_amplify_the_rounding_of_an_earlier_tensor(earlier):
    assert agree({earlier: 1.00001, LATE: 1.034, WEIGHT: 1.23, LOSS: 1.008})


def test_a_stage_may_receive_amplified_rounding():
    assert agree({RECEIVED: 1.034, FIRST: 1.034, LATE: 1.034})


def test_the_gradient_of_a_weight_has_room_for_twice_the_rounding_that_was_measured():
    assert agree({WEIGHT: 1.064}, share=1.064)


@pytest.mark.parametrize(
    "factors",
    [
        {LATE: 1.034},  # This layer had exactly the same input.
        {FIRST: 1.00001, LATE: 2.5},
        {FIRST: 1.00001, LOSS: 1.034},
        {EARLIEST_GRADIENT: 1.064},
        {WEIGHT: 1.3},
    ],
)
def test_a_difference_that_rounding_does_not_explain_is_found(factors):
    assert not agree(factors)
