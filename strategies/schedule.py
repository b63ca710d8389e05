"""Pipeline schedules as plain data: what each rank does, in which order."""

from collections import deque
from functools import lru_cache
from typing import Literal, NamedTuple

from strategies.layout import Schedule


class Task(NamedTuple):
    """One pass of one micro-batch through one stage.

    `weights` is the part of a backward pass that no other stage waits for. Only the zero-bubble
    schedule runs it apart.
    """

    kind: Literal["forward", "backward", "weights"]
    stage: int
    micro_batch: int

    def feeds(self, stages: int) -> "Task | None":
        """The task on another stage that takes this one's result."""
        stage = self.stage + (1 if self.kind == "forward" else -1)
        return (
            self._replace(stage=stage) if self.kind != "weights" and 0 <= stage < stages else None
        )


class Action(NamedTuple):
    """Run a task, send its result, or receive its input."""

    verb: Literal["run", "send", "receive"]
    task: Task


def order(schedule: Schedule, pp: int, stages: int, micro_batches: int, rank: int) -> list[Task]:
    """One rank's tasks: some forward passes to fill the pipeline, then one of each in turn."""
    own = range(rank, stages, pp)
    # A rank with several stages takes `pp` micro-batches through each stage before the next.
    rounds = [range(first, first + pp) for first in range(0, micro_batches, pp)]
    forward = [Task("forward", s, m) for batch in rounds for s in own for m in batch]
    backward = [Task("backward", s, m) for batch in rounds for s in reversed(own) for m in batch]
    ahead = pp - rank - 1
    if schedule == "gpipe":
        ahead = len(forward)
    elif len(own) > 1:
        ahead = 2 * ahead + (len(own) - 1) * pp

    tasks = forward[:ahead]
    put_off: deque[Task] = deque()
    for done, task in enumerate(backward):
        tasks += [*forward[ahead + done : ahead + done + 1], task]
        if schedule == "zero_bubble":  # ZB-H1 of Qi et al. 2023: rank r is r weight passes behind
            put_off.append(task._replace(kind="weights"))
            if len(put_off) > rank:
                tasks.append(put_off.popleft())
    return [task for task in [*tasks, *put_off] if task.micro_batch < micro_batches]


def timeline(schedule: Schedule, pp: int, stages: int, micro_batches: int) -> dict[Task, range]:
    """When each task runs, counted in forward passes, if a whole backward pass takes two."""
    ticks = {"forward": 1, "backward": 1 if schedule == "zero_bubble" else 2, "weights": 1}
    queues = [deque(order(schedule, pp, stages, micro_batches, rank)) for rank in range(pp)]
    source = {fed: task for queue in queues for task in queue if (fed := task.feeds(stages))}
    clocks = [0] * pp
    times: dict[Task, range] = {}
    while any(queues):
        placed = len(times)
        for rank, queue in enumerate(queues):
            while queue and (queue[0] not in source or source[queue[0]] in times):
                task = queue.popleft()
                start = max(clocks[rank], times[source[task]].stop if task in source else 0)
                clocks[rank] = start + ticks[task.kind]
                times[task] = range(start, clocks[rank])
        if len(times) == placed:
            raise ValueError(f"{schedule} deadlocks with {stages} stages on {pp} ranks")
    return times


@lru_cache(maxsize=8)
def program(
    schedule: Schedule, pp: int, stages: int, micro_batches: int, rank: int
) -> list[Action]:
    """One rank's tasks, with its sends and receives between them.

    All ranks' actions are put in one order, in which a send and its receive are a single entry, and
    each rank keeps its own. So nothing can deadlock, even where a send blocks until it is received,
    as it does on NCCL.
    """
    entries = []
    for task, time in timeline(schedule, pp, stages, micro_batches).items():
        entries.append(((time.start, 1, task), Action("run", task)))
        if fed := task.feeds(stages):
            entries.append(((time.stop, 0, task), Action("send", task)))
            entries.append(((time.stop, 0, task), Action("receive", fed)))
    return [action for _, action in sorted(entries) if action.task.stage % pp == rank]


def forward_program(pp: int, stages: int, micro_batches: int, rank: int) -> list[Action]:
    """For evaluation. Leaving the rest out of that one order keeps it free of deadlock."""
    actions = program("gpipe", pp, stages, micro_batches, rank)
    return [action for action in actions if action.task.kind == "forward"]
