"""A rollback's checkpoints in S3, with moto as the server."""

from orchestrator.controller.rollback import finish_rollback, good_step_to_resume
from orchestrator.record.display import Display
from orchestrator.record.folder import RunFolder
from orchestrator.state.checkpoint_dir import LocalCheckpointDir, step_of
from orchestrator.state.manifest import METADATA, TrainState
from tests.support.s3 import serving_s3


def test_checkpoints_in_doubt_keep_their_files_and_their_steps_are_saved_again(tmp_path):
    with serving_s3():
        checkpoints, folder = LocalCheckpointDir.at("s3://bucket/doubt", "run"), RunFolder(tmp_path)

        def save(step, good_step, attempt):
            draft = checkpoints.staging_dir(step, attempt)
            (draft / METADATA).write_text(attempt)
            checkpoints.commit(draft, TrainState(step, good_step=good_step))
            return list(map(step_of, checkpoints.list_complete()))

        assert [save(2, 0, "old"), save(4, 3, "old"), save(6, 3, "old")] == [[2], [2, 4], [2, 6]]
        spoiled = checkpoints.latest()
        folder.event(7, "corruption", good_step=3)
        finish_rollback(checkpoints, folder, Display(quiet=True))
        checkpoints.discard_staging_dirs()
        assert step_of(checkpoints.latest()) == good_step_to_resume(checkpoints, folder) == 2
        assert (spoiled / "suspect.json").exists() and (spoiled / "run-old" / METADATA).exists()
        assert save(6, 6, "new") == [6] and (spoiled / METADATA).read_text() == "new"
        assert save(8, 8, "new") == [8] and not (spoiled / "suspect.json").exists()
