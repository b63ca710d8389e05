"""One layout on one pool of nodes, with what the models of memory and speed say of it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from orchestrator.planner.hardware import GIB, Node
from orchestrator.planner.layouts import Layouts
from orchestrator.planner.links import Links
from orchestrator.planner.memory import Footprint, Memory
from orchestrator.planner.placement import Pool
from orchestrator.planner.shape import Workload
from orchestrator.planner.speed import Speed
from orchestrator.planner.stages import balance
from strategies import Layout

FIELDS = [field.name for field in fields(Layout) if field.name not in ("stages", "offload")]


@dataclass(frozen=True)
class Estimate:
    work: Workload
    layout: Layout
    pool: Pool
    unit: int
    pp_inside: bool = False

    @classmethod
    def of(cls, layouts: Layouts, index: tuple[int, ...], pool: Pool) -> "Estimate":
        def value(name: str) -> Any:
            array = getattr(layouts, name)
            return array[tuple(i % n for i, n in zip(index, array.shape, strict=True))].item()

        chosen = {name: value(name) for name in FIELDS}
        chosen |= {} if chosen["zero"] else {"shard": 1}
        stages = balance(layouts.work.model, chosen["pp"] * value("chunks"))
        layout = Layout(**chosen, offload=layouts.offload, stages=stages)
        return cls(layouts.work, layout, pool, value("unit"), value("pp_inside"))

    def but(self, **changes: Any) -> "Estimate":
        return replace(self, layout=replace(self.layout, **changes))

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The node of each rank."""
        return self.pool.place(self.layout, self.unit, pp_inside=self.pp_inside)

    @cached_property
    def memory(self) -> dict[str, float]:
        """Bytes of the fullest GPU at its fullest. The parts add up to `peak`."""
        moments = np.array([np.broadcast_arrays(*m) for m in self._footprint.moments])[..., 0]
        moment, rank = np.unravel_index(moments.sum(1).argmax(), moments.sum(1).shape)
        parts = dict(zip(Memory._fields, moments[moment, :, rank].tolist(), strict=True))
        return {"peak": sum(parts.values())} | parts

    @property
    def host_memory(self) -> float:
        return self._footprint.host.item()

    @property
    def disk(self) -> float:
        return self._footprint.disk.item()

    @property
    def fullness(self) -> float:
        return self._footprint.fullness.item()

    @property
    def fits(self) -> bool:
        return self.fullness <= 1

    @cached_property
    def seconds(self) -> dict[str, float]:
        return {name: part.item() for name, part in self._speed.step()._asdict().items()}

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def tokens_per_second(self) -> float:
        return self.work.global_batch * self.work.seq_len / self.step_seconds

    def mfu(self, tokens_per_second: float) -> float:
        """Returns the share of the GPUs' peak that this speed needs, on the run's typical rows."""
        model, row = self.work.model, self.work.typical_row
        flops = model.flops(1, row.targets, row.keys * len(model.layers))
        return flops * tokens_per_second / self.peak_flops

    def mfu_of_step(self, metrics: Mapping[str, Any]) -> float:
        """Returns the share of the GPUs' peak that a step has used, from a trainer's metrics."""
        counts = (metrics[name] for name in ("tokens", "target_tokens", "attended_pairs"))
        return float(self.work.model.flops(*counts) / metrics["step_seconds"] / self.peak_flops)

    @property
    def peak_flops(self) -> float:
        """The operations a second of all the GPUs, in the run's precision."""
        floor = self.pool.floor
        is_half = self.work.number(virtual=floor.virtual) == 2
        return self.layout.gpus * (floor.speeds.tensor if is_half else floor.speeds.fp32)

    @property
    def kernels(self) -> dict[str, Any]:
        """Says what runs for attention and the loss, and whether the layers are compiled."""
        options, cuda = self.work.kernels, not self.pool.floor.virtual
        flash = self.work.precision != "fp32" and all(node.bf16 for node in self.nodes)
        return options.summary(options.attention_kernel(cuda=cuda, flash=flash))

    @property
    def links(self) -> Links:
        return self._speed.links

    def to_dict(self) -> dict[str, Any]:
        return {
            "layout": self.layout.to_dict(),
            "gpus": self.layout.gpus,
            "fits": self.fits,
            "memory_gib": {name: size / GIB for name, size in self.memory.items()},
            "host_memory_gib": self.host_memory / GIB,
            "disk_gib": self.disk / GIB,
            "step_seconds": self.step_seconds,
            "seconds": self.seconds,
            "tokens_per_second": self.tokens_per_second,
        }

    @cached_property
    def layouts(self) -> Layouts:
        values = {name: getattr(self.layout, name) for name in FIELDS}
        values |= {"chunks": len(self.layout.stages) // self.layout.pp}
        values |= {"unit": self.unit, "pp_inside": self.pp_inside}
        arrays = {name: np.array([value]) for name, value in values.items()}
        return Layouts(self.work, **arrays, offload=self.layout.offload)

    @cached_property
    def _footprint(self) -> Footprint:
        return Footprint(self.layouts, self.pool.floor)

    @cached_property
    def _speed(self) -> Speed:
        return Speed(self.layouts, self.pool.floor)
