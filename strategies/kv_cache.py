"""This module keeps the keys and values of earlier tokens, so that decoding computes each once.

The cache is inside the attention function, and not one of `transformers`. There it holds only this
rank's layers and heads, so it needs no code for any kind of parallelism.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from strategies import IGNORE_INDEX
from strategies.batch import MicroBatch


class KVCache:
    """A cache serves a fixed number of rows. Each row has fewer than `capacity` tokens."""

    def __init__(self, rows: int, capacity: int) -> None:
        self.capacity, self._lengths = capacity, [0] * rows
        self._stored: list[list[Tensor]] = []  # Each call of attention has [keys, values].
        self._calls = 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for pair in self._stored for tensor in pair)

    def next_batch(self, rows: Sequence[Sequence[int]], width: int, multiple: int) -> MicroBatch:
        """Returns a micro-batch with the next `width` tokens of each row that are not yet cached.

        A row's last token is its only target. The length is rounded up to a multiple of `multiple`.
        """
        starts, parts = torch.tensor(self._lengths)[:, None], []
        for number, row in enumerate(rows):
            ids = row[self._lengths[number] :][:width]
            self._lengths[number] += len(ids)
            labels = [IGNORE_INDEX] * max(len(ids), 1)
            if ids and self._lengths[number] == len(row):
                labels[-1] = 0
            parts.append((ids or [0], range(len(labels)), labels))
        batch = MicroBatch.padded(parts, multiple, width + multiple, min_length=1)
        # Padding is cached after a row's tokens, where no token sees it before it is overwritten.
        positions = (batch.documents.positions + starts).clamp(max=self.capacity - 1)
        documents = replace(batch.documents, positions=positions, packed=True)
        self._calls = 0
        return replace(batch, documents=replace(documents, seq_len=self.capacity, cache=self))

    def update(
        self, key: Tensor, value: Tensor, positions: Tensor, window: int | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Stores the keys and values of one call of attention: [rows, heads, tokens, width].

        Returns those of all positions, and the mask for them: [rows, 1, tokens, capacity].
        """
        if self._calls == len(self._stored):
            self._stored.append(
                [t.new_zeros(*t.shape[:2], self.capacity, t.shape[3]) for t in (key, value)]
            )
        keys, values = self._stored[self._calls]
        self._calls += 1
        slots = positions[:, None, :, None]
        keys.scatter_(2, slots.expand_as(key), key)
        values.scatter_(2, slots.expand_as(value), value)
        distance = slots - torch.arange(self.capacity, device=positions.device)
        return keys, values, (distance >= 0) & (distance < (window or self.capacity))
