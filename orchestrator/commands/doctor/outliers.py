"""Finds the GPUs or links that are slower than their peers, and stay so when measured again."""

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
    least_share: Callable[[Key], float],
) -> tuple[dict[Key, float], dict[Key, float]]:
    """Returns each key's best speed, and for each slow key the speed of its peers.

    A key is slow if it stays under `least_share` of its peers' speed in every round. Each round
    measures the peers again too, so that a load which comes or goes is not blamed on one of them.
    """
    best: dict[Key, float] = {}
    suspects: set[Key] | None = None
    for _ in range(ROUNDS):
        speeds = measure()
        best |= {key: max(speed, best.get(key, 0)) for key, speed in speeds.items()}
        slow = _slow(speeds, kind, least_share).keys() & _slow(best, kind, least_share).keys()
        suspects = slow if suspects is None else suspects & slow
        if not suspects:
            return best, {}
    return best, {k: v for k, v in _slow(best, kind, least_share).items() if k in (suspects or ())}


def _slow(
    speeds: Mapping[Key, float],
    kind: Callable[[Key], Hashable],
    least_share: Callable[[Key], float],
) -> dict[Key, float]:
    peers = peer_speeds(speeds, kind)
    return {key: usual for key, usual in peers.items() if speeds[key] < least_share(key) * usual}
