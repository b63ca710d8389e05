"""One rank's state, and the one training step that every layout uses."""

import math
import time
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.data.sequences import Sequences
from orchestrator.engine import optimizer
from orchestrator.engine.batches import micro_batches, rows_of_step
from orchestrator.engine.fallback import Fallback
from orchestrator.engine.job import Halted, Job
from orchestrator.engine.memory import meter_for
from orchestrator.engine.model import DTYPES
from orchestrator.engine.objective import Objective
from orchestrator.engine.pace import Pace
from orchestrator.engine.shape import attention_windows
from orchestrator.engine.staging import HostCopy, HostStager, Staged
from orchestrator.planner.shape import attended_pairs
from orchestrator.state.boxes import MODEL, Box
from orchestrator.state.checkpoint import Checkpoint
from orchestrator.state.manifest import Progress
from orchestrator.state.shares import assign_shares
from orchestrator.state.snapshot import Snapshot
from strategies import gradients
from strategies.batch import to_device
from strategies.compose import compose
from strategies.grid import Grid
from strategies.offload import store_for
from strategies.pipeline import Pipeline
from strategies.rotary import fix_frequencies


class Requests(NamedTuple):
    """What any rank may ask of all. It travels with the loss, so all act at the same step."""

    save: bool = False
    stop: bool = False
    pause: bool = False
    """For a new plan."""
    still_writing: bool = False
    """The last checkpoint."""
    still_copying: bool = False
    """The last snapshot."""
    no_snapshot_yet: bool = False
    snapshot_refused: bool = False


class Trainer:
    """Every rank of the grid makes the same calls in the same order."""

    def __init__(self, job: Job, grid: Grid, halted: Callable[[], bool] = lambda: False) -> None:
        self.job, self.grid, self._halted = job, grid, halted
        self.progress = Progress()
        self.is_intact = False
        """Whether the boxes hold exactly the state after `progress.step`."""
        self.paces: list[tuple[float, float]] = []
        config, offloaded = job.config, grid.layout.offload != "none"
        dtype = DTYPES[config.train.precision]
        self.fallback = Fallback(job.kernels, grid, dtype, self.tell_all)
        self._kernels = kernels = self.fallback.kernels
        sequences = Sequences(job.tokens, job.config.data.weights)
        self._rows_of = lru_cache(1)(partial(rows_of_step, job, sequences, grid, kernels))
        self.meter = meter_for(grid.device, config.cluster.gpu_memory_gib)
        self._scaled = config.train.precision == "fp16"
        self._store = store = store_for(grid.layout.offload, grid.device, job.offload_folder)
        self.stages = compose(job.model, grid, dtype, store, job.frozen, job.start.lora, kernels)
        weights = [(w, w in stage.fixed) for stage in self.stages for w in stage.weights]
        self.shards = [optimizer.Shard(weight, store) for weight, fixed in weights if not fixed]
        self._fixed = [
            box
            for weight in (weight for weight, fixed in weights if fixed)
            for _, box in optimizer.boxes_of(weight, MODEL, optimizer.own_tensor(weight))
        ]
        self._adam = optimizer.AdamW(self.shards, store, config.optim, offloaded=offloaded)
        self.stager = HostStager(grid.device, offloaded=offloaded)
        if not offloaded:
            self.meter.adopt(w.parameter for w, _ in weights if w.master is not None)
            self.meter.adopt(box.data for box in (*self.boxes(), *self._fixed))
        self._windows = attention_windows(job.model)
        self._pace = Pace(self.stages[0])
        self._objective = Objective(job, self.stages[-1], self.meter.sample)
        for stage in self.stages:
            fix_frequencies(stage.model, job.seq_len)
            for layer in stage.layers:
                layer.register_forward_hook(self._after_a_layer)

    def boxes(
        self, *, moments: bool = True, once: bool = False, first_shard: int = 0
    ) -> Iterator[Box]:
        """This rank's state. With `once`, only its share of what the ranks save between them."""
        shards = self.shards[first_shard:] + self.shards[:first_shard]
        held = (box for shard in shards for _, box in shard.boxes(moments=moments))
        for box in self.own_state if once else held:
            yield box
            self._store.release(box.data)
        yield from self.buffers(once=once)

    def buffers(self, *, once: bool = False) -> Iterator[Box]:
        """The model's persistent buffers. They are looked up anew, as a model may rebind them."""
        for stage in self._stages_with_buffers:
            for name, buffer in stage.kept_buffers(once=once).items():
                yield Box.whole(MODEL + name, buffer)

    @cached_property
    def _stages_with_buffers(self) -> list[Any]:
        return [stage for stage in self.stages if stage.kept_buffers(once=False)]

    @cached_property
    def shares(self) -> list[tuple[Box, bool]]:
        """The weights and moments in parts, each with whether this rank saves it."""
        held = (pair for shard in self.shards for pair in shard.boxes(moments=True))
        return assign_shares(held, self.grid)

    @cached_property
    def own_state(self) -> list[Box]:
        return [box for box, is_own in self.shares if is_own]

    def stage(self, into: HostCopy) -> Staged:
        """Starts a copy of `boxes(once=True)` to memory that was allocated for `own_state`."""
        return self.stager.stage(self.own_state, into, self.buffers(once=True))

    def restore(self, origin: Snapshot | Path | None) -> None:
        """Fills the state from memory, from a checkpoint or as it is at the start of the run."""
        if not origin or self._fixed:
            start = self.job.start.open()
            for box in chain(self._fixed, () if origin else self.boxes(moments=False)):
                start.fill(box)
                self._store.release(box.data)
        if isinstance(origin, Snapshot):
            self._load(origin)
        elif origin:
            self.job.shelf.patiently(lambda: self._load(Checkpoint(origin)), self._wait)
        else:
            self.progress = Progress(loss_scale=optimizer.FIRST_LOSS_SCALE if self._scaled else 1.0)
        self.is_intact = True

    def _load(self, saved: Snapshot | Checkpoint) -> None:
        # Replicas start at different tensors, so they do not all read one holder or file at once.
        first = len(self.shards) * self.grid.position.dp // self.grid.layout.dp
        saved.fill_all(self.boxes(first_shard=first))
        self.progress = saved.progress

    def _wait(self, seconds: float) -> bool:
        time.sleep(seconds)
        return self._halted()

    def _after_a_layer(self, *_: object) -> None:
        self.meter.sample()
        if self._halted():  # a long step need not run on to its next collective
            raise Halted

    def step(
        self, asked: Requests, before_evaluating: Callable[[], None] = lambda: None
    ) -> tuple[dict[str, Any], Requests]:
        """Returns the step's metrics and all ranks' requests, the same on every rank."""
        with self.meter.counting():
            metrics, asked = self._step(asked)
            if self.job.evaluates_at(self.progress.step):
                # A state offered before its step is reported would leave a gap in the curve.
                self.is_intact = False
                before_evaluating()
                metrics["eval_loss"] = self._evaluate()
                self.is_intact = True
            return metrics, asked

    def _step(self, asked: Requests) -> tuple[dict[str, Any], Requests]:
        started = time.perf_counter()
        optim, step, scale = self.job.config.optim, self.progress.step + 1, self.progress.loss_scale
        batches, rows, tokens, targets, lengths = self._rows_of(step, scale)

        objective, sums = self._objective.begin(scale / rows)
        Pipeline(self.stages, self.grid, batches, objective).run()
        squared_norm = self._finish_gradients()
        self._rows_of(step + 1, scale)  # while the device is still at work
        # The step's one wait for the device. Past it, every collective of the step has finished,
        # so a failed one cannot leave garbage in the weights.
        measures = self.meter.take_peak(), self._pace.seconds, self._pace.tokens
        loss, aux_loss, counted, squares, peaks, times, sizes, news, *requests = self.tell_all(
            *sums, squared_norm, *measures, self.fallback.has_news, *asked
        )
        self.fallback.agree(news)
        self.paces = list(zip(times, sizes, strict=True))
        self._pace.end_step()

        count = self._objective.count(targets, sum(counted))
        divisor = scale * count / max(targets, 1)
        norm = math.sqrt(sum(squares)) / divisor
        finite, lr = math.isfinite(norm), optimizer.learning_rate(optim, step, self.job.steps)
        self.stager.wait_before_update()
        self.is_intact = False
        if finite:
            excess = max((norm + 1e-6) / optim.clip, 1.0) if optim.clip else 1.0
            self._adam.update(lr, self.progress.updates, divisor * excess)
        self._adam.clear_gradients()
        self.progress = optimizer.advance(self.progress, finite=finite, scaled=self._scaled)
        self.is_intact = True

        seconds = time.perf_counter() - started
        metrics = {
            "step": step,
            "time": time.time(),
            "loss": sum(loss) / count,
            "grad_norm": norm,
            "lr": lr,
            "tokens": tokens,
            "target_tokens": targets,
            "step_seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "gpus": self.grid.layout.gpus,
            "peak_memory_gib": max(peaks) / 2**30,
            "attended_pairs": attended_pairs(lengths, self._windows),
        }
        if self._objective.balance is not None:
            metrics["aux_loss"] = sum(aux_loss) / rows
        metrics |= {"loss_scale": scale} if self._scaled else {}
        metrics |= {} if finite else {"skipped": True}
        return metrics, Requests(*map(any, requests))

    def _evaluate(self) -> float:
        """The loss over all held-out rows, without dropout."""
        assert self.job.held_out
        held_out = Sequences(self.job.held_out, held_out=True)
        (objective, sums), targets = self._objective.begin(), 0
        for stage in self.stages:
            stage.eval()
        for rows in held_out.in_order(self.job.config.train.global_batch):
            targets += sum(row.targets for row in rows)
            batches = micro_batches(rows, self.grid, self._kernels, self.job.seq_len, "")
            Pipeline(self.stages, self.grid, batches, objective).run_forward()
        for stage in self.stages:
            stage.train()
        loss, _, counted = map(sum, self.tell_all(*sums))
        return loss / self._objective.count(targets, counted)

    def _finish_gradients(self) -> Tensor:
        """Returns this rank's share of their squared norm."""
        held = [
            (piece, gradient)
            for shard in self.shards
            if (gradient := shard.gradient) is not None
            for piece in shard.weight.pieces
        ]
        gradients.add_up_partial(held, self.grid)
        return gradients.squared_norm(held, self.grid, self._store)

    def tell_all(self, *numbers: Tensor | float) -> list[list[float]]:
        """Each of the numbers as every rank has it."""
        plain = [0 if isinstance(number, Tensor) else number for number in numbers]
        mine = to_device(torch.tensor(plain, dtype=torch.float64), self.grid.device)
        for place, number in enumerate(numbers):
            if isinstance(number, Tensor):
                mine[place] = number
        told = self.grid["world"].all_gather(mine[None]).T.tolist()
        if self._halted():  # an aborted collective of NCCL ends with garbage, and with no error
            raise Halted
        return told

    def wait_for_all(self) -> None:
        self.tell_all(0)
