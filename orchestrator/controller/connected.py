"""This module finds the heaviest set of nodes with no cut link between any two of them.

That is a maximum weight independent set of the graph of cut links, which is NP-hard in general.
Real faults give simple graphs. All nodes behind one switch have the same cut links and count as
one vertex, and faults that share no node are solved separately.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

Graph = Mapping[str, frozenset[str]]
"""This maps each node to the nodes from which it is cut off. It is symmetric."""
MAX_EXACT_VERTICES = 20
"""A larger component of the graph is reduced greedily, until its pieces have this size."""


def symmetric(unreachable: Mapping[str, frozenset[str]]) -> Graph:
    """Counts a link as cut if either of its ends cannot reach the other."""
    graph = {node: set(peers) for node, peers in unreachable.items()}
    for node, peers in unreachable.items():
        for peer in peers:
            graph[peer].add(node)
    return {node: frozenset(peers) for node, peers in graph.items()}


def heaviest_part(cuts: Graph, weights: Mapping[str, int]) -> frozenset[str]:
    """Returns nodes that all reach each other. No other node reaches all of them."""
    alike = defaultdict(list)
    for node in sorted(cuts):
        alike[cuts[node]].append(node)
    members = {nodes[0]: nodes for nodes in alike.values()}
    vertices = frozenset(members)
    graph = {vertex: cuts[vertex] & vertices for vertex in members}
    search = _Search(graph, {v: sum(weights[node] for node in members[v]) for v in members})
    return frozenset(node for vertex in search.choose(vertices) for node in members[vertex])


class _Search:
    def __init__(self, graph: Graph, weights: Mapping[str, int]) -> None:
        self._graph, self._weights = graph, weights

    def choose(self, vertices: frozenset[str]) -> set[str]:
        chosen, pending = set[str](), list(self._components(vertices))
        while pending:
            if len(component := pending.pop()) <= MAX_EXACT_VERTICES:
                chosen |= self._exact(component)
            else:
                chosen.add(vertex := self._cheapest(component))
                pending += self._components(component - self._graph[vertex] - {vertex})
        return chosen

    def _exact(self, component: frozenset[str]) -> frozenset[str]:
        """Tries both with and without the vertex that has the most cut links."""
        if len(component) <= 1:
            return component
        vertex = max(sorted(component), key=lambda one: len(self._graph[one] & component))
        others = component - {vertex}
        with_it = frozenset({vertex, *self.choose(others - self._graph[vertex])})
        return max(with_it, frozenset(self.choose(others)), key=self._weight)

    def _cheapest(self, component: frozenset[str]) -> str:
        """Returns the vertex that excludes the least weight, in proportion to its own."""

        def cost(vertex: str) -> tuple[float, int, str]:
            weight = self._weights[vertex]
            return self._weight(self._graph[vertex] & component) / weight, -weight, vertex

        return min(component, key=cost)

    def _weight(self, vertices: frozenset[str]) -> int:
        return sum(self._weights[vertex] for vertex in vertices)

    def _components(self, vertices: frozenset[str]) -> Iterator[frozenset[str]]:
        unseen = set(vertices)
        while unseen:
            component = [unseen.pop()]
            for vertex in component:
                component += (neighbours := self._graph[vertex] & unseen)
                unseen -= neighbours
            yield frozenset(component)
