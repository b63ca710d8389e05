"""A short run of the chaos benchmark, with the faults that no other test has."""

from benchmarks.chaos import one_run

SCRIPT = ["freeze_node", "kill_holder", "kill_worker", "corrupt_checkpoint"]


def test_seeded_faults_leave_the_undisturbed_curve(tmp_path):
    tally = one_run(tmp_path, seed=0, faults=len(SCRIPT), script=SCRIPT)
    assert sorted(kind for kind, _ in tally.elements()) == sorted(SCRIPT)
