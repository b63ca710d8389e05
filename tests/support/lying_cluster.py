"""A fake cluster whose GPUs can compute wrong numbers, and whose ranks run the guards' checks."""

import time
from dataclasses import replace

from orchestrator.controller import rollback
from orchestrator.protocol.guards import ChecksPassed, StateSpoiled
from orchestrator.state.checkpoint_dir import step_of
from orchestrator.state.manifest import METADATA
from orchestrator.state.snapshot_index import SnapshotManifest
from tests.support.fake_cluster import FakeCluster, FakeRun

WRONG_LOSS, WRONG_FILE = 99.0, "__0_0.json"


class LyingCluster(FakeCluster):
    """A step on a GPU in `wrong` spoils the state, and so every later snapshot and checkpoint."""

    def __init__(self, nodes, clock, audit_every):
        super().__init__(nodes, clock)
        self.audit_every, self.wrong = audit_every, set()
        self.verdict = lambda step, ranks: StateSpoiled(step, "audit", ranks)
        self.is_spoiled = False

    def make_wrong(self, rank):
        self.wrong.add((self.ranks[rank].node, self.ranks[rank].gpu))

    def _restore(self):
        super()._restore()
        if not isinstance(self._origin, SnapshotManifest):
            self.is_spoiled = bool(self._origin and (self._origin / WRONG_FILE).exists())

    def _make_step(self):
        if faults := self._faults.get(step := self.step + 1):
            faults.pop(0)()
        if not self.is_running:
            return
        wrong = tuple(n for n, w in enumerate(self.ranks) if (w.node, w.gpu) in self.wrong)
        if self.audit_every and (step % self.audit_every == 0 or step == self._spec.steps):
            self.reports.append(self.verdict(step, wrong) if wrong else ChecksPassed(step))
            if wrong:
                self.is_running = False
                return
        self.is_spoiled |= bool(wrong)
        later_faults = self._faults.pop(step, [])
        super()._make_step()
        self._faults[step] = later_faults

    def metrics(self, step):
        line = super().metrics(step) | {"time": time.time(), "peak_memory_gib": 1}
        return line | ({"loss": WRONG_LOSS} if self.is_spoiled else {})

    def _write(self, staging_dir):
        super()._write(staging_dir)
        if self.is_spoiled:
            (staging_dir / WRONG_FILE).touch()


class GuardedRun(FakeRun):
    def __init__(self, path, nodes, settings=None, *, audit_every=5, keep=2, **options):
        settings = {"guard.audit_every_steps": audit_every} | (settings or {})
        super().__init__(path, nodes, settings, **options)
        self.spec = replace(self.spec, checkpoint_dir=replace(self.spec.checkpoint_dir, keep=keep))
        self.cluster = LyingCluster(nodes, self.clock, audit_every)
        self.resume()

    def resume(self):
        """Starts a new driver from the run folder alone, as the `train` command does."""
        rollback.finish_rollback(self.spec.checkpoint_dir, self.folder, self.display)
        self.cluster.snapshot_step = None
        self.new_controller(saved_step=step_of(self.spec.checkpoint_dir.latest()))
        self.controller.state.checks = rollback.checks_to_resume(self.spec, self.folder)

    @property
    def set_aside_steps(self):
        found = self.spec.checkpoint_dir.folder.glob(f"suspect-step-*/{METADATA}")
        return sorted(int(path.parent.name.split("-")[2]) for path in found)
