"""Plants faults inside the workers of a chaos run. A fault counts only once it has really hit."""

from tests.support import damaged_snapshots, stuck_ranks, wrong_numbers
from tests.support.drivers import events
from tests.support.faults import HANG_SECONDS, FaultInjector

CALLBACKS = stuck_ranks.CALLBACK, wrong_numbers.CALLBACK
AUDIT_STEPS, HIT_SECONDS = 8, 6
STUCK_PHASES = ("step", "step", "step", "step", "callback", "snapshot", "save")


def _any_rank(target: FaultInjector) -> int | None:
    """Returns None if there is only one rank, as a run that blames its last GPU has to fail."""
    plans = events(target.folder, "plan")
    ranks = len(plans[-1]["workers"]) if plans else 0
    return target.rng.randrange(ranks) if ranks > 1 else None


def _hits(target: FaultInjector, planted, hits) -> bool:
    """Waits for a planted fault to hit, and then withdraws it."""
    before = len(hits(target.folder))
    target.happens(lambda: len(hits(target.folder)) > before, HIT_SECONDS)
    planted.unlink(missing_ok=True)
    return len(hits(target.folder)) > before


def make_a_rank_stuck(target: FaultInjector) -> bool:
    if (rank := _any_rank(target)) is None:
        return False
    phase, way = target.rng.choice(STUCK_PHASES), target.rng.choice(list(stuck_ranks.WAYS))
    planted = stuck_ranks.plant(target.folder, phase, way, rank=rank)
    return _hits(target, planted, stuck_ranks.hits)


def make_a_gpu_spike(target: FaultInjector) -> bool:
    if (rank := _any_rank(target)) is None:
        return False
    kind, where = target.rng.choice([("nan", "forward"), ("nan", "weights"), ("huge", "backward")])
    planted = wrong_numbers.plant(target.folder, kind, where, rank=rank, step=5)
    return _hits(target, planted, wrong_numbers.hits)


def make_a_gpu_quietly_wrong(target: FaultInjector) -> bool:
    """Spoils a step and the audit that follows it, with numbers that make no spike.

    An audit cannot find a GPU that has left the run, so no other fault comes meanwhile.
    """
    target.make_repairs(at_once=True)
    target.wait_for_new_steps()
    if (rank := _any_rank(target)) is None:
        return False
    lines, rollbacks = target.lines(), len(events(target.folder, "rollback"))
    audited = (lines[-1]["step"] + 3) // AUDIT_STEPS * AUDIT_STEPS + AUDIT_STEPS
    before = len(wrong_numbers.hits(target.folder))
    planted = wrong_numbers.plant(target.folder, "subtle", rank=rank, step=audited - 1, times=2)

    def is_found() -> bool:
        return len(events(target.folder, "rollback")) > rollbacks

    assert target.happens(lambda: is_found() or target.lines()[-1]["step"] > audited, HANG_SECONDS)
    planted.unlink()
    if len(wrong_numbers.hits(target.folder)) == before:  # That rank has left the plan.
        return False
    assert is_found(), f"the audit of step {audited} has missed a wrong GPU"
    spoiled = (i for i, line in enumerate(target.lines()) if line["step"] == audited - 1)
    target.spoiled_lines.add(next(index for index in spoiled if index >= len(lines)))
    return True


def corrupt_snapshot(target: FaultInjector) -> bool:
    """Flips a bit of a snapshot, and kills a worker so that the snapshot has to be read."""
    target.make_repairs(at_once=True)
    target.wait_for_new_steps()

    def found() -> int:
        return sum("node" in event for event in events(target.folder, "damaged"))

    before = found()
    damaged_snapshots.damage_next_reads(target.cluster, choose=lambda stores: stores[:1])
    target.kill_worker()
    return target.happens(lambda: found() > before, HIT_SECONDS)
