"""Writing down what happens, in the run folder and on the screen."""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from orchestrator.cluster.orders import Failure
from orchestrator.config.words import counted, in_bytes, numbered
from orchestrator.engine.job import Job, Saved, Straggling
from orchestrator.planner.plan import Plan
from orchestrator.record.display import Display
from orchestrator.record.folder import RunFolder


class Journal:
    def __init__(self, folder: RunFolder, display: Display, saved: int) -> None:
        self._folder, self.display = folder, display
        self.step = saved
        """The step that the workers last finished, or went back to."""
        self.furthest = self.saved = saved
        self.saved_at = time.monotonic()
        self.has_begun = False
        self._workers: list[dict[str, Any]] = []
        self._paused_at: float | None = None

    def plan(self, job: Job, plan: Plan, workers: list[dict[str, Any]]) -> None:
        layout, reason = plan.layout, plan.reason
        if not plan.has_host_room:
            reason += (
                f" There is no room for snapshots, which take {in_bytes(plan.estimate.snapshots)} "
                "of a node's object store. So a failure goes back to the last checkpoint."
            )
        if not self.has_begun:
            self._folder.begin(job.config)
        self.has_begun, self._workers = True, workers
        self._folder.write_plan(replace(plan, reason=reason, steps=job.steps).to_dict())
        self._folder.event(
            self.step, "plan", layout=layout.to_dict(), reason=reason, workers=workers
        )
        gpus = counted(layout.gpus, "virtual GPU" if plan.nodes[0].virtual else "GPU")
        precision = job.config.train.precision
        title = f"{layout}, on {gpus}, in {precision}, micro-batch {layout.micro_batch}"
        stages = [numbered("layer", layout.layers_on(rank)) for rank in range(layout.pp)]
        self.display.plan(title, reason, stages, workers)

    def paused(self) -> None:
        self.display.end_steps()
        self._paused_at = self._paused_at or time.monotonic()

    def restored(self, step: int, *, from_memory: bool) -> None:
        self.step, paused_at, self._paused_at = step, self._paused_at, None
        if step:
            self._folder.event(step, "restore", source="memory" if from_memory else "checkpoint")
            source = "in memory" if from_memory else "of the checkpoint"
            pause = f", after {time.monotonic() - paused_at:.1f} s" if paused_at else ""
            self.display.say(f"Going on from step {step} {source}{pause}.")

    def stepped(self, metrics: dict[str, Any], steps: int) -> bool:
        """Returns whether it is a step that the run had not made before."""
        self.step = metrics["step"]
        self._folder.metrics(metrics)
        self.display.step(metrics, steps)
        is_new, self.furthest = self.step > self.furthest, max(self.step, self.furthest)
        return is_new

    def catch_up(self, recent: Iterable[dict[str, Any]]) -> None:
        """With steps that were finished, and whose reports were lost with rank 0."""
        for metrics in (metrics for metrics in recent if metrics["step"] > self.furthest):
            self._folder.metrics(metrics)
            self.step = self.furthest = metrics["step"]

    def checkpoint(self, job: Job, saved: Saved) -> None:
        if saved.progress.step <= self.saved:  # a step that was redone
            return
        path = job.shelf.publish(saved.draft, saved.progress)
        self.saved, self.saved_at = saved.progress.step, time.monotonic()
        self._folder.event(self.saved, "checkpoint", path=str(path))

    def failure(self, failure: Failure, *, shown: bool) -> None:
        if self.has_begun:
            cause = "error" if failure.is_final else failure.cause
            self._folder.event(self.step, "failure", cause=cause, detail=failure.detail)
        if shown:
            self.display.say(failure.detail, "Failure")

    def straggler(self, report: Straggling) -> None:
        worker = self._workers[report.rank]
        detail = (
            "Rank {rank} (process {pid} on node {node:.8} on {host}) ".format(**worker)
            + f"takes {report.ratio:.1f} times as long as its peers, and holds them up."
        )
        self.notice("straggler", "Slow", detail, rank=report.rank, node=worker["node"])

    def notice(self, kind: str, topic: str, detail: str, **fields: Any) -> None:
        if self.has_begun:
            self._folder.event(self.step, kind, detail=detail, **fields)
        self.display.say(detail, topic)
