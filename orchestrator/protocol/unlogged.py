"""This module turns rank 0's reports into lines for the run's logs, for a draft to carry."""

from collections.abc import Iterable, Sequence
from typing import Any

from orchestrator.protocol import guards, reports
from orchestrator.protocol.sampling import ANSWER_IDS, Sampling
from orchestrator.state.drafts import Line, UnloggedLines

NOT_LOGGED = (ANSWER_IDS, "attended_pairs")


def lines_of_metrics(steps: Iterable[Line], sampling: Sampling | None = None) -> UnloggedLines:
    """The metrics of step 0 are those of the evaluation before training."""
    metrics, events, samples = [], [], []
    for step in steps:
        if ANSWER_IDS in step and sampling:
            samples.append(
                {"step": step["step"], "samples": sampling.as_text(step[ANSWER_IDS], list)}
            )
        if step["step"]:
            metrics.append({name: value for name, value in step.items() if name not in NOT_LOGGED})
        elif "eval_loss" in step:
            losses = {name: value for name, value in step.items() if name.startswith("eval_")}
            events.append({"step": 0, "kind": "evaluation", **losses})
    return UnloggedLines(metrics, events, samples)


def lines_of_reports(sent: Sequence[object], sampling: Sampling | None) -> UnloggedLines:
    """Leaves out the reports about kernels, snapshots and speed, which end with the workers."""
    steps = (reports.EvaluatedAtStart, reports.StepFinished)
    lines = lines_of_metrics((one.metrics for one in sent if isinstance(one, steps)), sampling)
    events = [*lines.events, *filter(None, map(_event_of, sent))]
    return UnloggedLines(lines.metrics, events, lines.samples)


def _event_of(report: object) -> dict[str, Any] | None:
    match report:
        case guards.Spike(step):
            detail = f"Step {step} spiked or was not finite, while there was no driver."
            return {"kind": "spike", "detail": detail, **vars(report)}
        case guards.Miscomputed(step, ranks):
            detail = f"Step {step} was computed wrongly, and the result of a replay replaces it."
            fields = {"check": "spike", "ranks": ranks}
            return {"step": step, "kind": "corruption", "detail": detail, **fields}
        case guards.StateSpoiled(step, check, ranks):
            detail = f"A check found wrong numbers at step {step}, while there was no driver."
            fields = {"check": check, "ranks": ranks}
            return {"step": step, "kind": "corruption", "detail": detail, **fields}
    return None
