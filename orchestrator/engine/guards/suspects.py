"""This module finds the ranks on which a wrong computation may have started.

A wrong tensor spreads: along a pipeline, and through the collectives of TP, CP and EP. So a rank is
a suspect only if it computed a wrong tensor before it had received one.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from orchestrator.engine.guards.compare import (
    Comparison,
    Entry,
    Label,
    Outcome,
    home_ranks,
)

MAX_GROWTH = 10  # A received error explains an error of the rank's own up to this times its size.
SMALLEST_CAUSE = 0.05  # An error below this share of the largest one is not taken for its cause.
IMPLAUSIBLE_FACTOR = 100  # Of two results, one with a norm this much above all others is wrong.

FetchTrace = Callable[[Outcome, Collection[int]], Sequence[Entry]]
"""It returns an outcome's trace of this rank's work, or nothing unless it is a given home rank."""
CLEAR, DOUBTFUL, CERTAIN = range(3)
"""A rank caused no error, or one that rounding could also explain, or one that it could not."""


@dataclass(frozen=True)
class SuspectFinder:
    """All ranks must make the same calls. Each judges the work whose home it is."""

    rank: int
    comparison: Comparison
    fetch_trace: FetchTrace
    is_compiled: bool  # The collectives inside a compiled layer are missing from a trace.

    def of_wrong_outcome(self, wrong: Outcome, right: Outcome, *, exact_forward: bool) -> set[int]:
        """Returns the suspects of an outcome, given a right one with the same shift.

        `exact_forward` says that healthy GPUs repeat this step's forward pass bit for bit.
        """
        homes = self._origins(wrong, right, exact_forward=exact_forward)
        return self._ranks(wrong, homes) or self._contributors(wrong, right)

    def of_disagreement(self, a: Outcome, b: Outcome, third: Outcome | None) -> set[int]:
        """Returns the suspects if no outcome is right, as one GPU is wrong in each of them.

        That GPU spoils other rows in each outcome, so the rows of each replica are judged apart.
        """
        homes, suspects = self._origins(a, b, exact_forward=False), set()
        teams = self.teams(homes)
        for team, outcomes in zip(teams, self._possibly_wrong(a, b, third, teams), strict=True):
            for outcome in outcomes:
                suspects |= self._ranks(outcome, homes & team)
        return suspects or self._contributors(a, b)

    def teams(self, homes: Collection[int]) -> list[set[int]]:
        """Returns the sets of home ranks that exchange activations, and include one of `homes`."""
        layout = self.comparison.layout
        numbers = [layout.position(rank).dp // layout.ep for rank in range(layout.gpus)]
        chosen = sorted({numbers[home] for home in homes})
        return [{home for home, n in enumerate(numbers) if n == number} for number in chosen]

    def _possibly_wrong(
        self, a: Outcome, b: Outcome, third: Outcome | None, teams: list[set[int]]
    ) -> list[list[Outcome]]:
        """Returns, for each team, which of the two outcomes may be wrong."""
        outcomes, comparison = (a, b), self.comparison
        unlike_third = [comparison.differing_work(x, third) for x in outcomes] if third else []
        norms = [comparison.gather(_largest_norm(outcome))[0] for outcome in outcomes]

        def of_team(team: set[int]) -> list[Outcome]:
            for wrong, right in ((0, 1), (1, 0)):
                if unlike_third and team.isdisjoint(unlike_third[right]):
                    return [outcomes[wrong]]
            largest = [max(by_home[home] for home in team) for by_home in norms]
            for wrong, right in ((0, 1), (1, 0)):
                if 0 < IMPLAUSIBLE_FACTOR * largest[right] < largest[wrong]:
                    return [outcomes[wrong]]
            return [a, b]

        return [of_team(team) for team in teams]

    def _origins(self, a: Outcome, b: Outcome, *, exact_forward: bool) -> set[int]:
        """Returns the home ranks at which the two outcomes may have begun to differ."""
        if not (differing := self.comparison.differing_work(a, b)):
            return set()
        teams, origins = self.teams(differing), set()
        wanted = set().union(*teams)
        errors = self._errors(a, b, self.fetch_trace(a, wanted), self.fetch_trace(b, wanted))
        own_team = next((team for team in teams if self.rank in team), ())
        largest = max((differing.get(home, 0.0) for home in own_team), default=0.0)
        verdict = self._verdict(errors, SMALLEST_CAUSE * min(largest, 1), exact_forward)
        (verdicts,) = self.comparison.gather(verdict)
        for team in teams:
            found = {home for home in team if verdicts[home] != CLEAR}
            origins |= found if any(verdicts[home] == CERTAIN for home in team) else team
        is_complete = a.is_detailed and b.is_detailed and not self.is_compiled
        if is_complete and self.comparison.pairs_experts(a, b):
            return origins
        return self._with_untraced_peers(origins)

    def _errors(
        self, a: Outcome, b: Outcome, first: Sequence[Entry], second: Sequence[Entry]
    ) -> Iterator[tuple[Label, float, float]]:
        """Yields, in order, each tensor's label, its difference, and that of its sum."""
        floors, others = self.comparison.floors(a, b), dict(_numbered(second))
        for key, entry in _numbered(first):
            label, norm, total, _ = entry
            if (other := others.get(key)) and self.comparison.is_comparable(label, a, b):
                floor = floors.get(label.kind, 0.0)
                scale, gap = max(norm, other.norm, floor), abs(total - other.total)
                in_sum = gap / scale if scale and math.isfinite(gap) else 0.0
                yield label, self.comparison.difference(entry, other, floor), in_sum

    def _verdict(
        self, errors: Iterator[tuple[Label, float, float]], smallest: float, exact_forward: bool
    ) -> int:
        """Returns `CLEAR`, `DOUBTFUL` or `CERTAIN`."""
        tolerance, received, verdict = self.comparison.tolerance, 0.0, CLEAR
        for label, difference, in_sum in errors:
            error = max(difference, in_sum)
            limit = tolerance.forward if label.is_forward else tolerance.backward
            is_certain = difference > limit or (exact_forward and label.is_forward and error > 0)
            if label.is_received and is_certain:
                break
            if label.is_received:
                received = max(received, error)
            elif error > MAX_GROWTH * received and is_certain:
                return CERTAIN
            elif error > max(MAX_GROWTH * received, smallest):
                verdict = DOUBTFUL
        return verdict

    def _with_untraced_peers(self, homes: set[int]) -> set[int]:
        """Adds the ranks of the same TP, CP and EP groups, from which an error may have come."""
        layout = self.comparison.layout
        keys = [(at.pp, at.dp // layout.ep) for at in map(layout.position, range(layout.gpus))]
        chosen = {keys[home] for home in homes}
        return {home for home, key in enumerate(keys) if key in chosen}

    def _ranks(self, outcome: Outcome, homes: Collection[int]) -> set[int]:
        at_home = home_ranks(self.comparison.layout, outcome.shift)
        return {rank for rank, home in enumerate(at_home) if home in homes}

    def _contributors(self, a: Outcome, b: Outcome) -> set[int]:
        """Returns the ranks that add to the reduced gradients that differ, which may be all."""
        layout = self.comparison.layout
        stages = {layout.position(rank).pp for rank in self.comparison.differing_shares(a, b)}
        if stages & (ends := {0, layout.pp - 1}):  # They sum the gradient of a tied embedding.
            stages |= ends
        return {rank for rank in range(layout.gpus) if layout.position(rank).pp in stages}


def _numbered(entries: Sequence[Entry]) -> Iterator[tuple[tuple[Label, int], Entry]]:
    """Yields each entry with a key that is the same in every trace of the same work."""
    seen: Counter[Label] = Counter()
    for entry in entries:
        seen[entry.label] += 1
        yield (entry.label, seen[entry.label]), entry


def _largest_norm(outcome: Outcome) -> float:
    norms = (entry.norm for entry in outcome.summary.values())
    return max((math.inf if math.isnan(norm) else norm for norm in norms), default=0.0)
