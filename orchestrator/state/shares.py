"""Divides state evenly between the ranks that hold copies of it, so that each saves a share."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from orchestrator.state import snapshot
from orchestrator.state.boxes import Box
from strategies.grid import Grid
from strategies.weights import Piece


def assign_shares(held: Iterable[tuple[Piece, Box]], grid: Grid) -> list[tuple[Box, bool]]:
    """Cuts this rank's boxes, and says of each part whether this rank saves it.

    Ranks that hold the same boxes make the same cuts without talking to each other. So any two
    parts in a layout are equal or disjoint, and exactly one rank saves each.
    """
    by_axes: dict[frozenset[str], list[tuple[Piece, Box]]] = defaultdict(list)
    for piece, box in held:
        by_axes[piece.copies].append((piece, box))
    parts: list[tuple[Box, bool]] = []
    for pairs in by_axes.values():
        index, count = pairs[0][0].copy_index(grid)
        # The first and the last stage may list their tied weights in different orders.
        boxes = sorted((box for _, box in pairs), key=lambda box: box.name.partition(".")[2])
        for box, owner in split_evenly(boxes, count):
            parts += [(part, owner == index) for part in box.in_parts(snapshot.BATCH_BYTES)]
    return parts


def split_evenly(boxes: Sequence[Box], count: int) -> Iterator[tuple[Box, int]]:
    """Lays the boxes end to end and cuts them into `count` shares, equal to within a row.

    Yields each part with the index of its share. DCP's planner assigns whole tensors, which one
    large embedding unbalances. This cuts at most `count - 1` tensors, so the metadata stays small.
    """
    total, position = max(sum(box.data.nbytes for box in boxes), 1), 0
    for box in boxes:
        if box.data.ndim and box.data.nbytes:
            row, rows, row_bytes = 0, len(box.data), box.data[0].nbytes
            while row < rows:
                share = (position + row * row_bytes) * count // total
                share_end = -(-(share + 1) * total // count)
                stop = min(-(-(share_end - position) // row_bytes), rows)
                yield box.rows(row, stop), share
                row = stop
        else:
            yield box, min(position * count // total, count - 1)
        position += box.data.nbytes
