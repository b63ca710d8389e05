"""This module decides what a run does about a GPU that has computed wrong numbers.

A miscomputed spike was replaced by a good result, so it only counts against its GPU. A failed audit
or checksum puts earlier steps in doubt too, so the run *rolls back*:

1. `on_corruption` notes the last good step, and no later checkpoint is committed from then on.
2. Once the ranks have stopped, `start_rollback` sets the later checkpoints and snapshots aside.
3. `on_rolled_back` lets the usual recovery go on from what is left.
"""

from dataclasses import replace

from orchestrator.common.format import numbered
from orchestrator.controller import actions, events
from orchestrator.controller.check_history import RankGpu
from orchestrator.controller.failure_policy import MAX_GPU_FAULTS, QuarantineGpu
from orchestrator.controller.state import ControllerState, GiveUp
from orchestrator.controller.transition import Transition
from orchestrator.protocol import guards
from orchestrator.protocol.reports import CheckpointWritten
from orchestrator.state.snapshot_index import SnapshotManifest

MAX_ROLLBACKS = 3
FINDINGS = {
    "audit": "An audit computed step {step} again, and got another result.",
    "replay": "Step {step} spiked, and its replays kept giving different results.",
    "checksum": "After step {step}, ranks that must hold the same weights had other checksums.",
}
ADVICE = "Run `orchestrator doctor` on the cluster, replace the faulty hardware, and resume."


def on_checks_passed(state: ControllerState, step: int) -> None:
    rollbacks = 0 if step >= state.checks.failed_step else state.checks.rollbacks
    state.checks = replace(state.checks, good_step=step, rollbacks=rollbacks)


def on_corruption(run: Transition, event: events.CorruptionFound) -> None:
    report, gpus = event
    named = [gpus[rank] for rank in report.ranks] or _narrowed_down(run.state, event)
    fields = {"step": report.step, "ranks": [gpu.rank for gpu in named]}
    if named:
        fields |= {"node": named[0].node, "pid": named[0].pid, "gpu": named[0].gpu}
        who = f"The wrong numbers came from {', '.join(map(str, named))}."
    elif report.suspects:
        fields["suspects"] = list(report.suspects)
        who = f"The fault is on one of the {numbered('rank', report.suspects)}."
    else:
        who = "It is not known which GPU was wrong."
    if isinstance(report, guards.Miscomputed):
        what = f"Step {report.step} was computed wrongly, and the result of a replay replaces it."
        run.do(
            actions.Notify(f"{what} {who}", "Corrupt", "corruption", fields | {"check": "spike"})
        )
    else:
        _distrust_steps(run, report, who, fields)
    # An audit samples few steps, so a GPU that it catches is probably wrong often. A GPU that was
    # found by narrowing down the suspects has been wrong twice already.
    is_enough = not report.ranks or getattr(report, "check", "") in ("audit", "replay")
    for gpu in named:
        _count_fault(run.state, gpu, MAX_GPU_FAULTS if is_enough else 1)
    state = run.state
    is_training = state.is_generation_running and not state.checks.is_rolling_back
    if state.checks.blamed and is_training and not state.request:
        state.request = "pause"
        run.do(actions.AskWorkers("pause"))


def _narrowed_down(state: ControllerState, event: events.CorruptionFound) -> list[RankGpu]:
    """Returns the GPUs to blame for a fault that the ranks could not trace to one GPU.

    Those are the suspects that the previous such fault had too. Several of them, such as a TP
    group, are blamed together only if their faults cost rollbacks and other GPUs remain.
    """
    report, gpus = event
    suspects = [gpus[rank] for rank in report.suspects]
    again = [gpu for gpu in suspects if gpu.key in state.checks.suspects]
    may_blame_group = isinstance(report, guards.StateSpoiled) and len(again) < len(gpus)
    if suspects:
        keys = frozenset(gpu.key for gpu in again or suspects)
        state.checks = replace(state.checks, suspects=keys)
    return again if len(again) == 1 or may_blame_group else []


def _count_fault(state: ControllerState, gpu: RankGpu, count: int) -> None:
    faults = state.health.gpu_faults  # The GPU's ECC and kernel errors count here too.
    before = faults.get(gpu.key, 0)
    faults[gpu.key] = before + count
    if before < MAX_GPU_FAULTS <= before + count:
        state.checks = replace(state.checks, blamed=(*state.checks.blamed, gpu))


def _distrust_steps(
    run: Transition, report: guards.StateSpoiled, who: str, fields: dict[str, object]
) -> None:
    state, checks = run.state, run.state.checks
    if not checks.has_audits:
        checks = replace(checks, good_step=report.step - 1, good_saved_step=state.saved_step)
    failed_step, rollbacks = max(checks.failed_step, report.step), checks.rollbacks + 1
    state.checks = replace(
        checks, is_rolling_back=True, failed_step=failed_step, rollbacks=rollbacks
    )
    good = checks.checkpoint_limit
    finding = f"{FINDINGS[report.check].format(step=report.step)} {who}"
    doubt = f"The steps after {good}" if good else "All steps so far"
    outcome = f" {doubt} may be wrong, and are not kept." if good < report.step - 1 else ""
    fields = fields | {"check": report.check, "good_step": good}
    run.do(actions.Notify(finding + outcome, "Corrupt", "corruption", fields))
    if rollbacks > MAX_ROLLBACKS:
        history = f"The run has tried {rollbacks} times to get past step {failed_step}."
        run.give_up(GiveUp(f"{finding} {history} {ADVICE}"))


def with_good_step(state: ControllerState, written: CheckpointWritten) -> CheckpointWritten:
    """Adds the last good step to a checkpoint, for the pruning of older ones and for a resume."""
    checks = state.checks
    good_step = min(checks.checkpoint_limit, written.state.step) if checks.has_audits else None
    return replace(written, state=replace(written.state, good_step=good_step))


def is_in_doubt(state: ControllerState, step: int) -> bool:
    """Returns whether a failed check forbids using this step of the generation that has ended."""
    return state.checks.is_rolling_back and step > state.checks.good_step


def start_rollback(run: Transition, manifest: SnapshotManifest | None) -> None:
    keeps_snapshot = bool(manifest and not is_in_doubt(run.state, manifest.version.step))
    run.state.snapshot_step = None
    run.do(actions.RollBack(run.state.checks.checkpoint_limit, keeps_snapshot))


def on_rolled_back(state: ControllerState, event: events.RolledBack) -> None:
    """Forgets the steps in doubt, so that they are logged and saved again. The recovery goes on."""
    state.saved_step, state.history = event
    state.max_step = min(state.max_step, state.checks.checkpoint_limit)
    state.step = min(state.step, state.max_step)
    state.has_evaluated_start &= state.max_step > 0
    state.checks = replace(state.checks, is_rolling_back=False)


def on_restored(state: ControllerState, step: int) -> None:
    """The steps after `step` are computed anew, so the earlier checks say nothing about them."""
    checks = state.checks
    good_saved_step = min(checks.checkpoint_limit, state.saved_step)
    good_step = min(checks.good_step, step)
    state.checks = replace(checks, good_step=good_step, good_saved_step=good_saved_step)


def leave_out_blamed(run: Transition) -> None:
    """Quarantines the blamed GPUs. Their workers end, so the snapshot must be collected first."""
    state, blamed = run.state, run.state.checks.blamed
    state.checks = replace(state.checks, blamed=())
    for gpu in blamed:
        what = f"GPU {gpu.gpu} of the node {gpu.node[:8]} is blamed for wrong numbers"
        is_last = len(blamed) == run.plan.layout.gpus
        error = f"{what}, and the run has no other GPU to go on with. {ADVICE}" if is_last else None
        message = f"{what}, and is left out for the rest of the run."
        run.apply([QuarantineGpu(gpu.node, gpu.gpu, message, error)])
