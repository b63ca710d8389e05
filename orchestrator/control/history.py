"""What a run has learnt from its failures. Pure: the time is an argument."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from math import inf

from orchestrator.planner.hardware import Node
from strategies import Layout

STRIKES, LEFT_OUT_SECONDS = 3, 600.0
GPU_FAULTS = 2
"""A GPU with this many errors is quarantined for the rest of the run."""
CALM_SECONDS = 90.0
"""A node that fails this soon after the run has grown onto it has flapped."""
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 10.0, 600.0
STEP_DOWN = 0.85
"""Of a layout's estimate: the room that is left after it has run out of memory."""


@dataclass
class History:
    failures_in_a_row: int = 0
    """With no new step between."""
    grows_from: float = -inf
    _strikes: Counter[str] = field(default_factory=Counter)
    _left_out_until: dict[str, float] = field(default_factory=dict)
    _gone: set[str] = field(default_factory=set)
    """Dead or silent, though Ray may list them for a while yet."""
    _grew_at: float = -inf
    _newcomers: frozenset[str] = frozenset()
    _flaps: int = 0
    _began_from: float = inf
    _room: dict[str, float] = field(default_factory=dict)
    """By kind of GPU."""
    quarantined_gpus: Counter[str] = field(default_factory=Counter)
    """The number of quarantined GPUs on each node."""
    _gpu_faults: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The number of errors of each GPU, by its node and Ray's id for it."""
    _program_errors: set[tuple[str, str | None]] = field(default_factory=set)
    """The GPUs that, since the last new step, had an error that a bug could explain."""
    _library_ooms: set[Layout] = field(default_factory=set)
    """The layouts under which a library has run out of memory."""

    def made_progress(self, nodes: Iterable[str]) -> None:
        self.failures_in_a_row = 0
        self._program_errors.clear()
        for node in nodes:
            self._strikes.pop(node, None)

    def began_from(self, step: int) -> None:
        """After a fall back to a checkpoint, steps that are redone and kept are progress too."""
        if step > self._began_from:
            self.failures_in_a_row = 0
        self._began_from = step

    def came_back(self, node: str) -> None:
        """It had gone silent, and answers again. That may be all that it can do."""
        if self._strikes[node] < STRIKES:
            self._gone.discard(node)
            self._left_out_until.pop(node, None)

    def grew(self, nodes: Iterable[str], now: float) -> None:
        self._newcomers, self._grew_at = frozenset(nodes), now

    def lost(self, nodes: Collection[str], now: float, *, gone: bool = False) -> list[str]:
        """Returns the living nodes that have now failed too often."""
        flapped = now - self._grew_at < CALM_SECONDS and not self._newcomers.isdisjoint(nodes)
        self._flaps = self._flaps + 1 if flapped else 0
        # One flap may be chance. From the second on, each doubles the wait before the next growth.
        if self._flaps > 1:
            pause = FIRST_PAUSE_SECONDS * 2 ** min(self._flaps - 2, 10)
            self.grows_from = now + min(pause, LONGEST_PAUSE_SECONDS)
        self._strikes.update(nodes)
        out = [node for node in nodes if gone or self._strikes[node] >= STRIKES]
        for node in out:
            self._left_out_until[node] = now + LEFT_OUT_SECONDS
            if not gone:
                del self._strikes[node]
        self._gone |= set(nodes) if gone else set()
        return [] if gone else out

    def record_gpu_fault(self, node: str, gpu: str) -> bool:
        """Returns whether the GPU is now quarantined."""
        self._gpu_faults[node, gpu] += 1
        if self._gpu_faults[node, gpu] != GPU_FAULTS:
            return False
        self.quarantined_gpus[node] += 1
        return True

    def record_program_error(self, node: str, gpu: str | None) -> bool:
        """Returns whether another GPU had such an error too, with no new step between."""
        self._program_errors.add((node, gpu))
        return len(self._program_errors) > 1

    def record_library_oom(self, layout: Layout) -> bool:
        """Returns whether a library has run out of memory under this layout before."""
        is_repeated = layout in self._library_ooms
        self._library_ooms.add(layout)
        return is_repeated

    def forget_ooms(self) -> None:
        """Gives every GPU its full memory again."""
        self._room.clear()

    def ran_out(self, nodes: Iterable[Node], estimate: float) -> None:
        """The estimate was too low. So whatever is estimated near it is taken not to fit."""
        for node in nodes:
            self._room[node.gpu] = min(self._room.get(node.gpu, inf), STEP_DOWN * estimate)

    def usable(self, nodes: Iterable[Node], now: float) -> list[Node]:
        """As they have shown themselves to be. A failing node stays if it is the last."""
        there = [
            replace(node, gpu_memory=min(node.gpu_memory, self._room.get(node.gpu, inf)))
            for node in nodes
            if node.gpus and not (node.id in self._gone and self._is_out(node, now))
        ]
        return [node for node in there if not self._is_out(node, now)] or there

    def _is_out(self, node: Node, now: float) -> bool:
        return now < self._left_out_until.get(node.id, -inf)
