"""This module decides which nodes a run leaves out while links between nodes are cut."""

from collections.abc import Collection
from dataclasses import replace
from itertools import islice

from orchestrator.common.format import pluralize
from orchestrator.controller.actions import Notify
from orchestrator.controller.connected import heaviest_part, symmetric
from orchestrator.controller.events import LinksProbed
from orchestrator.controller.state import ControllerState
from orchestrator.controller.transition import Transition
from orchestrator.protocol.worker import Failure

MAX_NAMED, MAX_LOGGED_LINKS = 3, 100
CRITERION_BITS = 64  # The sum of a criterion over all nodes fits in this many bits.
CUT = Failure("network", "Some ranks cannot reach each other, although their nodes answer.")


def may_be_a_cut(failure: Failure) -> bool:
    """Returns whether a cut link could be the cause. A dead process or a lost node is not that."""
    return failure.cause in ("hang", "network") and not failure.nodes_lost


def cuts_plan(state: ControllerState, probe: LinksProbed) -> bool:
    """Returns whether a link between two nodes of the latest plan is cut."""
    nodes = state.plan.nodes if state.plan else frozenset()
    return any(probe.unreachable[node] & nodes for node in nodes & probe.unreachable.keys())


def explain(state: ControllerState, failure: Failure, probe: LinksProbed) -> Failure:
    """Blames the network for a hang, if the probe has found a cut link inside the plan.

    The failure counts against the nodes that are left out, so that the run backs off from a link
    that keeps failing as it does from such a node.
    """
    if not (state.plan and may_be_a_cut(failure) and cuts_plan(state, probe)):
        return failure
    left_out = (state.plan.nodes & probe.unreachable.keys()) - _choose_part(state, probe)
    return replace(failure, cause=CUT.cause, detail=CUT.detail, nodes=left_out)


def on_probe(run: Transition, probe: LinksProbed) -> None:
    state, health, answered = run.state, run.state.health, frozenset(probe.unreachable)
    part, before = _choose_part(state, probe), health.cut_off
    silent = probe.nodes.keys() - answered  # Nothing new is known about these.
    health.cut_off = (answered - part) | (before & silent)

    if returned := before & part:
        message = f"The run can reach {_names(probe, returned)} again, and may grow."
        run.do(Notify(message, "Network", "reconnected", {"nodes": sorted(returned)}))
    # Until the first plan, a message is shown but cannot be logged. So it is repeated once then.
    if (health.cut_off - (health.logged_cut_off if state.plan else before)) & answered:
        run.do(_describe(probe, part, health.cut_off))
    if state.plan:
        health.logged_cut_off = health.cut_off
    if health.cut_off - before and state.phase == "planning" and state.snapshot_step is not None:
        state.phase = "recovering"  # The snapshot may be on the nodes that are now left out.


def _choose_part(state: ControllerState, probe: LinksProbed) -> frozenset[str]:
    """Returns the nodes to keep. A criterion matters only if the earlier ones are equal."""
    plan, max_gpus = state.plan, state.elastic.max_gpus
    in_plan = plan.nodes if plan else frozenset()
    is_full = bool(plan and max_gpus and plan.layout.gpus >= max_gpus)
    stays = is_full and state.is_generation_running and not cuts_plan(state, probe)

    def weight(node: str) -> int:
        criteria = (
            stays and node in in_plan,  # A larger part would be of no use.
            probe.nodes[node].gpus,
            probe.state_held.get(node, 0),
            node not in state.health.cut_off,  # The run does not move between equal parts.
            node in in_plan,
        )
        return sum(value << CRITERION_BITS * n for n, value in enumerate(reversed(criteria)))

    cuts = symmetric(probe.unreachable)
    return heaviest_part(cuts, {node: weight(node) for node in cuts})


def _describe(probe: LinksProbed, part: frozenset[str], left_out: frozenset[str]) -> Notify:
    nodes, unreachable, cuts = probe.nodes, probe.unreachable, symmetric(probe.unreachable)
    directed = ([a, b] for a in sorted(unreachable) for b in sorted(unreachable[a]))
    pairs = ((a, b) for a in sorted(cuts) for b in sorted(cuts[a]) if a < b)
    sentences = []
    for one, other in islice(pairs, MAX_NAMED):
        if other in unreachable[one] and one in unreachable[other]:
            sentences.append(f"The {nodes[one]} and the {nodes[other]} cannot reach each other.")
        else:
            source, target = (one, other) if other in unreachable[one] else (other, one)
            problem = f"The {nodes[source]} cannot connect to the {nodes[target]}"
            sentences.append(f"{problem}, although the other direction works.")
    if (links := sum(map(len, cuts.values())) // 2) > MAX_NAMED:
        sentences.append(f"In all, {links:,} links are cut.")
    gpus = pluralize(sum(nodes[node].gpus for node in part), "GPU")
    sentences.append(
        f"The run goes on with the largest connected part, {pluralize(len(part), 'node')} with "
        f"{gpus}. It leaves out {_names(probe, left_out)} until the network is repaired."
    )
    fields = {"nodes": sorted(left_out), "links": list(islice(directed, MAX_LOGGED_LINKS))}
    return Notify(" ".join(sentences), "Network", "partition", fields)


def _names(probe: LinksProbed, nodes: Collection[str]) -> str:
    named = " and ".join(f"the {probe.nodes[node]}" for node in sorted(nodes)[:MAX_NAMED])
    return named + (f" and {len(nodes) - MAX_NAMED} more" if len(nodes) > MAX_NAMED else "")
