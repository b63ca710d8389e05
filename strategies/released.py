"""This module keeps the names of earlier releases working after they were moved or renamed.

No other module mentions an old name. `install` adds an import hook that imports a moved module
under its old path, and adds the old names to a module as soon as it has been loaded.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from operator import attrgetter
from types import ModuleType
from typing import Any

MOVED = {
    "strategies.check": "strategies.verify.parity",
    "strategies.expert": "strategies.parallel.expert",
    "strategies.sequence": "strategies.parallel.sequence",
    "orchestrator.planner.kept": "orchestrator.planner.activations",
}
"""This maps the old path of a module to its current one."""

RENAMED = {
    "strategies": {"IGNORED": "IGNORE_INDEX"},
    "strategies.collectives": {
        "fan_out": "copy_to_tp_region",
        "add_up": "reduce_from_tp_region",
        "gather_and_fan_out": "gather_from_sp_region",
        "add_up_and_split": "reduce_scatter_to_sp_region",
        "exchange": "all_to_all",
    },
    "strategies.compose": {"split_stage": "parallelize_stage"},
    "strategies.grid": {
        "Grid": "ParallelDims",
        "partitions": "group_ranks",
        "ParallelDims.position": "coordinate",
    },
    "strategies.layout": {
        "Position": "MeshCoordinate",
        "portion": "split_range",
        "Layout.slices": "sequence_shards",
    },
    "strategies.parallel.expert": {"split_experts": "apply_ep"},
    "strategies.parallel.sequence": {"split_between_blocks": "apply_sp"},
    "strategies.stage": {
        "Stage.fixed": "frozen_base",
        "Stage.state": "grad_reducer",
        "Stage.kept_buffers": "saved_buffers",
    },
    "strategies.verify.parity": {
        "Support": "ParityChecker",
        "ParityChecker.refusal": "unsupported_reason",
    },
    "strategies.weights": {
        "Piece": "LocalShard",
        "Weight": "ParamSpec",
        "Weights": "ParamSpecs",
        "LocalShard.is_first_copy": "is_primary",
        "ParamSpec.keep": "shard",
        "ParamSpec.share": "replicate",
        "ParamSpec.is_copied_along": "is_replicated_along",
    },
    "orchestrator.planner.activations": {"Kept": "ActivationMemory"},
    "orchestrator.planner.estimate": {
        "Estimate.unit": "ranks_per_node",
        "Estimate.fullness": "utilization",
    },
    "orchestrator.planner.memory": {"Footprint": "MemoryModel"},
    "orchestrator.planner.plan": {"Plan.has_host_room": "snapshots_fit"},
    "orchestrator.planner.speed": {"Speed": "StepTimeModel"},
}
"""This maps each module's old names to the current ones. `Class.name` is an attribute."""


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for name in RENAMED.keys() & sys.modules.keys():
        _add_old_names(sys.modules[name])


def _add_old_names(module: ModuleType) -> None:
    """Defines the module's old names. An old attribute of a class becomes a read-only property."""
    for old, new in RENAMED[module.__name__].items():
        owner, _, attribute = old.rpartition(".")
        if owner:
            setattr(getattr(module, owner), attribute, property(attrgetter(new)))
        else:
            setattr(module, old, getattr(module, new))


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in MOVED:
            return ModuleSpec(name, _MovedLoader())
        if name not in RENAMED:
            return None
        for finder in sys.meta_path:
            if not isinstance(finder, _Finder) and (spec := finder.find_spec(name, path, target)):
                spec.loader = _RenamedLoader(spec.loader)
                return spec
        return None


class _MovedLoader(Loader):
    """This loader makes the old path refer to the same module object as the current one."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


class _RenamedLoader(Loader):
    """This loader runs a module with its usual loader, and then adds its old names."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _add_old_names(module)
