"""This module finds an intact token cache, or builds one on this machine or on the cluster."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from orchestrator.config.schema import Config
from orchestrator.data.sequences import PackedDataset
from orchestrator.data.tokens.blocks import DamagedCache
from orchestrator.data.tokens.cache import TokenCacheSpec
from orchestrator.data.tokens.cache_files import CacheFiles, read_metadata
from orchestrator.data.tokens.partial import has_progress
from orchestrator.data.tokens.pool import EncodeBatches, ProcessDied
from orchestrator.record.display import Display, short
from orchestrator.record.result import RunFailed
from strategies import UserError

DEFAULT_CACHE_ROOT = Path("runs/tokens")  # `prepare` writes here by default. Every run looks here.
USE_CLUSTER_FROM_BYTES = 2**30
VERIFY_UP_TO_BYTES = 256 * 2**20  # A larger cache is verified block by block, as it is read.
CONVERT_UP_TO_BYTES = 4 * 2**20  # An old cache of this much data is built again, with checksums.
SAMPLED_ROWS = 64  # The driver reads this many rows, to describe the data to the planner.
OTHER_TOKENS = (
    "The data and the tokenizer's files are unchanged, but they no longer give the tokens that the "
    "run began with. Put a good copy of {folder} back, or install the versions of transformers and "
    "tokenizers that the run began with, remove that folder and resume."
)


@dataclass(frozen=True)
class CacheFinder:
    config: Config
    display: Display
    verifies_all: bool = False  # If true, even a large cache is read in full.
    is_connected: bool = False  # This is true if the driver is connected to Ray already.
    check_stop: Callable[[], None] = lambda: None  # Long work calls this often. It may raise.

    def get(self, spec: TokenCacheSpec) -> Path:
        roots = dict.fromkeys((spec.root, DEFAULT_CACHE_ROOT.resolve()))
        folders = [root / spec.folder.name for root in roots]
        found = self.first_intact(folders, spec)
        if spec.version > 2:
            return found or self._build(spec, folders)
        old_folders = [root / spec.name() for root in roots]
        old = self.first_intact(old_folders, spec)
        if old and not found and spec.size > CONVERT_UP_TO_BYTES:
            return old
        try:
            found = found or self._build(spec, folders)
        except UserError:
            if not old:
                raise
            return old
        # Damage does not change the number of tokens, but another release of a library may.
        for folder in [old] if old else old_folders:
            if _token_count(folder, is_intact=bool(old)) not in (None, _token_count(found)):
                if not old:
                    raise UserError(OTHER_TOKENS.format(folder=folder))
                return old
        return found

    def first_intact(self, folders: list[Path], spec: TokenCacheSpec) -> Path | None:
        for folder in filter(Path.is_dir, folders):
            try:
                self.check(folder, for_eval=spec.eval_only)
                return folder
            except DamagedCache as damage:
                if not self.is_connected:  # In mid-run, the controller has reported the damage.
                    self.display.say(f"{damage.problem} The cache is not used as it is.", "Damage")
        return None

    def check(self, folder: Path, *, for_eval: bool) -> None:
        """Raises `DamagedCache` unless the sizes, and all that the driver will read, are right."""
        files, data = CacheFiles(folder), self.config.data
        if not folder.name.startswith(files.metadata.get("name", "")):
            raise DamagedCache(folder / "about.json", "belongs to another cache")
        prefixes = [name.removesuffix("spans") for name in files.arrays if name.endswith("spans")]
        if sum(map(files.count_tokens, prefixes)) != len(files.arrays["tokens"]):
            raise DamagedCache(folder / "tokens", "does not have the size that the index gives")
        if self.verifies_all or files.size <= VERIFY_UP_TO_BYTES:
            with self.display.working("Checking the tokens", files.size) as progress:
                files.verify(self._stoppable(progress))
            return
        if for_eval or data.eval_fraction:
            _ = PackedDataset(folder, for_eval=True).has_a_target
        if not for_eval and all(files.metadata.get("groups", ())):
            PackedDataset(folder, data.weights).batch(1, SAMPLED_ROWS, self.config.train.seed)

    def _build(self, spec: TokenCacheSpec, folders: list[Path]) -> Path:
        """Builds the cache where a damaged or an interrupted one is, and else in the run's root."""
        begun = [folder for folder in folders if folder.is_dir() or has_progress(folder)]
        if writable := [folder.parent for folder in begun if os.access(folder.parent, os.W_OK)]:
            spec = spec if writable[0] == spec.root else replace(spec, root=writable[0])
        say_once = cache(self.display.say)

        def waiting() -> None:
            say_once(f"Another process is building {short(spec.folder)}.", "Waiting")
            self.check_stop()

        if has_progress(spec.folder):
            self.display.say("Continuing the tokenising that was begun earlier.", "Tokens")
        with ExitStack() as stack:
            pool = self._cluster_pool(stack) if spec.size >= USE_CLUSTER_FROM_BYTES else None
            progress = stack.enter_context(self.display.working("Tokenising", spec.size))
            try:
                return spec.build(pool, self._stoppable(progress), waiting)
            except ProcessDied as error:
                self.check_stop()
                raise RunFailed(
                    f"{error} Signal 9 usually means that the machine ran out of memory. Free some "
                    "memory, or use fewer processes by starting with `taskset -c 0-3`. The same "
                    "command continues the tokenising where it stopped."
                ) from None

    def _cluster_pool(self, stack: ExitStack) -> EncodeBatches | None:
        from orchestrator.cluster.connect import address_of, connect
        from orchestrator.cluster.tokenising import encode_on_cluster

        if not address_of(self.config.cluster):
            return None
        if not self.is_connected:
            stack.enter_context(connect(self.config.cluster))
        return encode_on_cluster

    def _stoppable(self, progress: Callable[[int], None]) -> Callable[[int], None]:
        def report(done: int) -> None:
            self.check_stop()
            progress(done)

        return report


def _token_count(folder: Path, *, is_intact: bool = True) -> int | None:
    """Returns how many tokens a cache was built with, or None if damage has made that unknown."""
    if is_intact:
        return len(CacheFiles(folder).arrays["tokens"])
    with suppress(DamagedCache):
        return read_metadata(folder)["counts"].get("tokens")
    return None
