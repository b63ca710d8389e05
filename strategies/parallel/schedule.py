"""This module builds pipeline schedules as plain data: what each rank does, in which order."""

from collections import deque
from functools import lru_cache
from typing import Literal, NamedTuple

from strategies.layout import Schedule


class Task(NamedTuple):
    """A task is one pass of a micro-batch through a stage. Only zero-bubble has `weights` tasks."""

    kind: Literal["forward", "backward", "weights"]  # "weights" computes deferred weight gradients.
    stage: int
    micro_batch: int

    def feeds(self, stages: int) -> "Task | None":
        """Returns the task on a neighbouring stage that takes this task's result, if any does."""
        stage = self.stage + (1 if self.kind == "forward" else -1)
        if self.kind == "weights" or not 0 <= stage < stages:
            return None
        return self._replace(stage=stage)


class Action(NamedTuple):
    verb: Literal["run", "send", "receive"]  # Run the task, send its result or receive its input.
    task: Task


def order(schedule: Schedule, pp: int, stages: int, micro_batches: int, rank: int) -> list[Task]:
    """Returns one rank's tasks: warm-up forward passes, then forward and backward alternately."""
    local_stages = range(rank, stages, pp)
    # A rank with several stages takes `pp` micro-batches through each stage before the next.
    rounds = [range(first, first + pp) for first in range(0, micro_batches, pp)]
    forward = [Task("forward", s, m) for batch in rounds for s in local_stages for m in batch]
    backward = [
        Task("backward", s, m) for batch in rounds for s in reversed(local_stages) for m in batch
    ]
    warmup = pp - rank - 1
    if schedule == "gpipe":
        warmup = len(forward)
    elif len(local_stages) > 1:
        warmup = 2 * warmup + (len(local_stages) - 1) * pp

    tasks = forward[:warmup]
    deferred: deque[Task] = deque()
    for done, task in enumerate(backward):
        tasks += [*forward[warmup + done : warmup + done + 1], task]
        if schedule == "zero_bubble":
            # This is ZB-H1 (Qi et al. 2023): rank r delays its weight gradients by r micro-batches.
            deferred.append(task._replace(kind="weights"))
            if len(deferred) > rank:
                tasks.append(deferred.popleft())
    return [task for task in [*tasks, *deferred] if task.micro_batch < micro_batches]


def timeline(schedule: Schedule, pp: int, stages: int, micro_batches: int) -> dict[Task, range]:
    """Simulates when each task runs, if a forward pass takes 1 tick and a whole backward pass 2."""
    ticks = {"forward": 1, "backward": 1 if schedule == "zero_bubble" else 2, "weights": 1}
    queues = [deque(order(schedule, pp, stages, micro_batches, rank)) for rank in range(pp)]
    producer = {
        consumer: task for queue in queues for task in queue if (consumer := task.feeds(stages))
    }
    clocks = [0] * pp
    times: dict[Task, range] = {}
    while any(queues):
        placed = len(times)
        for rank, queue in enumerate(queues):
            while queue and (queue[0] not in producer or producer[queue[0]] in times):
                task = queue.popleft()
                start = max(clocks[rank], times[producer[task]].stop if task in producer else 0)
                clocks[rank] = start + ticks[task.kind]
                times[task] = range(start, clocks[rank])
        if len(times) == placed:
            raise ValueError(f"{schedule} deadlocks with {stages} stages on {pp} ranks")
    return times


@lru_cache(maxsize=8)
def program(
    schedule: Schedule, pp: int, stages: int, micro_batches: int, rank: int
) -> list[Action]:
    """Returns one rank's tasks, with its sends and receives between them.

    The actions of all ranks are sorted into one global order, in which a send is next to its
    receive, and each rank takes its actions in that order. So nothing can deadlock, even where a
    send blocks until it is received, as it does on NCCL.
    """
    entries = []
    for task, time in timeline(schedule, pp, stages, micro_batches).items():
        entries.append(((time.start, 1, task), Action("run", task)))
        if consumer := task.feeds(stages):
            entries.append(((time.stop, 0, task), Action("send", task)))
            entries.append(((time.stop, 0, task), Action("receive", consumer)))
    return [action for _, action in sorted(entries) if action.task.stage % pp == rank]


def forward_program(pp: int, stages: int, micro_batches: int, rank: int) -> list[Action]:
    """Returns the actions of an evaluation. A subset of the global order cannot deadlock either."""
    actions = program("gpipe", pp, stages, micro_batches, rank)
    return [action for action in actions if action.task.kind == "forward"]
