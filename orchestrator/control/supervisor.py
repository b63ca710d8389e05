"""The elastic loop: take inventory, plan, place, train, and go round again after a failure."""

import signal
import time
import uuid
from dataclasses import replace

from orchestrator.cluster.inventory import Inventory
from orchestrator.cluster.team import NotPlaced, Team
from orchestrator.cluster.worker import Failure, Orders
from orchestrator.config.words import counted, numbered
from orchestrator.control import policy
from orchestrator.control.stop import Stop
from orchestrator.engine.job import Job, Ready, Report, Saved, Stepped
from orchestrator.planner.choose import ClusterTooSmall
from orchestrator.planner.plan import Plan
from orchestrator.planner.shape import Workload
from orchestrator.record.display import Display
from orchestrator.record.folder import RunFolder
from orchestrator.record.result import RunFailed
from strategies import Layout, UserError

INVENTORY_SECONDS = 1.0


class Supervisor:
    def __init__(
        self, job: Job, work: Workload, folder: RunFolder, display: Display, stop: Stop
    ) -> None:
        self.job = job
        self.step = 0
        """The step that the workers last finished."""
        self.has_begun = False
        self._work, self._folder, self._display, self._stop = work, folder, display, stop
        self._layout: Layout | None = None
        self._furthest = self._saved = 0
        self._failures_in_a_row = 0
        self._stepping = False

    def run(self, inventory: Inventory) -> None:
        """Returns when the last step is saved, or when the run has stopped as it was asked to."""
        while plan := self._wait_for_plan(inventory):
            team = Team(plan.layout, plan.nodes)
            try:
                with team:
                    self._train(team, plan)
                failure = team.failure
            except NotPlaced as error:
                failure = Failure("worker_died", f"A worker could not be started: {error}")
            finally:
                self._display.end_steps()
                self.job.shelf.discard_drafts()
            if not failure and (self._stop.wanted or self._saved == self.job.steps):
                return
            self._survive(failure or Failure("worker_died", "Rank 0 died before its last report."))

    def _wait_for_plan(self, inventory: Inventory) -> Plan | None:
        config, said, since = self.job.config, "", time.monotonic()
        patience = config.elastic.wait_timeout_s
        while not self._stop.signal and not (said and self._stop.wanted):
            nodes = inventory.take()
            try:
                return policy.replan(
                    self._work, nodes, config.strategy, config.elastic, self._layout
                )
            except ClusterTooSmall as problem:
                if not self._layout and policy.is_hopeless(
                    config.strategy, inventory.largest_node()
                ):
                    raise
                if patience is not None and time.monotonic() - since >= patience:
                    raise (RunFailed if self._layout else UserError)(
                        f"{problem} The run waited for elastic.wait_timeout_s={patience:g}."
                    ) from None
                if str(problem) != said:
                    self._display.say(said := str(problem), "Waiting")
            time.sleep(INVENTORY_SECONDS)
        return None

    def _train(self, team: Team, plan: Plan) -> None:
        self._begin(plan)
        self._announce(plan, team)
        start, attempt = self.job.shelf.newest(), uuid.uuid4().hex[:8]
        team.start(Orders(self.job, plan.layout, plan.nodes[0].virtual, start, attempt))
        self._stepping = asked_to_stop = False
        while team.is_training:
            for report in team.poll():
                self._record(report)
            if self._stop.signal and not self._stepping:
                return  # there is nothing to save yet
            if self._stop.wanted and not asked_to_stop:
                asked_to_stop = True
                team.request_stop()
                cause = "Ctrl-C again quits at once" if self._stop.signal == signal.SIGINT else ""
                self._display.say(f"Saving and stopping. {cause}".strip())

    def _begin(self, plan: Plan) -> None:
        self.job = replace(self.job, config=policy.with_precision(self.job.config, plan.nodes))
        self._work = replace(self._work, precision=self.job.config.train.precision)
        self._folder.begin(self.job.config)
        self.has_begun, self._layout = True, plan.layout

    def _announce(self, plan: Plan, team: Team) -> None:
        layout, workers = plan.layout, team.workers()
        self._folder.write_plan(replace(plan, steps=self.job.steps).to_dict())
        self._folder.event(
            self.step, "plan", layout=layout.to_dict(), reason=plan.reason, workers=workers
        )

        def layers(pp_rank: int) -> str:
            return numbered("layer", layout.layers_on(pp_rank))

        kind = "virtual GPU" if plan.nodes[0].virtual else "GPU"
        title = (
            f"{layout}, on {counted(layout.gpus, kind)}, "
            f"in {self.job.config.train.precision}, micro-batch {layout.micro_batch}"
        )
        self._display.plan(title, plan.reason, list(map(layers, range(layout.pp))), workers)

    def _record(self, report: Report) -> None:
        match report:
            case Ready(step):
                self.step, self._stepping = step, True
                if step:
                    self._folder.event(step, "restore", source="checkpoint")
                    self._display.say(f"Going on from the checkpoint of step {step}.")
            case Stepped(metrics):
                self.step = metrics["step"]
                if self.step > self._furthest:
                    self._furthest, self._failures_in_a_row = self.step, 0
                self._folder.metrics(metrics)
                self._display.step(metrics, self.job.steps)
            case Saved(draft, progress):
                path = self.job.shelf.publish(draft, progress)
                self._saved = progress.step
                self._folder.event(progress.step, "checkpoint", path=str(path))

    def _survive(self, failure: Failure) -> None:
        if failure.cause == "bad_request":
            raise UserError(failure.detail)
        self._failures_in_a_row += 1
        if self.has_begun:
            self._folder.event(self.step, "failure", cause=failure.cause, detail=failure.detail)
        elastic = self.job.config.elastic
        if policy.should_restart(failure.cause, self._failures_in_a_row, elastic):
            self._display.say(f"{failure.detail} Planning again.", "Failure")
        elif failure.cause in policy.SURVIVED:
            raise RunFailed(
                f"{failure.detail} That is {self._failures_in_a_row} in a row with no new step, "
                f"and elastic.max_restarts is {elastic.max_restarts}."
            )
        else:
            raise RunFailed(failure.detail)
