"""Writing a rank's part of a checkpoint, while training goes on if there is memory for a copy."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import torch

from orchestrator.engine.job import Saved, TrainingError
from orchestrator.engine.trainer import Trainer
from orchestrator.state import checkpoint
from orchestrator.state.boxes import Box


class Saver:
    """One checkpoint at a time. Use it in a `with` block, which leaves no thread writing."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._grid = trainer, trainer.grid
        self._thread = ThreadPoolExecutor(1)
        self._copies: list[Box] = []
        self._writing: Future[None] = Future()
        self._closed = False
        self.pending: Saved | None = None
        """Begun, and not yet sealed."""

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._thread.shutdown()

    def begin(self, draft: Path, *, in_background: bool) -> None:
        self.pending = Saved(draft, self._trainer.progress)
        boxes = iter(self._copied()) if in_background else self._trainer.boxes(once=True)
        wanted = takewhile(lambda _: not self._closed, boxes)
        self._writing = self._thread.submit(checkpoint.write_boxes, draft, self._grid.rank, wanted)
        if not in_background:
            self._wait()

    def is_writing(self) -> bool:
        if self.pending and self._writing.done():
            self._wait()  # for its error, if it has one
        return bool(self.pending) and not self._writing.done()

    def finish(self) -> Saved:
        """All ranks call this together."""
        self._wait()
        self._trainer.wait_for_all()
        saved, self.pending = self.pending, None
        assert saved
        if self._grid.rank == 0:
            with _plainly(saved.draft):
                checkpoint.seal(saved.draft, self._grid.layout.gpus)
        return saved

    def _wait(self) -> None:
        assert self.pending
        with _plainly(self.pending.draft):
            self._writing.result()

    def _copied(self) -> list[Box]:
        """So that the next step cannot change what is being written. The memory is used again."""
        for number, box in enumerate(self._trainer.boxes(once=True)):
            if number == len(self._copies):
                self._copies.append(replace(box, data=torch.empty_like(box.data, device="cpu")))
            self._copies[number].data.copy_(box.data)
        return self._copies


@contextmanager
def _plainly(draft: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"Cannot write a checkpoint to {draft.parent}: {error.strerror}. "
            "The earlier ones are intact. Make room, and resume."
        ) from None
