"""This module is what a snapshot store does when its lease expires: it joins the workers' save."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from orchestrator.cluster.lease import Expiry, LeaseTerms
from orchestrator.protocol.unlogged import lines_of_metrics
from orchestrator.state.drafts import Seal
from orchestrator.state.joint_save import STORE, JointSave
from orchestrator.state.save_board import SaveBoard
from orchestrator.state.snapshot_index import SnapshotChunk, SnapshotManifest

if TYPE_CHECKING:  # This imports torch.
    from orchestrator.state.shards import TensorShard


@dataclass(frozen=True)
class OrphanedStore:
    """Its two fields are the store's methods of the same names."""

    chunks: Callable[[], list[SnapshotChunk]]
    read: Callable[[list[tuple[str, int, Any]]], list[Any]]

    def keep_checkpoints(self, terms: LeaseTerms) -> None:
        """A store writes no checkpoint before its lease expires."""

    def save(self, terms: LeaseTerms, expiry: Expiry) -> None:
        if not (checkpoint_dir := terms.checkpoint_dir) or not self.chunks():
            return
        with SaveBoard(checkpoint_dir, terms.first_epoch, STORE) as board:
            chunks = self.chunks()
            recent = max(
                (chunk.recent for chunk in chunks),
                key=lambda steps: steps[-1]["step"] if steps else 0,
            )
            seal = Seal(terms.epoch, reason=expiry.reason, lines=lines_of_metrics(recent))
            JointSave(checkpoint_dir, board, seal, chunks, self._shards).run()

    def _shards(self, manifest: SnapshotManifest) -> Iterator["TensorShard"]:
        from orchestrator.state.snapshot import Snapshot  # This imports torch.

        def fetch(wanted: Sequence[Any]) -> list[Any]:
            return self.read([(at.chunk, at.shard_index, slices) for at, slices in wanted])

        return Snapshot(manifest, fetch).shards()
