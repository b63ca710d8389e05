"""This module finds the GPUs or links that are slower than their peers in every measurement."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from statistics import median_high
from typing import TypeVar

ROUNDS = 4
Key = TypeVar("Key", bound=Hashable)


def peer_speeds(speeds: Mapping[Key, float], kind: Callable[[Key], Hashable]) -> dict[Key, float]:
    """Returns, for each key that has peers, the median speed of the others of its kind."""
    groups: dict[Hashable, list[Key]] = defaultdict(list)
    for key in speeds:
        groups[kind(key)].append(key)
    return {
        key: median_high(speeds[other] for other in group if other != key)
        for group in groups.values()
        if len(group) > 1
        for key in group
    }


def find_slow(
    measure: Callable[[], Mapping[Key, float]],
    kind: Callable[[Key], Hashable],
    min_share: Callable[[Key], float],
) -> tuple[dict[Key, float], dict[Key, float]]:
    """Returns each key's best speed, and for each slow key the speed of its peers.

    A key is slow if it stays under `min_share` of its peers' speed in every round. Each round
    measures the peers again too, so that a load which comes or goes is not blamed on one of them.
    """

    def slow_in(speeds: Mapping[Key, float]) -> dict[Key, float]:
        peers = peer_speeds(speeds, kind)
        return {key: usual for key, usual in peers.items() if speeds[key] < min_share(key) * usual}

    best: dict[Key, float] = {}
    suspects: set[Key] | None = None
    for _ in range(ROUNDS):
        speeds = measure()
        best |= {key: max(speed, best.get(key, 0)) for key, speed in speeds.items()}
        slow = slow_in(speeds).keys() & slow_in(best).keys()
        suspects = slow if suspects is None else suspects & slow
        if not suspects:
            return best, {}
    return best, {key: usual for key, usual in slow_in(best).items() if key in (suspects or ())}
