"""This module is the state machine. Each generation (one plan's process groups) has these phases:

    planning -> starting -> training -> stopping -> recovering -> planning, or finished

`starting` lasts until every rank has restored its state. `recovering` collects the newest snapshot.
Before the run waits for GPUs, repairs its token cache or finishes, it passes through `saving` if
that snapshot is unsaved.
"""

import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import assert_never

from orchestrator.controller import actions, best, events
from orchestrator.controller import failure_policy as policy
from orchestrator.controller.actions import Action, Log, Notify
from orchestrator.controller.replan import with_changes_noted
from orchestrator.controller.state import ActivePlan, ControllerState, GiveUp, NodeHealth
from orchestrator.planner.plan import Plan
from orchestrator.protocol import reports
from orchestrator.protocol.spec import LastSave
from orchestrator.protocol.worker import Failure
from orchestrator.state.checkpoint_dir import step_of
from orchestrator.state.eval_history import EvalHistory
from orchestrator.state.snapshot_index import SnapshotManifest

CHECKPOINT_LEAD_STEPS = 50  # A checkpoint this many steps ahead of the snapshot is used instead.
STEP_SHARE_OF_GRACE = 1 / 3  # A stop abandons a step longer than this share of the time to SIGKILL.


def decide(
    state: ControllerState, event: events.Event, now: float
) -> tuple[ControllerState, list[Action]]:
    """Returns the next state and the actions to carry out. It does no I/O and changes no input."""
    new_state, todo = state.copy(), list[Action]()
    _Transition(new_state, now, todo.append).handle(event)
    return new_state, todo


@dataclass
class _Transition:
    """This class updates a copy of the state for one event. `do` collects the actions."""

    state: ControllerState
    now: float
    do: Callable[[Action], None]

    def handle(self, event: events.Event) -> None:
        state = self.state
        match event:
            case events.PlanFound(plan, workers_ready):
                state.waiting_since = state.pending_oom = None
                if workers_ready and state.phase == "planning":
                    self._start_generation(plan)
            case events.NoPlanFits():
                self._wait_for_gpus(event)
            case events.WorkerStartFailed() if state.error:
                pass  # One poll can find several failures. A second GiveUp would cancel the save.
            case events.WorkerStartFailed(failure):
                if state.plan or not failure.is_fatal:  # Otherwise it is raised, and not logged.
                    self._log_failure(failure, is_shown=True)
                self.apply(policy.on_start_failure(state, failure, self.now))
            case events.SilentNodeAnswered(node):
                if policy.may_readmit(state, node):
                    state.health.quarantined_until.pop(node, None)
                    state.health.lost_nodes -= {node}
            case events.GenerationStarted(active, history):
                state.history = history or state.history
                state.phase, state.plan, state.generation = "starting", active, state.generation + 1
                state.first_layout = state.first_layout or active.layout
                state.has_stepped, state.waiting_message = False, ""
                state.request = state.suspected_bug = None
            case reports.StateRestored(step):
                self._restored(step)
            case reports.EvaluatedAtStart():
                if not state.has_evaluated_start:  # A recovery at step 0 evaluates again.
                    state.has_evaluated_start = True
                    self.do(Log(event))
            case reports.StepFinished(metrics):
                self._stepped(metrics["step"], metrics["step_seconds"])
                self.do(Log(event))
            case reports.SnapshotReplicated():
                self.do(event)
            case reports.KernelsDropped(reasons):
                state.dropped_kernels |= frozenset(reasons)
                self.do(Log(event))
            case reports.SnapshotsStopped() | reports.StragglerDetected():
                self.do(Log(event))
            case reports.CheckpointWritten() if best.lacks_best(state, event.state):
                pass  # The best step's save has failed, and the run returns to that step.
            case reports.CheckpointWritten():
                if event.state.step > state.saved_step:  # A repeated step may be saved already.
                    self.do(event)
            case events.CheckpointCommitted(step, history):
                state.history = history
                self._saved(step)
            case reports.CheckpointFailed():
                self._save_failed(event)
            case events.CheckpointDamaged():
                self.apply(policy.on_damaged_checkpoint(state, event))
            case events.TokensDamaged(failure):
                state.token_damage = failure.detail
                self.do(Notify(failure.detail, "Damage", "damaged", {"path": failure.file}))
                self.apply(policy.on_damaged_tokens(state, failure))
            case events.TokensRepaired():
                state.token_damage, state.token_repairs = None, state.token_repairs + 1
            case events.ResizeWanted(new_nodes, workers_ready):
                if new_nodes:
                    state.health.new_nodes, state.health.grew_at = new_nodes, self.now
                if workers_ready and not state.request:
                    state.request = "pause"
                    self.do(actions.AskWorkers("pause"))
            case events.StopRequested():
                self._stop(event)
            case events.TrainingEnded():
                self._end_training()
            case events.GenerationStopped(failure):
                self._generation_stopped(failure)
            case events.SnapshotCollected(manifest):
                self._snapshot_collected(manifest)
            case GiveUp():  # The driver's code has raised an exception.
                if state.phase in ("stopping", "recovering"):  # The failed phase is not retried.
                    state.phase = "planning"  # A snapshot collected earlier can still be saved.
                self._give_up(event)
            case _:
                assert_never(event)

    def apply(self, decisions: list[policy.Decision]) -> None:
        """Applies the failure policy's decisions to the state, and adds their side effects."""
        state, health = self.state, self.state.health
        quarantine_end = self.now + policy.QUARANTINE_SECONDS
        for decision in decisions:
            match decision:
                case policy.Retry(failure, failures_in_a_row, flaps, no_growth_until):
                    state.failures_in_a_row = failures_in_a_row
                    health.flaps, health.no_growth_until = flaps, no_growth_until
                    for node in failure.nodes:
                        _increment(health.node_failures, node)
                    if failure.gpu is not None:
                        _increment(health.gpu_faults, policy.gpu_key(failure))
                case policy.QuarantineNode(node, message):
                    health.quarantined_until[node] = quarantine_end
                    del health.node_failures[node]
                    self.do(Notify(message, "Node", "node_left_out", {"node": node}))
                case policy.DropNodes(nodes, may_return):
                    health.quarantined_until |= dict.fromkeys(nodes, quarantine_end)
                    health.lost_nodes |= nodes
                    if may_return:
                        self.do(decision)
                case policy.QuarantineGpu(node, gpu, message, suspected_bug):
                    _increment(health.quarantined_gpus, node)
                    state.suspected_bug = suspected_bug or state.suspected_bug
                    self.do(decision)
                    self.do(Notify(message, "GPU", "gpu_left_out", {"node": node, "gpu": gpu}))
                case policy.SetMemoryLimits(limits, oom):
                    health.memory_limits, state.pending_oom = dict(limits), oom
                case policy.FallBack(corruption, step):
                    state.saved_step = step
                    state.history = EvalHistory()  # The next generation reads it from that step.
                    state.damaged_steps |= {step_of(corruption.checkpoint)}
                    if state.phase == "finished":  # The export found the damage. Training restarts.
                        state.phase, state.health = "planning", NodeHealth()
                        state.plan = state.first_layout = state.snapshot_step = None
                    self.do(decision)
                case GiveUp():
                    self._give_up(decision)
                case _:
                    assert_never(decision)

    @property
    def _plan(self) -> ActivePlan:
        assert self.state.plan
        return self.state.plan

    @property
    def _has_snapshot_to_save(self) -> bool:
        """Returns whether a save is due. A suspect snapshot is saved only to complete the run."""
        state, step = self.state, self.state.snapshot_step or 0
        is_safe = not state.is_snapshot_suspect or (state.is_snapshot_last and not state.error)
        return step > state.saved_step and is_safe

    def _choose_next_phase(self) -> None:
        """Chooses between saving, finishing and planning, while no generation is running."""
        state = self.state
        must_finish = state.error or state.stop_requested or state.is_complete
        must_wait = state.waiting_since is not None or state.token_damage
        must_save = must_finish or must_wait or state.is_snapshot_last or state.is_snapshot_best
        if must_save and self._has_snapshot_to_save:
            state.phase = "saving"
        elif must_finish:
            state.phase, state.pending_failure = "finished", None
        else:
            failure, state.pending_failure, state.phase = state.pending_failure, None, "planning"
            if failure:
                self.apply(policy.on_failure(state, failure, self.now))

    def _start_generation(self, plan: Plan) -> None:
        state, step, last_save = self.state, self.state.snapshot_step, None
        from_memory = step is not None and step + CHECKPOINT_LEAD_STEPS > state.saved_step
        if state.plan:
            plan = with_changes_noted(plan, state.plan.layout)
            last_save = LastSave(state.saved_step, self.now - state.saved_at)
        self.do(actions.StartGeneration(plan, from_memory, last_save))

    def _wait_for_gpus(self, event: events.NoPlanFits) -> None:
        state = self.state
        if decisions := policy.on_no_plan(state, event, self.now):
            self.apply(decisions)
            return
        if state.waiting_since is None:
            state.waiting_since = self.now
        if self._has_snapshot_to_save:
            state.phase = "saving"
            return
        if event.problem != state.waiting_message:
            state.waiting_message = event.problem
            self.do(Notify(event.problem, "Waiting"))
        self.do(actions.WaitForGpus(event.gpus_needed, self.now - state.waiting_since))

    def _restored(self, step: int) -> None:
        state = self.state
        # Restoring a later step than last time is progress, even if those steps were repeats.
        if state.restored_step is not None and step > state.restored_step:
            state.failures_in_a_row = 0
        pause = None if state.paused_at is None else self.now - state.paused_at
        to_redo = max(state.max_step - step, 0)
        self.do(actions.LogRestore(self._plan.from_memory, pause, to_redo, state.failed_in_pause))
        state.step = state.restored_step = step
        state.snapshot_step, state.paused_at, state.failed_in_pause = None, None, False
        if state.phase == "starting":
            state.phase = "training"

    def _stepped(self, step: int, seconds: float) -> None:
        state, health, is_new = self.state, self.state.health, step > self.state.max_step
        state.step, state.step_seconds = step, seconds
        state.has_stepped |= is_new or not self._plan.from_memory
        if is_new:
            state.max_step, state.failures_in_a_row, health.program_errors = step, 0, frozenset()
            state.token_repairs = 0
            for node in self._plan.nodes.intersection(health.node_failures):
                del health.node_failures[node]

    def _snapshot_collected(self, manifest: SnapshotManifest | None) -> None:
        state = self.state
        state.snapshot_step = None
        if manifest and best.may_restore(state, saved := manifest.state):
            state.snapshot_step, state.is_snapshot_suspect = saved.step, saved.bad_steps > 0
            is_out_of_patience = saved.eval_history.is_out_of(state.patience)
            state.is_snapshot_last = saved.step == state.total_steps or is_out_of_patience
            state.is_snapshot_best = saved.is_kept_best
            for metrics in manifest.recent:
                if metrics["step"] == 0:
                    self.handle(reports.EvaluatedAtStart(metrics))
                elif metrics["step"] > state.max_step:  # Rank 0 died before reporting it.
                    state.step = state.max_step = metrics["step"]
                    self.do(Log(reports.StepFinished(metrics), is_shown=False))
        self._choose_next_phase()

    def _saved(self, step: int) -> None:
        state = self.state
        state.saved_step, state.saved_at = step, self.now
        if state.saves_failing_since is not None:
            state.saves_failing_since = None
            self.do(Notify(f"Saving works again: step {step} is saved.", "Disk", "store"))
        if state.error:
            self.do(Notify(f"Step {step} is saved."))
        if state.phase == "saving":
            self._choose_next_phase()

    def _save_failed(self, report: reports.CheckpointFailed) -> None:
        state, folder = self.state, self.state.checkpoint_folder
        self.do(report)
        problem = f"Step {report.step} cannot be saved in {folder}: {report.reason}."
        if state.saves_failing_since is None:
            state.saves_failing_since = self.now
            self.do(Notify(f"{problem} The save will be retried.", "Disk", "store"))
        self.apply(policy.on_save_failure(state, problem, self.now - state.saves_failing_since))
        if report.is_best and state.is_generation_running:
            self._end_training()

    def _stop(self, event: events.StopRequested) -> None:
        state, grace = self.state, event.seconds_until_kill
        if not (event.signal or state.generation or state.waiting_message):
            return  # A run that reaches train.max_minutes during startup still trains one step.
        state.stop_requested = True
        if state.phase == "planning":
            self._choose_next_phase()
        if not state.is_generation_running:
            return
        is_urgent = grace is not None and state.step_seconds > STEP_SHARE_OF_GRACE * grace
        if event.signal and state.phase == "starting":  # There is nothing new to save.
            self._end_training()
        elif is_urgent and self._plan.snapshots_fit and not state.request:
            self.do(Notify("Saving the last finished step, and stopping."))
            self._end_training()
        elif state.request != "stop":
            state.request = "stop"
            hint = " Ctrl-C again quits at once." if event.signal == signal.SIGINT else ""
            self.do(actions.AskWorkers("stop"))
            self.do(Notify(f"Saving and stopping.{hint}"))

    def _end_training(self) -> None:
        self.state.phase = "stopping"
        if self.state.paused_at is None:
            self.state.paused_at = self.now

    def _generation_stopped(self, failure: Failure | None) -> None:
        state, health = self.state, self.state.health
        if failure:
            # `corruption` is an exception, which the state could not save as JSON.
            failure = replace(policy.diagnose(state, failure), corruption=None)
            self._log_failure(failure, is_shown=not failure.is_fatal)
            if failure.program_trace:
                health.program_errors |= {policy.gpu_key(failure)}
            if failure.in_library:
                health.library_ooms += (self._plan.layout,)
            if failure.is_fatal:  # The run fails even if it was about to finish.
                self.apply(policy.on_failure(state, failure, self.now))
        state.pending_failure, state.phase = failure, "recovering"
        if (state.stop_requested or state.is_complete) and state.saved_step >= state.max_step:
            self._choose_next_phase()

    def _log_failure(self, failure: Failure, *, is_shown: bool) -> None:
        self.state.failed_in_pause |= self.state.paused_at is not None
        self.do(Log(failure, is_shown))

    def _give_up(self, error: GiveUp) -> None:
        """Moves the run towards a last save and failure. Only the first error is raised."""
        state = self.state
        if state.error and state.phase == "saving":
            self.do(Notify(f"The state in memory could not be saved: {error.message}", "Failure"))
        state.error = state.error or error
        if state.is_generation_running:
            self._end_training()
        elif state.phase == "planning":
            self._choose_next_phase()
        elif state.phase == "saving":
            state.phase = "finished"


def _increment(counts: dict[str, int], key: str) -> None:
    counts[key] = counts.get(key, 0) + 1
