"""Before a command reads a run's checkpoints, it takes in what workers saved without a driver."""

from contextlib import suppress
from typing import TYPE_CHECKING

from orchestrator.commands.setup import inputs
from orchestrator.common.lock import FolderLock, Locked, is_locked
from orchestrator.common.storage import storage_errors
from orchestrator.config.schema import Config
from orchestrator.controller.drafts import WAITING, OnEvent, publish_drafts
from orchestrator.protocol.lease import CLUSTER_LOCK
from orchestrator.record.display import Display
from orchestrator.record.folder import RunFolder
from orchestrator.record.result import RunFailed
from orchestrator.state.checkpoint_dir import SEAL, LocalCheckpointDir
from orchestrator.state.save_board import BoardReader
from strategies import UserError

if TYPE_CHECKING:
    from orchestrator.data.tokenizer import Tokenizer


def publish_as_driver(
    config: Config, folder: RunFolder, display: Display, on_event: OnEvent = lambda _: None
) -> None:
    """Waits until the last driver's embedded cluster has ended, and publishes the run's drafts."""
    if not (saved := folder.saved_config):
        return

    def tokenizer() -> "Tokenizer":
        from orchestrator.model.loading import find_model  # This imports torch.

        model = inputs.with_path_overrides(saved, folder).model
        return find_model(model, folder.saved_metadata, weights=False).tokenizer

    try:
        with FolderLock(folder.path, CLUSTER_LOCK):
            pass
    except Locked:
        display.say(WAITING, "Waiting")
        with FolderLock(folder.path, CLUSTER_LOCK, wait=True):
            pass
    checkpoint_dir = _checkpoint_dir(config, folder)
    with storage_errors(checkpoint_dir.folder):
        publish_drafts(folder, checkpoint_dir, display, tokenizer, on_event)


def publish_as_reader(config: Config, display: Display) -> None:
    """Publishes the drafts of a run that has no driver. Without drafts, it writes nothing."""
    with RunFolder.existing(config.run.dir) as folder:
        if not folder.saved_config or is_locked(folder.uri):
            return
        settings = config if config.checkpoint.dir else folder.saved_config
        has_drafts, uri = False, str(folder.uri if folder.remote else folder.uri.absolute())
        with suppress(UserError, OSError):  # `report` works without the checkpoints.
            has_drafts = _has_drafts(_checkpoint_dir(settings, folder))
    if not has_drafts:
        return
    try:
        with RunFolder.open(uri) as folder, folder.holding(settings.checkpoint.dir):
            publish_as_driver(settings, folder, display)
    except (UserError, RunFailed, OSError) as error:
        problem = "The workers have saved a step without a driver, but it cannot be published"
        display.say(f"{problem}, so this command does not use it. {error}", "Warning")


def _has_drafts(checkpoint_dir: LocalCheckpointDir) -> bool:
    with storage_errors(checkpoint_dir.folder):
        is_saving = BoardReader(checkpoint_dir, "*").statuses()
        return bool(is_saving or checkpoint_dir.staged_files("*", SEAL))


def _checkpoint_dir(config: Config, folder: RunFolder) -> LocalCheckpointDir:
    """Returns the run's checkpoints. As at any command's start, an outage is not waited for."""
    path = config.checkpoint.dir or str(folder.uri / "checkpoints")
    return LocalCheckpointDir.at(path, folder.run_id, config.checkpoint.keep)
