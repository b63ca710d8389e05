"""What the driver logs about plans and steps. The GPUs are taken from the catalogue."""

import json
import time
from dataclasses import replace

import pytest

from orchestrator.commands.setup.workload import workload
from orchestrator.config.schema import StrategyConfig
from orchestrator.controller.event_log import EventLog
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.planner.choose import choose
from orchestrator.protocol.reports import KernelsDropped, StepFinished
from orchestrator.record.display import Display
from orchestrator.record.folder import RunFolder
from tests.support.drivers import curve, events
from tests.support.planning import real, virtual
from tests.support.ranks import on_ranks
from tests.support.runs import LENGTHS, VOCABULARY, Run, layout, random_rows, save_model

SETTINGS = {"data.pack": True, "train.global_batch": 7, "train.precision": "bf16"}
WINDOW, LAYERS, WIDTH = 6, 2, 32


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("event_log")
    model = save_model(folder / "m", "mistral", num_hidden_layers=LAYERS, sliding_window=WINDOW)
    return Run.create(folder / "run", model, random_rows(), SETTINGS)


def _event_log_with_plan(run, folder, nodes, steps=10**6):
    folder.mkdir(exist_ok=True)
    work = replace(workload(run.spec, run.model), steps=steps, max_gpus=1)
    event_log = EventLog(RunFolder(folder), Display(quiet=True), run.spec, time.time(), lambda: 0)
    event_log.plan(run.spec, choose(work, nodes, StrategyConfig()), [], 0)
    return event_log


def _one_step(grid, spec):
    trainer = Trainer(spec, grid)
    trainer.restore(None)
    return trainer.step(ControlFlags())[0]


def test_mfu_counts_the_work_that_was_done(run, tmp_path):
    (metrics,) = on_ranks(layout(LAYERS), _one_step, run.spec, shared=True)
    for name, nodes in {"real": real("h100", 1, 1), "virtual": virtual(1, 1)}.items():
        event_log = _event_log_with_plan(run, tmp_path / name, nodes)
        event_log.log(StepFinished(metrics | {"step_seconds": 1e-6}))
        event_log.finish(1, "stopped")

    attention, mlp, norms = 2 * WIDTH * (WIDTH + WIDTH // 2), 3 * WIDTH * 44, 2 * WIDTH
    pairs = sum(min(token + 1, WINDOW) for length in LENGTHS for token in range(length))
    flops = LAYERS * (6 * (attention + mlp + norms) * sum(LENGTHS) + 12 * WIDTH * pairs)
    flops += 6 * WIDTH * VOCABULARY * (sum(LENGTHS) - len(LENGTHS))
    ((line,), (on_cpu,)) = curve(tmp_path / "real"), curve(tmp_path / "virtual")
    assert line["mfu"] == pytest.approx(flops / 1e-6 / 989e12, rel=1e-3)
    assert line.keys() - on_cpu.keys() == {"mfu"} and "attended_pairs" not in line


@pytest.mark.parametrize(
    ("nodes", "steps", "compiled"),
    [
        (real("h100", 1, 1), 10**6, True),
        (real("h100", 1, 1), 3, False),
        (virtual(1, 1), 10**6, False),
    ],
)
def test_layers_are_compiled_on_real_gpus_if_the_run_is_long_enough(
    run, tmp_path, nodes, steps, compiled
):
    _event_log_with_plan(run, tmp_path, nodes, steps).finish(0, "stopped")
    kernels = {"attention": "varlen", "loss": "fused", "grouped_experts": False}
    assert events(tmp_path, "plan")[0]["kernels"] == kernels | {"compiled": compiled}


def test_the_time_left_leaves_out_the_step_that_compiles(capsys, monkeypatch):
    monkeypatch.setattr("orchestrator.record.display.SECONDS_BETWEEN_LINES", 0)
    display = Display()
    for step, seconds in [(1, 90), (2, 2)]:
        display.step({"step": step, "step_seconds": seconds, "loss": 1, "tokens_per_second": 1}, 12)
    first, second = capsys.readouterr().out.splitlines()
    assert first.endswith("tokens/s") and second.endswith("0:00:20 left")


def test_a_dropped_kernel_is_reported_and_leaves_the_plan(run, tmp_path):
    event_log = _event_log_with_plan(run, tmp_path, real("h100", 1, 1))
    event_log.log(KernelsDropped({"varlen attention": "it raised RuntimeError: no kernel"}))
    event_log.finish(0, "stopped")
    (warning,) = events(tmp_path, "warning")
    assert "without varlen attention" in warning["detail"] and "no kernel" in warning["detail"]
    kernels = json.loads((tmp_path / "plan.json").read_text())["kernels"]
    assert kernels == warning["kernels"] and kernels["attention"] == "transformers"
