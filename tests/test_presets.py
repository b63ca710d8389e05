"""Each preset, from the command line's words through the planner to the exported weights."""

import pytest

from orchestrator import load_config
from orchestrator.config.compose import options
from orchestrator.planner.choose import choose
from orchestrator.planner.shape import Node, Workload
from tests.support.reference import assert_matches

# The GPUs of each node, and what the preset must make of them.
PRESETS = {
    "auto": ([2, 1], {"dp": 3, "pp": 1, "tp": 1}),
    "ddp": ([2, 2], {"dp": 4, "zero": 0}),
    "zero1": ([3], {"dp": 3, "zero": 1, "shard": 3}),
    "tp": ([4, 4], {"dp": 1, "tp": 4}),
    "pp": ([2, 2], {"dp": 1, "pp": 4}),
    "dp_pp": ([2, 2], {"dp": 2, "pp": 2, "zero": 0}),
    "dp_tp": ([2, 2], {"dp": 2, "tp": 2, "zero": 0}),
    "dp_pp_tp": ([4, 4], {"dp": 2, "pp": 2, "tp": 2, "zero": 0}),
    "dp_pp_tp_zero1": ([4, 4], {"dp": 2, "pp": 2, "tp": 2, "zero": 1, "shard": 2}),
}


def test_every_preset_is_listed_here():
    assert sorted(PRESETS) == options("strategy")


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_matches_one_process(preset, run, reference):
    gpus, expected = PRESETS[preset]
    nodes = [Node(str(number), "host", count) for number, count in enumerate(gpus)]
    strategy = load_config([f"+strategy={preset}"]).strategy
    layout = choose(Workload(run.model.shape(), 11, 24), nodes, strategy).layout
    assert layout.to_dict().items() >= expected.items()
    assert_matches(run, layout, reference)
