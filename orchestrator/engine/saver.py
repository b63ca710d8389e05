"""Writing a rank's part of a checkpoint, while training goes on if there is memory for a copy."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from orchestrator.engine.job import Saved, TrainingError
from orchestrator.engine.trainer import Trainer
from orchestrator.state import checkpoint
from orchestrator.state.boxes import Box


class Saver:
    """One checkpoint at a time. Use it in a `with` block, which leaves no thread writing.

    All ranks make the same calls. Rank 0 seals a draft once all have written, and reports it.
    """

    def __init__(self, trainer: Trainer, report: Callable[[Saved], None]) -> None:
        self._trainer, self._grid, self._report = trainer, trainer.grid, report
        self._thread = ThreadPoolExecutor(1)
        self._copies: list[tuple[Box, Box]] = []
        self._work: Future[None] | None = None
        self._unsealed: Saved | None = None
        self._closed = False

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._thread.shutdown()

    def begin(self, draft: Path, *, in_background: bool) -> None:
        self.finish()
        self._unsealed = Saved(draft, self._trainer.progress)
        boxes = self._copied() if in_background else self._trainer.boxes(once=True)
        wanted = takewhile(lambda _: not self._closed, boxes)
        self._submit(checkpoint.write_boxes, draft, self._grid.rank, wanted)
        if not in_background:
            self.finish()

    def is_writing(self) -> bool:
        if self._work and self._work.done():
            self._wait()  # for its error, if it has one
        return bool(self._work)

    def all_have_written(self) -> None:
        saved, self._unsealed = self._unsealed, None
        if saved and self._grid.rank == 0:
            self._submit(self._seal, saved.draft, saved)

    def finish(self) -> None:
        self._wait()
        if self._unsealed:
            self._trainer.wait_for_all()
            self.all_have_written()
            self._wait()

    def _seal(self, draft: Path, saved: Saved) -> None:
        checkpoint.seal(draft, self._grid.layout.gpus)
        self._report(saved)

    def _submit(self, work: Callable[..., None], draft: Path, *args: Any) -> None:
        self._work = self._thread.submit(_plainly(draft)(work), draft, *args)

    def _wait(self) -> None:
        work, self._work = self._work, None
        if work:
            work.result()

    def _copied(self) -> Iterator[Box]:
        """So that the next step cannot change what is being written. The memory is used again."""
        self._copies = self._copies or [
            (box, replace(box, data=torch.empty_like(box.data, device="cpu")))
            for box in self._trainer.boxes(once=True)
        ]
        for box, copy in self._copies:
            copy.data.copy_(box.data)
        return (copy for _, copy in self._copies)


@contextmanager
def _plainly(draft: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"Cannot write a checkpoint to {draft.parent}: {error.strerror}. "
            "The earlier ones are intact. Make room, and resume."
        ) from None
