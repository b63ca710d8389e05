"""A run on the fake cluster that takes real requests, and the shells that send them."""

import time
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from threading import Thread

from orchestrator import RunFailed
from orchestrator.record.folder import RunFolder
from tests.support.fake_cluster import FakeRun, make_controller


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.005)
    return found


def in_shell(command, folder):
    """Returns the command's future. Its thread is a daemon, so a test that fails can still exit."""
    future = Future()

    def run():
        try:
            future.set_result(command(folder))
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


class WatchedRun(FakeRun):
    @contextmanager
    def driving(self, url=None):
        """Holds the run as its driver does. With a `url`, the run folder is in S3."""
        self.run_dir, self.posted = url or str(self.folder.path), []
        with RunFolder.open(self.run_dir) as self.folder, self.stop.inbox.serving(self.folder):
            parts = {"clock": self.clock, "stop": self.stop, "display": self.display}
            self.controller, self.log = make_controller(self.spec, self.folder, **parts)
            self.log.on_event = self.posted.append
            yield self

    def ask(self, command):
        """Starts `stop` or `save` in another shell, and returns once the driver has seen it."""
        inbox = self.stop.inbox
        known = set(inbox._answers)
        future = in_shell(command, self.run_dir)
        eventually(lambda: future.done() or set(inbox._answers) - known)
        return future

    def run_to_the_end(self):
        """Runs the controller, and logs the end as the `train` command does."""
        with suppress(RunFailed):
            self.run()
        self.log.uploads.finish()
        state = self.controller.state
        if self.log.has_plan:
            status = "failed" if state.error else "done" if state.is_complete else "stopped"
            why = {"detail": state.error.message} if state.error else {}
            self.log.finish(state.saved_step, status, **why)
