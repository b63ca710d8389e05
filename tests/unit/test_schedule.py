"""These tests simulate the pipeline schedules without running a model."""

from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from strategies.parallel.schedule import Task, order, program, timeline


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from(["gpipe", "1f1b", "interleaved", "zero_bubble"]),
    st.integers(2, 6),
    st.integers(1, 14),
    st.integers(2, 3),
)
def test_every_task_runs_once_even_if_each_send_blocks(schedule, pp, micro_batches, chunks):
    stages = pp * (chunks if schedule == "interleaved" else 1)
    queues = [deque(program(schedule, pp, stages, micro_batches, rank)) for rank in range(pp)]
    ran, arrived = [], set()
    while any(queues):
        left = sum(map(len, queues))
        for queue in filter(None, queues):
            verb, task = queue[0]
            if verb == "run":
                starts = task.stage == (0 if task.kind == "forward" else stages - 1)
                assert starts or task in arrived or task.kind == "weights"
                ran.append(queue.popleft().task)
            elif verb == "send":
                assert task == [t for t in ran if t.stage % pp == task.stage % pp][-1]
                consumer = task.feeds(stages)
                if queues[consumer.stage % pp][0] == ("receive", consumer):
                    queue.popleft()
                    arrived.add(queues[consumer.stage % pp].popleft().task)
        assert sum(map(len, queues)) < left, "deadlock"

    kinds = ["forward", "backward", "weights"][: 3 if schedule == "zero_bubble" else 2]
    assert len(ran) == len(kinds) * stages * micro_batches
    for stage in range(stages):
        for batch in range(micro_batches):
            indices = [ran.index(Task(kind, stage, batch)) for kind in kinds]
            assert indices == sorted(indices)


def test_1f1b_keeps_no_more_micro_batches_alive_than_there_are_stages_ahead():
    for rank in range(4):
        kinds = [task.kind for task in order("1f1b", 4, 4, 16, rank)]
        alive = [kinds[:n].count("forward") - kinds[:n].count("backward") for n in range(32)]
        assert max(alive) == 4 - rank


def test_the_bubbles_are_those_of_the_papers():
    def idle(schedule, chunks=1):
        end = max(time.stop for time in timeline(schedule, 4, 4 * chunks, 8).values())
        return end / chunks - 3 * 8

    # With F = B = W = 1, the bubble is (p - 1)(F + B + W) for GPipe and 1F1B, that divided by the
    # stages per rank when interleaved, and (p - 1)(F + B - W) for zero-bubble.
    bubbles = idle("gpipe"), idle("1f1b"), idle("interleaved", 2), idle("zero_bubble")
    assert bubbles == (9, 9, 4.5, 3)
