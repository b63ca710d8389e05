"""Keeping the state between two generations: from living ranks and snapshots, to the holders."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ray.exceptions import RayError

from orchestrator.cluster.actors import finished
from orchestrator.cluster.crew import Crew, Hand
from orchestrator.cluster.holders import fetch
from orchestrator.cluster.inventory import living_nodes
from orchestrator.cluster.watch import Watch
from orchestrator.engine.job import Halted
from orchestrator.state.ledger import Part, Whole, newest_whole


def vaults(nodes: Sequence[str]) -> dict[str, list[str]]:
    """Whose holders keep each node's boxes: its own, and the next one's."""
    after = [*nodes[1:], *nodes[:1]]
    return {own: list(dict.fromkeys([own, other])) for own, other in zip(nodes, after, strict=True)}


def rescue(
    crew: Crew, offers: Sequence[tuple[Hand, Part]], recorded: int, patience: float
) -> Whole | None:
    """The newest whole state that is in memory. Afterwards the holders have it alone."""
    crew.give_up(crew.holders.actors.keys() - living_nodes().keys())
    kept = crew.holders.parts(patience)
    best = newest_whole(kept, recorded, offers)
    owed: dict[Hand, list[int]] = defaultdict(list)
    for place in best.places.values() if best else ():
        if isinstance(place.keeper, Hand):
            owed[place.keeper].append(place.number)
    if owed:
        crew.holders.keep_only([best, newest_whole(kept, recorded)], patience)  # makes room
        _hand_over(crew, owed, patience)
        best = newest_whole(crew.holders.parts(patience), recorded)
    crew.holders.keep_only([best], patience)
    return best


def _hand_over(crew: Crew, owed: dict[Hand, list[int]], patience: float) -> None:
    """If something is lost meanwhile, the older snapshots are still there."""
    crew.holders.ensure(hand.node.id for hand in owed)
    holders = crew.holders.actors
    where = vaults(list(holders))
    calls = {
        hand: hand.actor.hand_over.remote(numbers, [holders[node] for node in where[hand.node.id]])
        for hand, numbers in owed.items()
    }
    watch = Watch(crew, list(owed), patience)
    while len(finished(calls, 0.05)) < len(calls):
        if watch.sees_trouble():
            watch.roll_call(lambda actor: actor.pulse.remote())
            return


def save(crew: Crew, whole: Whole, draft: Path, patience: float) -> bool:
    """Writes a checkpoint with no worker's help, a box at a time. False if a holder is lost."""
    from orchestrator.state import checkpoint
    from orchestrator.state.snapshot import Snapshot

    watch = Watch(crew, [], patience)
    snapshot = Snapshot(whole, partial(fetch, crew.holders.actors, watch.sees_trouble))
    try:
        checkpoint.write_alone(draft, snapshot.boxes())
    except (Halted, RayError):
        return False
    return True
