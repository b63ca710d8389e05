"""The elastic loop: plan, form groups, fill the state, train, and go round again after an event."""

import gc
import signal
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from orchestrator.cluster import rescue
from orchestrator.cluster.crew import Crew, Hand
from orchestrator.cluster.orders import Failure, Orders
from orchestrator.cluster.scout import Scout
from orchestrator.cluster.survey import Survey
from orchestrator.cluster.team import Team
from orchestrator.control import policy
from orchestrator.control.history import GPU_FAULTS, LEFT_OUT_SECONDS, STRIKES, History
from orchestrator.control.journal import Journal
from orchestrator.control.staffing import Staffing
from orchestrator.control.stop import Stop
from orchestrator.engine.job import (
    Job,
    KernelsDropped,
    Protected,
    Ready,
    Report,
    Saved,
    Stepped,
    Straggling,
    Unprotected,
    Unsaved,
)
from orchestrator.planner.plan import Plan
from orchestrator.planner.shape import Workload
from orchestrator.record.result import RunFailed
from orchestrator.state.ledger import Part, Whole
from strategies import UserError

STEPS_WORTH_A_READ = 50
RETRY_SECONDS = 2
STALE_SECONDS = 3
"""After so long a wait for workers, the holders are asked again what they have."""


class Supervisor:
    def __init__(
        self, job: Job, work: Workload, crew: Crew, scout: Scout, journal: Journal, stop: Stop
    ) -> None:
        self.job = job
        self._crew, self._scout, self._journal, self._stop = crew, scout, journal, stop
        self._history = History()
        self._staffing = Staffing(job.config, work, crew, scout, self._history, self._not_started)
        self._patience = job.config.elastic.hang_timeout_s
        self._plan: Plan | None = None
        self._team: Team | None = None
        self._keepers: list[str] = []
        self._in_memory: Whole | None = None
        """Between two generations: the newest state that the holders have."""
        self._is_training = self._has_stepped = self._is_ready = self._is_from_memory = False
        self.attempt, self._step_seconds, self._rescued_at = "", 0.0, 0.0

    def run(self, survey: Survey | None = None) -> None:
        """Returns when the last step is saved, or when the run has stopped as it was asked to."""
        journal = self._journal
        try:
            while plan := self._staffing.next_plan(self._stop, journal.display, self._save):
                if survey and survey.measure_network(self._crew, plan.nodes):
                    self._scout.refresh()
                    continue  # the measured network may favour another layout
                team = self._start(plan)
                self._train(team, plan)
                failure = self._end(team, plan)
                if failure:
                    self._refuse(failure)
                if self._in_memory and self._in_memory.moment.step == self.job.steps:
                    self._save()
                if self._stop.wanted or journal.saves.step == self.job.steps:
                    break
                if failure:
                    self._survive(failure, plan)
        except Exception as error:
            # An OSError comes from the storage, which has been waited for already.
            if not isinstance(error, OSError) and not journal.errands.has_failed:
                self._save_before_failing()
            raise
        finally:
            journal.display.end_steps()
        self._save()

    def _start(self, plan: Plan) -> Team:
        crew, staffing, previous = self._crew, self._staffing, self._plan
        config = policy.with_precision(self.job.config, plan.nodes)
        self.job = replace(self.job, config=config, kernels=plan.estimate.work.kernels)
        crew.warm_up_for(self.job)
        staffing.work = replace(staffing.work, precision=self.job.config.train.precision)
        staffing.first = staffing.first or plan.layout
        self._plan = plan = policy.noting_changes(plan, previous.layout if previous else None)

        if self._in_memory and time.monotonic() - self._rescued_at > STALE_SECONDS:
            self._rescue([])
        self._keepers = keepers = staffing.keepers(plan)
        crew.holders.ensure(keepers if plan.has_host_room else ())
        team = Team(crew, plan.layout, plan.nodes, self._patience)
        if self._team:
            for spare in set(crew.hands) & set(self._team.hands) - set(team.hands):
                spare.actor.rest.remote(self._team.generation)
        self._team, self._has_stepped, self._is_ready = team, False, False
        self._journal.plan(self.job, plan, team.workers())
        self.attempt = uuid.uuid4().hex[:8]
        orders = Orders(
            self.job,
            self._origin(),
            self.attempt,
            plan.has_host_room,
            self._journal.saves.last if previous else None,
            dict(crew.holders.actors),
        )
        self._is_from_memory = isinstance(orders.origin, Whole)
        team.train(orders, rescue.vaults(keepers))
        return team

    def _train(self, team: Team, plan: Plan) -> None:
        asked, self._is_training = None, True
        while team.is_working:
            for report in team.poll():
                self._record(report, plan)
            if self._stop.signal and not self._is_ready:
                return  # there is nothing new to save
            if self._stop.cannot_wait_for(self._step_seconds) and plan.has_host_room and not asked:
                self._journal.display.say("Saving the last finished step, and stopping.")
                return
            if self._stop.wanted and asked != "stop":
                team.ask_to(asked := "stop")
                again = " Ctrl-C again quits at once." * (self._stop.signal == signal.SIGINT)
                self._journal.display.say(f"Saving and stopping.{again}")
            # New workers warm up only once the run is under way, so as not to slow a recovery.
            elif not asked and self._staffing.wants_a_pause(plan, may_grow=self._has_stepped):
                team.ask_to(asked := "pause")

    def _end(self, team: Team, plan: Plan) -> Failure | None:
        """Afterwards the state that the next generation starts from is safe."""
        journal, self._is_training = self._journal, False
        journal.paused()
        failure = team.end()
        for report in team.last_reports():
            self._record(report, plan)
        journal.errands.add(partial(self.job.shelf.discard_drafts, self.attempt))
        if failure and failure.damage and journal.saves.confirms(failure.damage):
            journal.saves.go_back_from(failure.damage)
            failure = None
        if failure:
            failure = self._blame(failure)
            journal.failure(failure, shown=not failure.is_final)
        is_over = self._stop.wanted or journal.saves.step == self.job.steps
        if not (is_over and journal.saves.step >= journal.furthest):
            self._rescue(team.offers())
        return failure

    def _blame(self, failure: Failure) -> Failure:
        """An error such as a device-side assert is the program's if it recurs on another GPU."""
        if failure.program_trace and self._history.record_program_error(
            min(failure.nodes), failure.gpu
        ):
            why = "It happened on another GPU too, so the hardware is not to blame."
            return Failure("error", _as_a_bug(failure, why))
        return failure

    def _save_before_failing(self) -> None:
        """Saves the newest state in memory. The error that ends the run is not replaced."""
        journal, before = self._journal, self._journal.saves.step
        try:
            if self._is_training and self._team and self._plan:
                self._end(self._team, self._plan)
            # After steps whose gradient was not finite, the weights are suspect.
            if self._in_memory and not self._in_memory.progress.bad_steps:
                self._save()
        except Exception as error:
            journal.display.say(f"The state in memory could not be saved: {error}", "Failure")
        if journal.saves.step > before:
            journal.display.say(f"Step {journal.saves.step} is saved.")

    def _rescue(self, offers: Sequence[tuple[Hand, Part]]) -> None:
        self._in_memory = rescue.rescue(self._crew, offers, self._journal.furthest, self._patience)
        self._rescued_at = time.monotonic()
        self._journal.catch_up(self._in_memory.recent if self._in_memory else ())

    def _record(self, report: Report, plan: Plan) -> None:
        match report:
            case Ready(step):
                self._is_ready = True
                self._history.began_from(step)
                self._journal.restored(step, from_memory=self._is_from_memory)
                self._in_memory = None  # the holders drop it in their own time
            case Stepped(metrics):
                self._step_seconds = metrics["step_seconds"]
                is_new = self._journal.stepped(metrics, self.job.steps)
                self._has_stepped |= is_new or not self._is_from_memory
                if is_new:
                    self._history.made_progress({node.id for node in plan.nodes})
            case Protected():  # what the plan began from is needed no more
                self._staffing.release(self._crew.holders.actors.keys() - self._keepers)
                gc.collect()  # the last plan has left cycles, too old for Python to look at soon
            case Unprotected(reason):
                self._journal.unprotected(reason)
            case KernelsDropped(reasons):
                self._staffing.work = self._staffing.work.without(reasons)
                self._journal.kernels_dropped(reasons)
            case Saved():
                self._journal.saves.publish(report)
            case Unsaved():
                self._journal.saves.failed(report)
            case Straggling():
                self._journal.straggler(report)

    def _origin(self) -> Whole | Path | None:
        """Reading a checkpoint is worth it only if that is well ahead of what is in memory."""
        whole = self._in_memory
        if whole and whole.moment.step + STEPS_WORTH_A_READ > self._journal.saves.step:
            return whole
        self._journal.errands.finish()
        return self.job.shelf.patiently(self.job.shelf.newest)

    def _save(self) -> None:
        """From the holders, when no worker is training."""
        job, journal = self.job, self._journal
        while (whole := self._in_memory) and whole.moment.step > journal.saves.step:
            if whole.progress.bad_steps and whole.moment.step < job.steps:
                return
            self.attempt = attempt = uuid.uuid4().hex[:8]
            draft = job.shelf.draft(whole.moment.step, attempt)
            try:
                is_written = job.shelf.patiently(
                    partial(rescue.save, self._crew, whole, draft, self._patience)
                )
            except OSError as error:
                if job.shelf.may_be_down:
                    raise
                journal.saves.failed(Unsaved(draft, whole.moment.step, str(error.strerror)))
                time.sleep(RETRY_SECONDS)
                continue
            if is_written:
                journal.saves.publish(Saved(draft, whole.progress))
                continue
            journal.errands.add(partial(job.shelf.discard, draft))
            self._rescue([])  # a holder is lost, and another may have the copy
            if self._in_memory == whole:
                self._in_memory = None

    @staticmethod
    def _refuse(failure: Failure) -> None:
        if failure.is_final:
            raise (RunFailed if failure.cause == "error" else UserError)(failure.detail)

    def _survive(self, failure: Failure, plan: Plan) -> None:
        self._staffing.forget_target()
        if failure.cause != "out_of_memory":
            self._count(failure)
            return
        # A library may only have lost its memory to torch's cache, which re-forming empties.
        if failure.in_library and not self._history.record_library_oom(plan.layout):
            self._count(failure)
            return
        self._history.ran_out(plan.nodes, plan.estimate.memory["peak"])
        if problem := self._staffing.problem():
            if not failure.in_library:
                raise RunFailed(
                    f"It ran out of memory, and no layout takes clearly less. {problem}"
                )
            self._history.forget_ooms()
            self._count(failure)

    def _not_started(self, failure: Failure) -> None:
        """A new node that is no good must not end a run that goes well without it."""
        if not self._plan:
            self._refuse(failure)
        self._journal.failure(failure, shown=True)
        self._count(replace(failure, gone=failure.is_final))

    def _count(self, failure: Failure) -> None:
        history, elastic = self._history, self.job.config.elastic
        history.failures_in_a_row += not self._is_training
        if failure.cause == "hardware":
            self._count_gpu_fault(failure)
        if failure.gone and failure.cause == "hang":
            self._scout.listen_for(failure.nodes)
        for node in history.lost(failure.nodes, time.monotonic(), gone=failure.gone):
            detail = (
                f"The node {node[:8]} has failed {STRIKES} times with no step between. Unless it "
                f"is the last, it is left out for {LEFT_OUT_SECONDS / 60:.0f} minutes."
            )
            self._journal.notice("node_left_out", "Node", detail, node=node)
        if history.failures_in_a_row > elastic.max_restarts:
            raise RunFailed(
                f"{failure.detail} That is {history.failures_in_a_row} in a row with no new step, "
                f"and elastic.max_restarts is {elastic.max_restarts}."
            )

    def _count_gpu_fault(self, failure: Failure) -> None:
        node, gpu = min(failure.nodes), failure.gpu
        if gpu is None or not self._history.record_gpu_fault(node, gpu):
            return
        self._crew.quarantine(node, gpu)
        detail = (
            f"GPU {gpu} of the node {node[:8]} has had {GPU_FAULTS} errors, and is left out for "
            "the rest of the run."
        )
        self._journal.notice("gpu_left_out", "GPU", detail, node=node, gpu=gpu)
        if failure.program_trace:
            why = "It happened twice, and there are too few other GPUs to try it on."
            self._staffing.fail_instead_of_waiting(RunFailed(_as_a_bug(failure, why)))


def _as_a_bug(failure: Failure, why: str) -> str:
    return (
        f"{failure.detail} {why} Check the model, the loss and the token ids, and try "
        "train.kernels=reference. The worker's file in logs/ has the kernel's own message, and "
        f"CUDA_LAUNCH_BLOCKING=1 makes this traceback exact.\n{failure.program_trace}"
    )
