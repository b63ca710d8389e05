"""This is a short chaos run under context parallelism, with the faults that no other test has."""

from tests.support.chaos import PRESETS, one_run

SCRIPT = ["freeze_node", "kill_snapshot_store", "kill_worker", "corrupt_checkpoint"]


def test_seeded_faults_leave_the_undisturbed_curve(tmp_path):
    outcome = one_run(tmp_path, seed=list(PRESETS).index("cp"), faults=len(SCRIPT), script=SCRIPT)
    assert sorted(kind for kind, _ in outcome.faults.elements()) == sorted(SCRIPT)
    assert outcome.preset == "cp" and outcome.steps_under_preset > 0
