"""This module computes one step again and again, until two computations in a row agree."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from orchestrator.engine.guards.compare import Comparison, Entry, Outcome, home_ranks, summarise
from orchestrator.engine.guards.exchange import send_home
from orchestrator.engine.guards.suspects import SuspectFinder
from orchestrator.engine.guards.trace import Trace
from strategies.grid import ParallelDims

MAX_COMPUTATIONS = 5  # No new replay starts once a step has been computed this many times.


class Computation(NamedTuple):
    """This is the result of a step's forward and backward passes, before the update."""

    shift: int  # Replica r computed the rows of replica r + shift.
    losses: dict[str, float]
    norm: float
    divisor: float  # The gradients must still be divided by this number.
    has_overflowed: bool  # If true, fp16's loss scale was too high for this step.
    flags: dict[str, list[float]]  # These have every rank's value, and so do the measures.
    measures: dict[str, list[float]]
    trace: Trace | None


class Replay:
    """This class replays one step. All ranks must make the same calls, and get the same results.

    The last computation has no shift, so the gradients are bit for bit those of an ordinary step.
    """

    def __init__(
        self,
        grid: ParallelDims,
        comparison: Comparison,
        compute: Callable[[int], Computation],
        choose_shift: Callable[[], int],
        *,
        is_compiled: bool,
    ) -> None:
        self._grid, self._comparison, self._compute = grid, comparison, compute
        self._choose_shift, self.shift = choose_shift, choose_shift()
        self._finder = SuspectFinder(grid.rank, comparison, self._fetch_trace, is_compiled)
        self.computations: list[Computation] = []
        self.outcomes: list[Outcome] = []
        self._entries: dict[int, list[Entry]] = {}  # This rank's traces, by the id of the outcome.

    def add(self, computation: Computation) -> Outcome:
        assert computation.trace
        shift, entries = computation.shift, computation.trace.read()
        shares = [math.sqrt(square) for square in computation.measures["squared_norm"]]
        summary = send_home(summarise(entries), shift, self._grid, self._comparison.gather)
        is_detailed = computation.trace.is_detailed
        outcome = Outcome(shift, summary, shares, is_detailed, computation.has_overflowed)
        self.computations.append(computation)
        self.outcomes.append(outcome)
        self._entries[id(outcome)] = entries
        return outcome

    def reach_agreement(self) -> bool:
        """Returns True once two computations in a row agree, and False if none do."""
        while len(self.outcomes) < MAX_COMPUTATIONS:
            if self.shift or not self.outcomes:
                self.add(self._compute(self.shift))
            if self.shift and not self._choose_shift():  # Only a computation shows some reasons.
                self.shift = 0
                del self.outcomes[-1], self.computations[-1]
                continue
            self.add(self._compute(0))
            if self._comparison.agree(*self.outcomes[-2:]):
                return True
        return False

    def suspects_after_agreement(self) -> set[int]:
        """Returns the suspects of the earlier computations. With none, all of them were right."""
        *earlier, shifted, last = self.outcomes
        is_exact, suspects = self._comparison.has_exact_forward(shifted, last), set()
        for outcome in earlier:
            right = shifted if outcome.shift else last
            if not self._comparison.agree(outcome, right):
                suspects |= self._finder.of_wrong_outcome(outcome, right, exact_forward=is_exact)
        return suspects

    def suspects_without_agreement(self) -> set[int]:
        """With three replicas or more, it computes the step once more, to get a majority."""
        shifted, last = self.outcomes[-2:]
        shift = 2 * self.shift % self._grid.layout.dp
        third = self.add(self._compute(shift)) if shift else None
        return self._finder.of_disagreement(last, shifted, third)

    def differs_everywhere(self) -> bool:
        """Returns whether every replica gave two finite but different results for the same rows."""
        earlier, last = [outcome for outcome in self.outcomes if not outcome.shift][-2:]
        differing = self._comparison.differing_work(earlier, last)
        all_teams = self._finder.teams(range(self._grid.layout.gpus))
        return self._finder.teams(differing) == all_teams and math.inf not in differing.values()

    def _fetch_trace(self, outcome: Outcome, homes: Collection[int]) -> list[Entry]:
        is_wanted = home_ranks(self._grid.layout, outcome.shift)[self._grid.rank] in homes
        entries = self._entries[id(outcome)] if is_wanted else []
        return send_home(entries, outcome.shift, self._grid, self._comparison.gather)
