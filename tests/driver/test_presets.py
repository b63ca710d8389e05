"""These tests take each preset from the command line through the planner to exported weights."""

from dataclasses import replace
from functools import cache

import pytest

from orchestrator import load_config
from orchestrator.commands.setup.workload import workload
from orchestrator.config.compose import options
from orchestrator.planner.choose import choose
from orchestrator.planner.hardware import Node
from orchestrator.state.checkpoint_dir import LocalCheckpointDir
from tests.support.reference import assert_matches, single_process
from tests.support.runs import Run, random_rows, save_model

# Maps each preset to the GPU count of each node, and to the layout fields that it must choose.
PRESETS = {
    "auto": ([2, 1], {"dp": 3, "pp": 1, "tp": 1}),
    "ddp": ([2, 2], {"dp": 4, "zero": 0}),
    "zero1": ([3], {"dp": 3, "zero": 1, "shard": 3}),
    "tp": ([4, 4], {"dp": 1, "tp": 4}),
    "pp": ([2, 2], {"dp": 1, "pp": 4}),
    "dp_pp": ([2, 2], {"dp": 2, "pp": 2, "zero": 0}),
    "dp_tp": ([2, 2], {"dp": 2, "tp": 2, "zero": 0}),
    "zero2": ([3], {"dp": 3, "zero": 2, "shard": 3}),
    "sharded_ddp": ([2], {"dp": 2, "zero": 2}),
    "zero3": ([3], {"dp": 3, "zero": 3, "shard": 3}),
    "fsdp": ([2], {"dp": 2, "zero": 3}),
    "hsdp": ([2, 2], {"dp": 4, "zero": 3, "shard": 2}),
    "zero_offload": ([2], {"dp": 2, "zero": 3, "offload": "cpu"}),
    "tp_sp": ([4], {"tp": 4, "sequence_parallel": True}),
    "cp": ([2, 2], {"dp": 1, "cp": 4}),
    "ep": ([2, 2], {"dp": 4, "ep": 2}),
    "dp_pp_tp": ([4, 4], {"dp": 2, "pp": 2, "tp": 2, "zero": 0}),
    "dp_pp_tp_zero1": ([4, 4], {"dp": 2, "pp": 2, "tp": 2, "zero": 1, "shard": 2}),
}


def test_every_preset_is_listed_here():
    assert sorted(PRESETS) == options("strategy")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """Returns a function that gives a family's run, workload and reference, each built once."""

    @cache
    def prepared(family):
        folder = tmp_path_factory.mktemp(family)
        model = save_model(folder / "base", family)
        run = Run.create(folder, model, random_rows())
        return run, workload(run.spec, run.model), single_process(model, random_rows())

    return prepared


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_matches_one_process(preset, prepared, tmp_path):
    gpus, expected = PRESETS[preset]
    run, work, reference = prepared("mixtral" if preset == "ep" else "llama")
    # An empty checkpoint folder makes the shared run start from step 0.
    spec = replace(run.spec, checkpoint_dir=LocalCheckpointDir.at(str(tmp_path), preset))
    nodes = [Node(str(number), "host", count) for number, count in enumerate(gpus)]
    layout = choose(work, nodes, load_config([f"+strategy={preset}"]).strategy).layout
    assert layout.to_dict().items() >= expected.items()
    assert_matches(replace(run, spec=spec), layout, reference)
