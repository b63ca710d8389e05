"""Which plan to run next, and getting warm workers for it."""

import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import lru_cache

from orchestrator.cluster.crew import Crew
from orchestrator.cluster.inventory import ask_autoscaler
from orchestrator.cluster.orders import Failure
from orchestrator.cluster.scout import Scout
from orchestrator.config.schema import Config
from orchestrator.control import policy
from orchestrator.control.history import History
from orchestrator.control.stop import Stop
from orchestrator.planner.choose import ClusterTooSmall
from orchestrator.planner.hardware import Node
from orchestrator.planner.plan import Plan
from orchestrator.planner.shape import Workload
from orchestrator.record.display import Display
from orchestrator.record.result import RunFailed
from strategies import Layout, UserError

POLL_SECONDS = 0.1
LOOK_SECONDS = 0.5
"""Between two looks at the cluster during training."""
SPARE_SECONDS = 60
"""For which a warm worker that no plan wants is kept, before its GPU is left to other jobs."""
SETTLE_SECONDS = 5
"""After this time, the inventory shows the GPUs of workers that were ended as free."""
QUEUE_SECONDS = 30
"""For which a run waits for GPUs that other jobs hold, before it asks for new ones beside them."""


class Staffing:
    def __init__(
        self,
        config: Config,
        work: Workload,
        crew: Crew,
        scout: Scout,
        history: History,
        failed: Callable[[Failure], None],
    ) -> None:
        """`failed` is told of each worker that could not be started."""
        self.work = work
        self.first: Layout | None = None
        self._config, self._crew, self._scout, self._history = config, crew, scout, history
        self._failed = failed
        self._planned = lru_cache(maxsize=4)(self._replan)
        self._refused: set[str] = set()
        self._target: Plan | None = None
        self._instead_of_waiting: RunFailed | None = None
        self._changed_at = time.monotonic()
        self._needed, self._asked_for, self._looked_at = 0, 0, -LOOK_SECONDS

    def next_plan(self, stop: Stop, display: Display, save: Callable[[], None]) -> Plan | None:
        """One whose workers are warm. None if the run is asked to stop first."""
        self._changed_at, waiting_since, said = time.monotonic(), None, ""
        while not stop.signal and not (said and stop.wanted):
            self._review(POLL_SECONDS if self._target else 0)
            if self._target and self._crew.can_run(self._target.nodes):
                plan, self._target, self._instead_of_waiting = self._target, None, None
                return plan
            if self.first and isinstance(at_once := self._plan_on(self._nodes(warm=True)), Plan):
                self._target = self._instead_of_waiting = None
                return at_once
            found = self._target or self._plan_on(self._nodes())
            if isinstance(found, Plan):
                self._hire(found)
                waiting_since = None
                continue
            if waiting_since is None:
                waiting_since = time.monotonic()
                save()
                # It holds all the GPUs of a plan or none, so two runs cannot wait for each other.
                self._crew.dismiss(self._crew.hands)
            waited = time.monotonic() - waiting_since
            self._ask_for(found.gpus, self._scout.stock.taken if waited >= QUEUE_SECONDS else 0)
            self._give_up_if_due(found, waited)
            if str(found) != said:
                display.say(said := str(found), "Waiting")
            time.sleep(POLL_SECONDS)
        return None

    def wants_a_pause(self, current: Plan, *, may_grow: bool) -> bool:
        """For a growth whose workers are warm, or to get off a node that is being drained."""
        if time.monotonic() - self._looked_at < LOOK_SECONDS:
            return False
        self._looked_at = time.monotonic()
        self._review(0)
        draining = self._scout.draining
        if any(node.id in draining for node in current.nodes):
            self._target = None
            return True
        if self._target:
            more = Counter(n.id for n in self._target.nodes) - Counter(n.id for n in current.nodes)
            self._history.grew(more, time.monotonic())
            return self._crew.can_run(self._target.nodes)
        if may_grow and time.monotonic() >= self._history.grows_from:
            found = self._plan_on(self._nodes())
            if isinstance(found, Plan) and policy.is_worth_a_resize(found, current):
                self._hire(found)
            elif time.monotonic() - self._changed_at > SPARE_SECONDS:
                self._crew.dismiss(set(self._crew.hands) - set(self._crew.pick(current.nodes)))
        return False

    def forget_target(self) -> None:
        self._target = None

    def release(self, nodes: Collection[str]) -> None:
        """The holders there, and the workers too on a node that is being drained."""
        wanted = {node.id for node in self._target.nodes} if self._target else set()
        self._crew.holders.dismiss(set(nodes) - wanted)
        self._crew.give_up(set(nodes) & self._scout.draining)

    def problem(self) -> ClusterTooSmall | None:
        """What stands in the way of any plan now."""
        found = self._plan_on(self._nodes())
        return None if isinstance(found, Plan) else found

    def fail_instead_of_waiting(self, error: RunFailed) -> None:
        """Has the next `next_plan` raise this error if the GPUs that are there allow no plan."""
        self._instead_of_waiting = error

    def keepers(self, plan: Plan) -> list[str]:
        """The nodes that hold a plan's snapshots: its own and, if it has only one, another."""
        own = list(dict.fromkeys(node.id for node in plan.nodes))
        return own if own[1:] else own + [n.id for n in self._nodes() if n.id != own[0]][:1]

    def _hire(self, plan: Plan) -> None:
        self._target = plan
        self._crew.hire(plan.nodes, plan.layout)
        if plan.has_host_room:
            self._crew.holders.ensure(self.keepers(plan))
        self._ask_for(1)

    def _review(self, wait_seconds: float) -> None:
        failures = self._crew.review(wait_seconds)
        for node in self._scout.heard_from():
            self._history.came_back(node)
        for node, reason in self._scout.stock.refused.items():
            if node not in self._refused:
                self._refused.add(node)
                failures.append(Failure("bad_request", reason, frozenset({node})))
        there = {node.id for node in self._nodes()} if self._target else set()
        if failures or (self._target and any(n.id not in there for n in self._target.nodes)):
            self._target = None
        if failures and not self.first:
            self._crew.dismiss(self._crew.hands)  # all or none
        for failure in {failure.nodes: failure for failure in failures}.values():
            self._failed(failure)

    def _nodes(self, *, warm: bool = False) -> list[Node]:
        stock, counts = self._scout.stock, self._crew.count(warm=warm)
        # The stock counts a quarantined GPU, whether it is free or a placeholder holds it.
        bad = self._history.quarantined_gpus
        nodes = [
            replace(node, gpus=max(0 if warm else node.gpus - bad[node.id], counts[node.id]))
            for node in stock.nodes
            if node.id not in self._scout.draining
        ]
        return self._history.usable(nodes, time.monotonic())

    def _plan_on(self, nodes: list[Node]) -> Plan | ClusterTooSmall:
        return self._planned(self.work, tuple(nodes), self.first)

    def _replan(
        self, work: Workload, nodes: tuple[Node, ...], first: Layout | None
    ) -> Plan | ClusterTooSmall:
        try:
            return policy.replan(work, nodes, self._config.strategy, self._config.elastic, first)
        except ClusterTooSmall as problem:
            return problem

    def _ask_for(self, least: int, taken: int = 0) -> None:
        """The request is for the whole cluster, so taken and quarantined GPUs come on top."""
        elastic = self._config.elastic
        self._needed = elastic.max_gpus or max(least, elastic.min_gpus or 1, self._needed)
        bad = sum(self._history.quarantined_gpus[node.id] for node in self._scout.stock.nodes)
        if (wanted := self._needed + taken + bad) != self._asked_for:
            ask_autoscaler(wanted)
            self._asked_for = wanted

    def _give_up_if_due(self, problem: ClusterTooSmall, waited: float) -> None:
        config, patience = self._config, self._config.elastic.wait_timeout_s
        if not self.first and policy.is_hopeless(config.strategy, self._scout.stock.largest_node):
            raise problem
        if self._instead_of_waiting and waited >= SETTLE_SECONDS:
            raise self._instead_of_waiting
        if patience is not None and waited >= patience:
            raise (RunFailed if self.first else UserError)(
                f"{problem} The run waited for elastic.wait_timeout_s={patience:g}."
            )
