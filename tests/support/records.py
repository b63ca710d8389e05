"""These helpers write the logs of made-up runs, for the tests of the report."""

import json
import math

from orchestrator.config.schema import Config
from orchestrator.config.values import with_overrides
from orchestrator.record.folder import RunFolder
from strategies import Layout

MARKUP = '"><img src=x onerror=alert(1)></title></td><script>alert(1)</script>'


def line(step, time, **more):
    usual = {"loss": 2 + 9 / math.sqrt(step), "step_seconds": 1.0, "tokens_per_second": 4e6}
    return {"step": step, "time": time, "gpus": 8, "peak_memory_gib": 60.0} | usual | more


def plan(time, step=0, layout=None, **more):
    layout = layout or Layout(stages=(4,))
    workers = [
        {"rank": rank, "node": f"{rank // 8:08x}", "host": MARKUP, "pid": 1}
        | layout.position(rank)._asdict()
        for rank in range(layout.gpus)
    ]
    fields = {"layout": layout.to_dict(), "reason": MARKUP, "workers": workers}
    return {"kind": "plan", "time": time, "step": step} | fields | more


def write_run(path, lines, events, keys=None):
    """Makes a run with these lines in metrics.jsonl and events.jsonl, and these config keys."""
    path.mkdir(parents=True, exist_ok=True)
    folder = RunFolder(path)
    folder.begin(with_overrides(Config(), {"model.path": "base"} | (keys or {})))
    for name, rows in {"events": events, "metrics": lines}.items():
        (path / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder


def evaluated_run(path, losses, keys=None, **finish):
    """Makes a run with these held-out losses at the steps 0, 10, 20 and so on."""
    last = 10 * (len(losses) - 1)
    lines = [line(step, step, lr=step / 1e6, grad_norm=1 / step) for step in range(1, last + 1)]
    for one, loss in zip(lines[9::10], losses[1:], strict=True):
        one["eval_loss"] = loss
    events = [plan(0, since=0, steps=30)]
    events.append({"time": 0, "step": 0, "kind": "evaluation", "eval_loss": losses[0]})
    if finish:
        events.append({"time": last, "step": last, "kind": "finish"} | finish)
    return write_run(path, lines, events, keys)
