"""Reads a trace of spot nodes, whose lines are `milliseconds,add or remove,node`."""

import csv
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple


class Change(NamedTuple):
    seconds: float
    nodes: int
    """This is the number of nodes after the change."""


def read_trace(path: Path) -> list[Change]:
    changes, nodes = [], 0
    with path.open(newline="", encoding="utf-8-sig") as file:
        for version, lines in groupby(filter(None, csv.reader(file)), key=lambda line: line[0]):
            nodes += sum({"add": 1, "remove": -1}[line[1]] for line in lines)
            changes.append(Change(int(version) / 1000, nodes))
    return changes


def losses(changes: list[Change]) -> list[Change]:
    return [new for old, new in pairwise(changes) if new.nodes < old.nodes]


def scaled_down(changes: list[Change], most_nodes: int, faults: int) -> list[Change]:
    """Returns the start of the trace, with `faults` node losses in `minutes` minutes.

    One more loss is included, which only marks the end.
    """
    share, small = most_nodes / max(change.nodes for change in changes), list[Change]()
    for seconds, nodes in changes:
        if not small or small[-1].nodes != max(round(nodes * share), 1):
            small.append(Change(seconds, max(round(nodes * share), 1)))
    end = losses(small)[faults].seconds
    return [Change(at * 60 * faults / end, nodes) for at, nodes in small if at <= end]
