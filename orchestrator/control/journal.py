"""Writing down what happens, in the run folder and on the screen."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from orchestrator.cluster.orders import Failure
from orchestrator.config.words import counted, numbered
from orchestrator.control.audience import Audience
from orchestrator.control.errands import Errands
from orchestrator.control.saves import Saves
from orchestrator.engine.job import Job, Straggling
from orchestrator.planner.plan import Plan
from orchestrator.record.display import Display
from orchestrator.record.folder import RunFolder
from orchestrator.record.plans import describe_kernels
from orchestrator.record.report import write_report
from strategies.kernels.options import FastPath


class Journal:
    def __init__(
        self, folder: RunFolder, display: Display, job: Job, saved: int, since: float
    ) -> None:
        """`since` is when this command began."""
        self._folder, self.display, self._since = folder, display, since
        self.errands = Errands(
            remote=bool(folder.mirror or job.shelf.may_be_down),
            patience=job.config.elastic.wait_timeout_s,
            tell=partial(self.notice, "store", "Store"),
        )
        self._audience: Audience | None = None
        self._plan: Plan | None = None
        self._has_failed = False
        self.step = saved
        """The step that the workers last finished, or went back to."""
        self.furthest = saved
        self.saves = Saves(job, saved, folder, self.errands, self.notice)
        self.has_begun = False
        self._workers: list[dict[str, Any]] = []
        self._paused_at: float | None = None

    def plan(self, job: Job, plan: Plan, workers: list[dict[str, Any]]) -> None:
        layout, reason = plan.layout, plan.reason
        if plan.snapshots_problem:
            reason += f" {plan.snapshots_problem}"
        fields: dict[str, Any] = {} if self.has_begun else {"since": self._since}
        if not self.has_begun:
            self._folder.begin(job.config)
        self.has_begun, self._workers = True, workers
        self._plan = replace(plan, reason=reason, steps=job.steps)
        if not self._audience:
            failed = cache(partial(self.notice, "warning", "Warning"))  # each is said once
            self._audience = Audience(job.config, self._folder, self.errands, failed)
        self._folder.write_plan(self._plan.to_dict())
        fields |= {"steps": job.steps, "virtual": plan.nodes[0].virtual}
        fields |= {"step_seconds": plan.estimate.step_seconds}
        fields |= {"memory_gib": plan.estimate.memory["peak"] / 2**30}
        fields |= {"kernels": plan.estimate.kernels}
        self._event("plan", layout=layout.to_dict(), reason=reason, **fields, workers=workers)
        self.errands.add(self._folder.send)
        gpus = counted(layout.gpus, "virtual GPU" if plan.nodes[0].virtual else "GPU")
        precision = job.config.train.precision
        title = f"{layout}, on {gpus}, in {precision}, micro-batch {layout.micro_batch}"
        stages = [numbered("layer", layout.layers_on(rank)) for rank in range(layout.pp)]
        self.display.plan(title, reason, stages, workers)
        kernels = describe_kernels(plan.estimate.kernels)
        if plan.estimate.kernels["compiled"]:
            kernels += "\nA new worker compiles in its first step, which can take minutes."
        self.display.say(kernels, "Kernels")

    def kernels_dropped(self, reasons: Mapping[FastPath, str]) -> None:
        """Also corrects `plan.json`, so that it says which kernels run."""
        assert self._plan
        estimate = replace(self._plan.estimate, work=self._plan.estimate.work.without(reasons))
        self._plan = replace(self._plan, estimate=estimate)
        self._folder.write_plan(self._plan.to_dict())
        for path, reason in reasons.items():
            detail = f"The run goes on without {path}, and is slower for it: {reason}."
            self.notice("warning", "Warning", detail, kernels=estimate.kernels)

    def paused(self) -> None:
        self.display.end_steps()
        if self._audience:
            self._audience.paused()
        self._paused_at = self._paused_at or time.monotonic()

    def restored(self, step: int, *, from_memory: bool) -> None:
        self.step, paused_at, self._paused_at = step, self._paused_at, None
        assert self._audience
        self._audience.restored(step, after_a_failure=self._has_failed)
        self._has_failed = False
        if step:
            self._event("restore", source="memory" if from_memory else "checkpoint")
            source = "in memory" if from_memory else "of the checkpoint"
            pause = f", after {time.monotonic() - paused_at:.1f} s" if paused_at else ""
            lost = max(self.furthest - step, 0)
            again = f", with {counted(lost, 'step')} to make again" if lost else ""
            self.display.say(f"Going on from step {step} {source}{pause}{again}.")

    def stepped(self, metrics: dict[str, Any], steps: int) -> bool:
        """Returns whether it is a step that the run had not made before."""
        self.step = metrics["step"]
        self.errands.check()
        self._log(metrics)
        self.display.step(metrics, steps)
        is_new, self.furthest = self.step > self.furthest, max(self.step, self.furthest)
        return is_new

    def catch_up(self, recent: Iterable[dict[str, Any]]) -> None:
        """With steps that were finished, and whose reports were lost with rank 0."""
        for metrics in (metrics for metrics in recent if metrics["step"] > self.furthest):
            self._log(metrics)
            self.step = self.furthest = metrics["step"]

    def _log(self, metrics: dict[str, Any]) -> None:
        plan = self._plan
        mfu = plan.estimate.mfu_of_step(metrics) if plan else 0.0
        metrics = {name: value for name, value in metrics.items() if name != "attended_pairs"}
        if plan and not plan.nodes[0].virtual:  # The peak of a virtual GPU is only a rough figure.
            metrics["mfu"] = mfu
        self._folder.metrics(metrics)
        if self._audience:
            self._audience.stepped(metrics, mfu)

    def finish(self, step: int, status: str, *, waits: bool = True) -> None:
        """Unless it `waits`, a store that is down does not hear of it."""
        self._folder.event(step, "finish", status=status)
        if self._audience:
            self._audience.close()
        else:
            write_report(self._folder)
        self._audience = None
        self._folder.flush()
        self.errands.add(self._folder.send)
        self.errands.finish(through_an_outage=waits)

    def failure(self, failure: Failure, *, shown: bool) -> None:
        cause = "error" if failure.cause in ("unreadable", "bad_request") else failure.cause
        self._has_failed |= bool(self._paused_at)
        self._event("failure", cause=cause, detail=failure.detail)
        if shown:
            self.display.say(failure.detail, "Failure")

    def unprotected(self, reason: str) -> None:
        detail = (
            f"Snapshots have stopped: {reason} They are tried again. Until one succeeds, a failure "
            "may go back to the last complete snapshot or checkpoint."
        )
        self.notice("unprotected", "Warning", detail)

    def straggler(self, report: Straggling) -> None:
        worker = self._workers[report.rank]
        detail = (
            "Rank {rank} (process {pid} on node {node:.8} on {host}) ".format(**worker)
            + f"takes {report.ratio:.1f} times as long as its peers, and holds them up."
        )
        self.notice("straggler", "Slow", detail, rank=report.rank, node=worker["node"])

    def notice(self, kind: str, topic: str, detail: str, **fields: Any) -> None:
        self._event(kind, detail=detail, **fields)
        self.display.say(detail, topic)

    def _event(self, kind: str, **fields: Any) -> None:
        if self._folder.saved_config:  # before that, the folder is no run
            self._folder.event(self.step, kind, **fields)
