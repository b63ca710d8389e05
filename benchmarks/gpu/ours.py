"""Our engine as a contender: under the planner's layout, compiled, and with snapshots on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig

from benchmarks.gpu.options import PEER_MICRO_BATCH, GpuInfo
from benchmarks.gpu.timer import Timer
from benchmarks.gpu.workloads import Workload
from orchestrator.control.workload import workload as workload_of
from orchestrator.engine.job import Report, Stepped, Unprotected
from orchestrator.engine.loop import Loop
from orchestrator.engine.model import DTYPES
from orchestrator.engine.rendezvous import Meeting
from orchestrator.engine.snapshots import Snapshots
from orchestrator.engine.trainer import Requests, Trainer
from orchestrator.planner.choose import choose
from orchestrator.planner.hardware import GIB, Node, as_told, detected
from orchestrator.state.boxes import Box, Source
from orchestrator.state.ledger import Extent, Moment, Part
from orchestrator.state.start import Start
from strategies.kernels.attention import kernel_on
from tests.support.runs import Run

SETTINGS = {
    "train.precision": "bf16",
    "train.steps": 1_000_000,  # With `train.compile=auto`, a long run is compiled.
    "optim.lr": 1e-5,
    "checkpoint.every_minutes": None,
}
STALL_TRIALS = 3


class Ours:
    def __init__(self, workload: Workload, gpu: GpuInfo, folder: Path) -> None:
        """Makes the job and the plan, which needs no GPU."""
        self._folder, self._times_stall = folder, "snapshot_stall" in workload.targets
        AutoConfig.for_model(**workload.architecture).save_pretrained(folder / "model")
        keys = SETTINGS | {
            "train.global_batch": workload.rows,
            "data.seq_len": workload.seq_len,
            "data.pack": bool(workload.mean_document),
            "lora.rank": workload.lora_rank,
        }
        keys |= {key: value for key, value in workload.overrides.items() if key != PEER_MICRO_BATCH}
        documents = [document for row in workload.data() for document in row]
        run = Run.create(folder / "run", folder / "model", documents, keys)
        config = run.job.config
        node = detected(Node("0", "localhost", 1), *gpu, True, config.cluster)
        self._node = as_told(node, config.cluster)
        self._plan = choose(workload_of(run.job, run.model), [self._node], config.strategy)
        self._job = replace(run.job, kernels=self._plan.estimate.work.kernels)

    def train(self, device: torch.device, timer: Timer) -> None:
        layout, estimate = self._plan.layout, self._plan.estimate
        start = {field.name: getattr(self._job.start, field.name) for field in fields(Start)}
        job = replace(self._job, start=_RandomStart(**start, device=device))
        trainer = Trainer(job, Meeting().join(layout, 0, device, str(self._folder / "ranks")))
        trainer.restore(None)
        timer.send(
            {
                "layout": str(layout),
                "micro_batch": layout.micro_batch,
                "planned_kernels": estimate.kernels,
                "planned_tokens_per_second": estimate.tokens_per_second,
                "planned_gib": estimate.memory["peak"] / GIB,
            }
        )
        timer.send(_kernels_of(trainer))
        snapshots = _CountedSnapshots(trainer, _CopyingSink())
        script = self._script(timer, trainer, snapshots)

        def report(event: Report) -> None:
            if isinstance(event, Stepped):
                timer.add(event.metrics)
            elif isinstance(event, Unprotected):
                raise RuntimeError(f"Snapshots have stopped: {event.reason}")

        def asked() -> Requests:
            return Requests(pause=next(script, "ended") == "ended")

        Loop(trainer, "benchmark", report, asked, snapshots).run()

    def _script(
        self, timer: Timer, trainer: Trainer, snapshots: "_CountedSnapshots"
    ) -> Iterator[None]:
        # The first snapshot allocates its buffers, so it belongs to the warm-up.
        timed = yield from timer.speed(is_warm=lambda: snapshots.sink.complete > 0)
        timer.send(_kernels_of(trainer))  # A compilation can fail in any of these steps.
        taken = sum(step["step"] - 1 in snapshots.steps for step in timed)
        timer.send({"snapshots_while_timed": taken, "snapshot_gib": snapshots.sink.size / GIB})
        if self._node.known:  # Otherwise the catalogue has no peak for this GPU.
            each = [self._plan.estimate.mfu_of_step(s | {"step_seconds": s["wall"]}) for s in timed]
            timer.send({"mfu": fmean(each, weights=[step["wall"] for step in timed])})
        snapshots.is_automatic = False
        if self._times_stall:
            yield from _time_the_stall(timer, snapshots)
        yield from timer.profile()


def _kernels_of(trainer: Trainer) -> dict[str, Any]:
    """Says which kernels run now, and which were dropped for what reason."""
    options, dtype = trainer.fallback.kernels, DTYPES[trainer.job.config.train.precision]
    attention = kernel_on(trainer.grid.device, dtype, options)
    return {"kernels": options.summary(attention), "dropped": dict(trainer.fallback.dropped)}


def _time_the_stall(timer: Timer, snapshots: "_CountedSnapshots") -> Iterator[None]:
    """The stall is all the time that the steps lose until the sink has the whole snapshot."""
    yield from timer.steps(1, until=snapshots.is_idle)
    usual = median(step["wall"] for step in (yield from timer.steps(3)))
    stalls = []
    for _ in range(STALL_TRIALS):
        snapshots.take_now()
        # The update that waits for the copy is queued in the first step, and delays the second.
        steps = yield from timer.steps(2, until=snapshots.is_idle)
        stalls.append(sum(step["wall"] - usual for step in steps))
    timer.send({"snapshot_stall": max(median(stalls), 0.0), "snapshot_stalls": stalls})


class _CopyingSink:
    """Copies every array, as Ray's object store does, into memory that it uses again."""

    def __init__(self) -> None:
        self.complete = 0
        """How many snapshots have arrived in full."""
        self._copies: dict[Extent, NDArray[Any]] = {}
        self._numbers: Counter[Moment] = Counter()

    @property
    def size(self) -> int:
        return sum(copy.nbytes for copy in list(self._copies.values()))

    def keep(self, part: Part, arrays: list[NDArray[Any]], oldest: Moment | None) -> None:
        for extent, array in zip(part.extents, arrays, strict=True):
            if extent not in self._copies:  # torch touches fresh pages on all cores at once
                memory = torch.zeros(array.nbytes, dtype=torch.uint8).numpy()
                self._copies[extent] = memory.view(array.dtype).reshape(array.shape)
            np.copyto(self._copies[extent], array)
            self._numbers[part.moment] += array.size
        if self._numbers[part.moment] == part.total:
            self.complete += 1

    def is_busy(self) -> bool:
        return False


class _CountedSnapshots(Snapshots):
    """The engine's snapshots. The loop's own can be switched off, so that one is timed alone."""

    def __init__(self, trainer: Trainer, sink: _CopyingSink) -> None:
        super().__init__(trainer, sink, 0)
        self.sink, self.is_automatic = sink, True
        self.steps: list[int] = []
        """The steps after which a snapshot was taken."""

    def take(self) -> None:
        if self.is_automatic:
            self.take_now()

    def take_now(self) -> None:
        self.steps.append(self._trainer.progress.step)
        super().take()

    def is_idle(self) -> bool:
        return self.sink.complete == len(self.steps)


@dataclass(frozen=True, kw_only=True)
class _RandomStart(Start):
    """Draws the weights on the device. The seeded start of a large model takes minutes on a CPU."""

    device: torch.device

    def open(self) -> Source:
        torch.manual_seed(self.seed)
        return self

    def fill(self, box: Box) -> None:
        values = torch.randn(box.data.shape, device=self.device) * 0.02
        box.data.copy_(values + 1 if box.data.ndim == 1 else values)  # a vector is a norm's weight
