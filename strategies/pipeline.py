"""Running a step's micro-batches through this rank's stages. Without PP there is one stage."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from strategies.batch import MicroBatch
from strategies.dropout import reseed
from strategies.grid import Grid
from strategies.linear import Owed
from strategies.schedule import Action, Task, forward_program, program
from strategies.stage import Stage

Loss = Callable[..., Tensor]
"""Takes a micro-batch and the last stage's outputs, and returns the number to differentiate."""


class Pipeline:
    """The forward and backward passes of one step."""

    def __init__(
        self, stages: Sequence[Stage], grid: Grid, batches: Sequence[MicroBatch], loss: Loss
    ) -> None:
        self._stages = {stage.index: stage for stage in stages}
        self._grid, self._batches, self._loss = grid, batches, loss
        self._arriving: dict[Task, list[tuple[Tensor, Any]]] = {}
        self._leaving: dict[str, list[tuple[Tensor, Any]]] = {}
        self._result: list[Tensor] = []
        self._in_flight: dict[tuple[int, int], tuple[list[Tensor], list[Tensor]]] = {}
        self._owed: dict[tuple[int, int], list[tuple[nn.Module, list[Owed]]]] = defaultdict(list)

    def run(self) -> None:
        """Afterwards each parameter's gradient is summed over micro-batches and replicas."""
        self._follow(partial(program, self._grid.layout.pp_schedule))

    @torch.no_grad()
    def run_forward(self) -> None:
        self._follow(forward_program)

    def _follow(self, actions: Callable[[int, int, int, int], list[Action]]) -> None:
        layout, rank = self._grid.layout, self._grid.position.pp
        for stage in self._stages.values():
            stage.state.begin_step()
        for verb, task in actions(layout.pp, len(layout.stages), len(self._batches), rank):
            name = task.kind if verb == "run" else verb
            getattr(self, f"_{name}")(self._stages[task.stage], task)
        for messages in self._leaving.values():
            _wait_for(messages)
        for stage in self._stages.values():
            stage.state.end_step()

    def _forward(self, stage: Stage, task: Task) -> None:
        batch = self._batches[task.micro_batch]
        inputs = [tensor.requires_grad_() for tensor in _wait_for(self._arriving.pop(task, []))]
        if stage.kernels.has_dropout:
            reseed(self._grid.device, batch.seed + stage.index)
        outputs = stage(batch, *inputs)
        if stage.is_last:
            outputs = [self._loss(batch, *outputs)]
        if torch.is_grad_enabled():
            self._in_flight[task.stage, task.micro_batch] = inputs, outputs
        self._result = [tensor.detach() for tensor in outputs]

    def _backward(self, stage: Stage, task: Task) -> None:
        inputs, outputs = self._in_flight.pop((task.stage, task.micro_batch))
        put_off = bool(stage.owed)
        stage.state.before_backward(last=self._is_last(task) and not put_off, put_off=put_off)
        gradients = _wait_for(self._arriving.pop(task, [])) or [torch.ones_like(outputs[0])]
        live = [n for n, output in enumerate(outputs) if output.requires_grad]  # a tally may not
        torch.autograd.backward([outputs[n] for n in live], [gradients[n] for n in live])
        stage.state.after_backward()
        self._result = [torch.zeros_like(t) if t.grad is None else t.grad for t in inputs]
        for layer, owed in stage.owed.items():
            self._owed[task.stage, task.micro_batch].append((layer, owed.copy()))
            owed.clear()

    def _weights(self, stage: Stage, task: Task) -> None:
        stage.state.before_backward(last=self._is_last(task))
        with torch.no_grad():
            for layer, owed in reversed(self._owed.pop((task.stage, task.micro_batch))):
                while owed:
                    owed.pop().pay()
                stage.state.finish_layer(layer)
        stage.state.after_backward()

    def _is_last(self, task: Task) -> bool:
        return task.micro_batch == len(self._batches) - 1

    def _send(self, stage: Stage, task: Task) -> None:
        _wait_for(self._leaving.pop(task.kind, []))  # bounds the memory that sends hold
        peer = stage.index + (1 if task.kind == "forward" else -1)
        self._leaving[task.kind] = self._post(dist.isend, self._result, peer)

    def _receive(self, stage: Stage, task: Task) -> None:
        peer = stage.index - (1 if task.kind == "forward" else -1)
        room = stage.empty_input(self._batches[task.micro_batch])
        self._arriving[task] = self._post(dist.irecv, room, peer)

    def _post(self, start: Any, tensors: list[Tensor], stage: int) -> list[tuple[Tensor, Any]]:
        group = self._grid["pp"]
        peer = group.ranks[stage % group.size]
        dense = [tensor.contiguous() for tensor in tensors]
        return [(tensor, start(tensor, peer, group.process_group)) for tensor in dense]


def _wait_for(messages: list[tuple[Tensor, Any]]) -> list[Tensor]:
    for _, work in messages:
        work.wait()
    return [tensor for tensor, _ in messages]
