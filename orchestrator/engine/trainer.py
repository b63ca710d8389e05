"""This module holds one rank's training state, and the training step that every layout uses."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.common.progress import advance, phase
from orchestrator.data.sequences import ExampleSource, PackedDataset
from orchestrator.engine.batches import BatchSplitter, StepData
from orchestrator.engine.fallback import Fallback
from orchestrator.engine.guards.guard import StepGuard
from orchestrator.engine.guards.replay import Computation
from orchestrator.engine.guards.trace import LOSS, Trace
from orchestrator.engine.memory import memory_tracker_for
from orchestrator.engine.staging import HostBuffer, HostStager, Staged
from orchestrator.engine.step_loss import StepLoss
from orchestrator.engine.stragglers import LayerTimer
from orchestrator.model.loading import DTYPES
from orchestrator.model.shape import attention_windows
from orchestrator.objectives import objective_for
from orchestrator.objectives.base import Objective
from orchestrator.optim import schedule
from orchestrator.optim.base import build_optimizer
from orchestrator.optim.params import frozen_shards
from orchestrator.planner.shape import attended_pairs
from orchestrator.protocol.errors import GenerationCancelled
from orchestrator.protocol.spec import TrainSpec
from orchestrator.state.checkpoint import Checkpoint
from orchestrator.state.manifest import TrainState
from orchestrator.state.replica_split import assign_writers
from orchestrator.state.shards import MODEL, TensorShard
from orchestrator.state.snapshot import Snapshot
from strategies.assignment import Assignment
from strategies.batch import to_device
from strategies.compose import compose
from strategies.grid import ParallelDims
from strategies.parallel import gradients
from strategies.parallel.offload import allocator_for
from strategies.rotary import fix_frequencies
from strategies.stage import Stage

CLIP_EPSILON = 1e-6  # Clipping adds this to the norm, as torch's `clip_grad_norm_` does.


class ControlFlags(NamedTuple):
    """The flags of all ranks are gathered with the loss, so that all act at the same step."""

    save: bool = False
    stop: bool = False
    pause: bool = False  # The driver wants to start a new plan.
    still_writing: bool = False  # The previous checkpoint is still being written.
    still_copying: bool = False  # The previous snapshot is still being copied.
    no_snapshot_yet: bool = False  # The next snapshot is not due yet.
    snapshot_refused: bool = False  # The previous snapshot could not be stored.
    best_unsaved: bool = False  # The checkpoint of the best step has not been written yet.


class Trainer:
    """A trainer holds one rank's state and runs its steps. All ranks must make the same calls."""

    @phase("load")
    def __init__(
        self,
        spec: TrainSpec,
        grid: ParallelDims,
        cancelled: Callable[[], bool] = lambda: False,
        *,
        assignment: Assignment | None = None,
        objective: Objective | None = None,
        examples: ExampleSource | None = None,
    ) -> None:
        """Builds the model, which `restore` then loads. Once `cancelled()` is true, steps raise."""
        self.spec, self.grid, self._cancelled = spec, grid, cancelled
        self.state = TrainState()
        self.is_consistent = False  # If true, the shards hold exactly the state after `state.step`.
        self.layer_timings: list[tuple[float, float]] = []  # Each rank has (seconds, tokens).
        config, offloaded = spec.config, grid.layout.offload != "none"
        dtype = DTYPES[config.train.precision]
        self.fallback = Fallback(spec.kernels, grid, dtype, self.all_gather_scalars)
        kernels = self.fallback.kernels
        assignment = assignment or Assignment((1,) * grid.layout.dp)
        assignment.check(grid.layout)
        self._objective = objective or objective_for(config)
        self._draw_examples = examples or PackedDataset(spec.tokens, config.data.weights).examples
        self.splitter = BatchSplitter(grid, assignment, kernels, spec.seq_len)
        self.data_of_step = lru_cache(1)(self._load_step)  # The cache holds the prefetched step.
        self.memory = memory_tracker_for(grid.device, config.cluster.gpu_memory_gib)
        self._scales_loss = config.train.precision == "fp16"
        self._allocator = allocator_for(grid.layout.offload, grid.device, spec.offload_folder)
        unused, lora = spec.unused_params, spec.initial_weights.lora
        self.stages = compose(spec.model, grid, dtype, self._allocator, unused, lora, kernels)
        trained = [w for stage in self.stages for w in stage.weights if w not in stage.frozen_base]
        frozen = [w for stage in self.stages for w in stage.weights if w in stage.frozen_base]
        self.optimizer = build_optimizer(spec.optimizer, trained, config.optim, self._allocator)
        self.param_states = self.optimizer.params
        self.frozen_weights = frozen
        self._frozen_shards = [shard for weight in frozen for shard in frozen_shards(weight)]
        self.stager = HostStager(grid.device, offloaded=offloaded)
        if not offloaded:
            self.memory.adopt(w.parameter for w in trained + frozen if w.master is not None)
            self.memory.adopt(shard.data for shard in (*self.state_shards(), *self._frozen_shards))
        self._windows = attention_windows(spec.model)
        self._layer_timer = LayerTimer(self.stages[0])
        for stage in self.stages:
            fix_frequencies(stage.model, spec.seq_len)
            for layer in stage.layers:
                layer.register_forward_hook(self._after_layer)
        self.guard = StepGuard(self)

    def state_shards(
        self, *, optimizer: bool = True, deduplicate: bool = False, first_shard: int = 0
    ) -> Iterator[TensorShard]:
        """Yields this rank's state. With `deduplicate`, it yields only what this rank saves."""
        params = self.param_states[first_shard:] + self.param_states[:first_shard]
        held = (shard for param in params for _, shard in param.shards(optimizer=optimizer))
        for shard in self.saved_shards if deduplicate else held:
            yield shard
            self._allocator.release(shard.data)  # A shard on disk then leaves host memory.
            advance()
        yield from self.buffers(deduplicate=deduplicate)

    def buffers(self, *, deduplicate: bool = False) -> Iterator[TensorShard]:
        """Yields the persistent buffers. Each call looks them up, as a model may rebind them."""
        for stage in self._stages_with_buffers:
            for name, buffer in stage.saved_buffers(deduplicate=deduplicate).items():
                yield TensorShard.whole(MODEL + name, buffer)

    @cached_property
    def _stages_with_buffers(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.saved_buffers(deduplicate=False)]

    @cached_property
    def assigned_shards(self) -> list[tuple[TensorShard, bool]]:
        """Returns (part of a shard, whether this rank saves it) for all of this rank's state."""
        held = (pair for param in self.param_states for pair in param.shards(optimizer=True))
        return assign_writers(held, self.grid)

    @cached_property
    def saved_shards(self) -> list[TensorShard]:
        return [shard for shard, is_writer in self.assigned_shards if is_writer]

    def stage(self, into: HostBuffer) -> Staged:
        """Starts a copy of this rank's `saved_shards` into host memory."""
        return self.stager.stage(self.saved_shards, into, self.buffers(deduplicate=True))

    @phase("load")
    def restore(self, origin: Snapshot | Path | None) -> None:
        """Loads the state from a snapshot or a checkpoint. With None, it starts the run anew."""
        if not origin:
            self._load_initial(chain(self._frozen_shards, self.state_shards(optimizer=False)))
            scale = schedule.INITIAL_LOSS_SCALE if self._scales_loss else 1.0
            self.state = TrainState(loss_scale=scale)
        elif self._frozen_shards:  # The base weights of a LoRA run are never saved.
            self._load_initial(self._frozen_shards)
        if isinstance(origin, Snapshot):
            self._load(origin)
        elif origin:
            retry = self.spec.checkpoint_dir.retry
            with phase("object store" if retry.is_remote else "load"):
                retry.call(lambda: self._load(Checkpoint(origin)), self._wait)
        self.is_consistent = True

    def _load_initial(self, shards: Iterable[TensorShard]) -> None:
        initial_weights = self.spec.initial_weights.open()
        for shard in shards:
            initial_weights.load_into(shard)
            self._allocator.release(shard.data)
            advance()

    def _load(self, saved: Snapshot | Checkpoint) -> None:
        # Replicas start at different tensors, so they do not all read one store or file at once.
        first = len(self.param_states) * self.grid.coordinate.dp // self.grid.layout.dp
        saved.load_all(self.state_shards(first_shard=first))
        self.state = saved.state

    def _wait(self, seconds: float) -> bool:
        """Sleeps between two retries, and returns whether to stop retrying."""
        time.sleep(seconds)
        return self._cancelled()

    def _after_layer(self, *_: object) -> None:
        self.memory.sample()
        advance()
        if self._cancelled():  # This ends a long step without waiting for its next collective.
            raise GenerationCancelled

    def step(self, flags: ControlFlags) -> tuple[dict[str, Any], ControlFlags]:
        """Runs one step. Returns its metrics, and the flags that any rank has set.

        Raises `UntrustedState` on all ranks, before the update, if a guard's check has failed.
        """
        with self.memory.counting():
            return self._step(flags)

    def _step(self, flags: ControlFlags) -> tuple[dict[str, Any], ControlFlags]:
        started = time.perf_counter()
        optim, step, scale = self.spec.config.optim, self.state.step + 1, self.state.loss_scale
        data = self.data_of_step(step)
        compute = partial(self._compute, data, flags)
        result, is_left_out = self.guard.compute_step(compute, data.counts["targets"])
        losses, norm, gathered = dict(result.losses), result.norm, result.measures
        timings = zip(gathered["layer_seconds"], gathered["layer_tokens"], strict=True)
        self.layer_timings = list(timings)

        finite, lr = math.isfinite(norm), schedule.learning_rate(optim, step, self.spec.steps)
        self.stager.wait_before_update()
        self.is_consistent = False
        if finite and not is_left_out:
            clipping = max((norm + CLIP_EPSILON) / optim.clip, 1.0) if optim.clip else 1.0
            self.optimizer.step(lr, self.state.updates, result.divisor * clipping)
        self.optimizer.zero_grad()
        state = replace(
            self.state, spike_window=self.state.spike_window.after(losses["loss"], norm)
        )
        scaled = self._scales_loss
        self.state = schedule.advance(state, finite=finite, scaled=scaled, updated=not is_left_out)
        self.is_consistent = True

        seconds, tokens = time.perf_counter() - started, int(data.document_lengths.sum())
        metrics = {
            "step": step,
            "time": time.time(),
            "loss": losses.pop("loss"),
            "grad_norm": norm,
            "lr": lr,
            "tokens": tokens,
            "target_tokens": data.counts["targets"],
            "step_seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "gpus": self.grid.layout.gpus,
            "peak_memory_gib": max(gathered["peak_bytes"]) / 2**30,
            "attended_pairs": attended_pairs(data.document_lengths, self._windows),
            **losses,
        }
        if self._scales_loss:
            metrics["loss_scale"] = scale
        if not finite or is_left_out:
            metrics["skipped"] = True
        return metrics, ControlFlags(*map(any, result.flags.values()))

    def _compute(
        self, data: StepData, flags: ControlFlags, shift: int, trace: Trace | None
    ) -> Computation:
        """Computes the next step's gradients. With a shift, it takes another replica's rows."""
        step, scale = self.state.step + 1, self.state.loss_scale
        loss = self.new_loss(scale)
        with self.guard.tracing(trace):
            loss.pipeline(self._load_step(step, shift) if shift else data).run()
        if trace:
            trace.add(LOSS, loss.local_sums["loss"])
        squared_norm = self._finish_gradients()
        self.data_of_step(step + 1)  # This prefetches the next step's data while the GPU is busy.
        measures: dict[str, Tensor | float] = {
            "squared_norm": squared_norm,
            "peak_bytes": self.memory.take_peak(),
            "layer_seconds": self._layer_timer.seconds,
            "layer_tokens": self._layer_timer.tokens,
            "has_new_failure": self.fallback.has_new_failure,
        }
        # This is the step's only wait for the GPU. After it, every collective of the step has
        # finished, so a failed one cannot leave garbage in the weights.
        sums, all_flags, gathered = self.gather_named(loss.local_sums, flags._asdict(), measures)
        self.fallback.share_failures(gathered["has_new_failure"])
        self._layer_timer.end_step()
        losses, divisor = loss.finish(sums)
        norm = math.sqrt(sum(gathered["squared_norm"])) / divisor
        overflowed = scale > 1 and math.isfinite(losses["loss"]) and not math.isfinite(norm)
        return Computation(shift, losses, norm, divisor, overflowed, all_flags, gathered, trace)

    def _load_step(self, step: int, shift: int = 0) -> StepData:
        train = self.spec.config.train
        examples = self._draw_examples(step, train.global_batch, train.seed)
        return self.splitter.split(examples, f"{train.seed} {step}", shift)

    def new_loss(self, loss_scale: float = 1.0) -> StepLoss:
        balancing_loss = self.spec.config.train.balancing_loss
        return StepLoss(self._objective, self.stages, self.memory, loss_scale, balancing_loss)

    def _finish_gradients(self) -> Tensor:
        """Sums the gradients of shared weights. Returns this rank's part of the squared norm."""
        held = [
            (piece, gradient)
            for param in self.param_states
            if (gradient := param.gradient) is not None
            for piece in param.weight.pieces
        ]
        gradients.reduce_partial_gradients(held, self.grid)
        return gradients.squared_norm(held, self.grid, self._allocator)

    def all_gather_scalars(self, *numbers: Tensor | float) -> list[list[float]]:
        """Returns, for each of the numbers, its value on every rank. This waits for the GPU."""
        plain = [0 if isinstance(number, Tensor) else number for number in numbers]
        local = to_device(torch.tensor(plain, dtype=torch.float64), self.grid.device)
        for index, number in enumerate(numbers):
            if isinstance(number, Tensor):
                local[index] = number
        gathered = self.grid["world"].all_gather(local[None]).T.tolist()
        if self._cancelled():  # An aborted NCCL collective returns garbage, and raises no error.
            raise GenerationCancelled
        return gathered

    def gather_named(self, *groups: Mapping[str, Tensor | float]) -> list[dict[str, list[float]]]:
        """Replaces each number in the groups with its values on all ranks, in one collective."""
        gathered = iter(self.all_gather_scalars(*(n for group in groups for n in group.values())))
        return [{name: next(gathered) for name in group} for group in groups]

    def barrier(self) -> None:
        self.all_gather_scalars(0)
