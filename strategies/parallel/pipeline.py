"""This module runs a rank's part of the pipeline schedule. Without PP there is one stage."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from strategies.batch import MicroBatch
from strategies.dropout import reseed
from strategies.grid import ParallelDims
from strategies.parallel.deferred_wgrad import DeferredWeightGrad
from strategies.parallel.schedule import Action, Task, forward_program, program
from strategies.stage import Stage

Loss = Callable[[int, list[Tensor]], Tensor]
"""A loss maps a micro-batch's index and the last stage's outputs to a scalar to minimise."""
Transfers = list[tuple[Tensor, Any]]  # Each tensor in transit comes with its `dist.Work`.
DeferredByLayer = list[tuple[nn.Module, list[DeferredWeightGrad]]]


@contextmanager
def holding_weights(stages: Iterable[Stage]) -> Iterator[None]:
    """Surrounds the passes of one step. Below ZeRO-3, they cast and gather each weight once."""
    for stage in stages:
        stage.grad_reducer.begin_step()
    yield
    for stage in stages:
        stage.grad_reducer.end_step()


class Pipeline:
    def __init__(
        self, stages: Sequence[Stage], grid: ParallelDims, batches: Sequence[MicroBatch], loss: Loss
    ) -> None:
        self._stages = {stage.index: stage for stage in stages}
        self._grid, self._batches, self._loss = grid, batches, loss
        self._receives: dict[Task, Transfers] = {}
        self._sends: dict[str, Transfers] = {}
        self._to_send: list[Tensor] = []  # These are the last task's activations or gradients.
        self._in_flight: dict[tuple[int, int], tuple[list[Tensor], list[Tensor]]] = {}
        """By stage and micro-batch, this keeps the inputs and outputs for the backward pass."""
        self._deferred: dict[tuple[int, int], DeferredByLayer] = defaultdict(list)

    def run(self) -> None:
        """Runs all passes. The gradients are then summed over micro-batches and replicas."""
        with holding_weights(self._stages.values()):
            self._execute(partial(program, self._grid.layout.pp_schedule))

    @torch.no_grad()
    def run_forward(self) -> None:
        with holding_weights(self._stages.values()):
            self.run_forward_passes()

    @torch.no_grad()
    def run_forward_passes(self) -> None:
        """Runs only the forward passes. The caller must be inside `holding_weights`."""
        self._execute(forward_program)

    def _execute(self, actions: Callable[[int, int, int, int], list[Action]]) -> None:
        layout, rank = self._grid.layout, self._grid.coordinate.pp
        run = {"forward": self._forward, "backward": self._backward, "weights": self._weights}
        handlers = run | {"send": self._send, "receive": self._receive}
        for verb, task in actions(layout.pp, len(layout.stages), len(self._batches), rank):
            handlers[task.kind if verb == "run" else verb](self._stages[task.stage], task)
        for messages in self._sends.values():
            _wait_for(messages)

    def _forward(self, stage: Stage, task: Task) -> None:
        batch = self._batches[task.micro_batch]
        inputs = [tensor.requires_grad_() for tensor in _wait_for(self._receives.pop(task, []))]
        if stage.kernels.has_dropout:
            reseed(self._grid.device, batch.dropout_seed + stage.index)
        outputs = stage(batch, *inputs)
        if stage.is_last:
            outputs = [self._loss(task.micro_batch, outputs)]
        if torch.is_grad_enabled():
            self._in_flight[task.stage, task.micro_batch] = inputs, outputs
        self._to_send = [tensor.detach() for tensor in outputs]

    def _backward(self, stage: Stage, task: Task) -> None:
        inputs, outputs = self._in_flight.pop((task.stage, task.micro_batch))
        defer_wgrad = bool(stage.deferred_wgrads)
        last = self._is_last(task) and not defer_wgrad
        stage.grad_reducer.before_backward(last=last, defer_wgrad=defer_wgrad)
        gradients = _wait_for(self._receives.pop(task, [])) or [torch.ones_like(outputs[0])]
        # The router statistics have no gradient on a stage without routers.
        with_grad = [n for n, output in enumerate(outputs) if output.requires_grad]
        torch.autograd.backward([outputs[n] for n in with_grad], [gradients[n] for n in with_grad])
        stage.grad_reducer.after_backward()
        self._to_send = [torch.zeros_like(t) if t.grad is None else t.grad for t in inputs]
        for layer, deferred in stage.deferred_wgrads.items():
            self._deferred[task.stage, task.micro_batch].append((layer, deferred.copy()))
            deferred.clear()

    def _weights(self, stage: Stage, task: Task) -> None:
        stage.grad_reducer.before_backward(last=self._is_last(task))
        with torch.no_grad():
            for layer, deferred in reversed(self._deferred.pop((task.stage, task.micro_batch))):
                while deferred:
                    deferred.pop().compute()
                stage.grad_reducer.finish_layer(layer)
        stage.grad_reducer.after_backward()

    def _is_last(self, task: Task) -> bool:
        return task.micro_batch == len(self._batches) - 1

    def _send(self, stage: Stage, task: Task) -> None:
        _wait_for(self._sends.pop(task.kind, []))  # This bounds the memory that sends hold.
        peer = stage.index + (1 if task.kind == "forward" else -1)
        self._sends[task.kind] = self._start_transfers(dist.isend, self._to_send, peer)

    def _receive(self, stage: Stage, task: Task) -> None:
        peer = stage.index - (1 if task.kind == "forward" else -1)
        buffers = stage.empty_input(self._batches[task.micro_batch])
        self._receives[task] = self._start_transfers(dist.irecv, buffers, peer)

    def _start_transfers(self, start: Any, tensors: list[Tensor], stage: int) -> Transfers:
        group = self._grid["pp"]
        peer = group.ranks[stage % group.size]
        dense = [tensor.contiguous() for tensor in tensors]
        return [(tensor, start(tensor, peer, group.process_group)) for tensor in dense]


def _wait_for(messages: Transfers) -> list[Tensor]:
    for _, work in messages:
        work.wait()
    return [tensor for tensor, _ in messages]
