"""Brief measurements for the planner: of a GPU, of links, and of a layout's steps."""

import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median

import torch

from orchestrator.engine.job import Job
from orchestrator.engine.trainer import Requests, Trainer
from strategies.grid import Grid, Group

REPEATS = 5


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The first run, which sets things up, does not count."""
    times = []
    for _ in range(1 + REPEATS):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return median(times[1:])


def measure_gpu(device: torch.device) -> dict[str, float]:
    """Operations or bytes a second, by their names in `Speeds`."""
    real = device.type == "cuda"
    side, size = (4096, 2**28) if real else (384, 2**25)

    def product(dtype: torch.dtype) -> float:
        matrix = torch.randn(side, side, dtype=dtype, device=device)
        return 2 * side**3 / _seconds(lambda: matrix @ matrix, device)

    source, target = torch.zeros(2, size, dtype=torch.uint8, device=device)
    found = {"fp32": product(torch.float32)}
    found["tensor"] = product(torch.float16) if real else found["fp32"]
    found["memory"] = 2 * size / _seconds(lambda: target.copy_(source), device)
    if real:
        host = torch.zeros(size, dtype=torch.uint8, pin_memory=True)
        found["pcie"] = size / _seconds(lambda: target.copy_(host), device)
    return found


def measure_node(grid: Grid) -> dict[str, float]:
    """Each TP group is to be a node. All ranks send at once, as they do in training."""

    def link(group: Group) -> float:
        part = torch.zeros(2**22 if grid.device.type == "cuda" else 2**19, device=grid.device)
        return (
            part.nbytes * (group.size - 1) / _seconds(lambda: group.all_gather(part), grid.device)
        )

    axes = {"pair": "tp/2", "node": "tp", "network": "replicate"}
    groups = {name: grid.groups.get(axis) for name, axis in axes.items()}
    links = {name: link(group) for name, group in groups.items() if group and group.size > 1}
    return links | (measure_gpu(grid.device) if grid.rank == 0 else {})


def time_steps(grid: Grid, job: Job, steps: int) -> tuple[float, float]:
    """The median seconds of a step and the peak GiB, after a step to warm up. Nothing is saved."""
    trainer = Trainer(replace(job, held_out=None), grid)
    trainer.restore(None)
    lines = [trainer.step(Requests())[0] for _ in range(1 + steps)][1:]
    seconds = median(line["step_seconds"] for line in lines)
    return seconds, max(line["peak_memory_gib"] for line in lines)
