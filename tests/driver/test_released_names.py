"""Every Python name that a release documented still works. The lists are never shortened."""

import subprocess
import sys
from importlib import import_module

import pytest

import orchestrator
from strategies import Layout

NAMES = {
    "orchestrator": "Config Result RunFailed UserError autotune export load_config plan prepare"
    " report train",
    "orchestrator.cluster.connect": "connect",
    "orchestrator.cluster.embedded": "EmbeddedCluster",
    "orchestrator.config.schema": "StrategyConfig",
    "orchestrator.planner.kept": "Kept",
    "orchestrator.planner.layouts": "Layouts",
    "orchestrator.planner.memory": "Footprint Memory",
    "orchestrator.planner.rules": "features",
    "orchestrator.planner.space": "Space Splits",
    "orchestrator.planner.speed": "Speed Time",
    "strategies": "IGNORED Layout UserError",
    "strategies.check": "LAYOUTS Support",
    "strategies.collectives": "add_up add_up_and_split exchange fan_out gather gather_and_fan_out"
    " split",
    "strategies.compose": "compose split_stage",
    "strategies.expert": "find_experts split_experts",
    "strategies.grid": "Grid Group partitions",
    "strategies.hooks": "activation_in after before replace_forward",
    "strategies.layout": "Feature Layout Position portion",
    "strategies.sequence": "split_between_blocks",
    "strategies.stage": "Stage",
    "strategies.weights": "Piece Weight Weights",
}


@pytest.mark.parametrize("module", NAMES)
def test_each_released_name_is_imported(module):
    loaded = import_module(module)
    assert [name for name in NAMES[module].split() if not hasattr(loaded, name)] == []


def test_a_new_process_finds_a_moved_module_in_every_form_of_import():
    program = (
        "import orchestrator.planner.kept; from orchestrator.planner import kept, activations;"
        "from orchestrator.planner.kept import Kept;"
        "assert kept is activations is orchestrator.planner.kept;"
        "assert Kept is activations.ActivationMemory"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_released_attributes_of_a_plan_and_its_layout_have_their_values():
    keys = ["model=llama3_70b", "cluster.gpu=a100_80", "cluster.nodes=8", "strategy.tp=8"]
    plan = orchestrator.plan(orchestrator.load_config(keys))
    assert plan.has_host_room is plan.snapshots_fit
    assert plan.estimate.unit == 8 and 0 < plan.estimate.fullness <= 1
    assert len(plan.nodes) == plan.layout.gpus and plan.reason and plan.runners_up
    layout = Layout(dp=2, tp=2, cp=3, sequence_parallel=True, stages=(2,))
    assert layout.slices == 6
    assert layout.position(11) == (0, 1, 2, 1)


def test_a_parallelism_that_is_written_with_the_released_names_shards_a_parameter():
    from torch import nn

    from strategies.weights import Weights

    layer = nn.Linear(4, 6, device="meta")
    weight = Weights(layer).at(layer, "weight")
    weight.keep("tp", 0, [range(3, 6)])
    weight.share("cp", partial=True)
    assert layer.weight.shape == (3, 4)
    assert weight.pieces[0].offset == (3, 0) and weight.is_copied_along("cp")
