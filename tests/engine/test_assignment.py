"""Replicas that get unequal shares of the rows still give the curve of a single process."""

import pytest

from orchestrator.data.sequences import PackedDataset
from strategies.assignment import Assignment
from tests.support.reference import single_process
from tests.support.runs import Run, layout, random_rows
from tests.support.steps import train_steps


@pytest.fixture(scope="module")
def eight_rows(tmp_path_factory, llama):
    """Returns the spec of a run on eight rows, and the reference for it."""
    rows = random_rows()[:8]
    run = Run.create(tmp_path_factory.mktemp("eight"), llama, rows, {"train.global_batch": 8})
    return run.spec, single_process(llama, rows)


@pytest.mark.parametrize("fields", [{}, {"zero": 3, "pp": 2}], ids=str)
def test_a_three_to_one_split_of_the_rows(eight_rows, fields):
    spec, reference = eight_rows
    how = layout(dp=2, micro_batch=3, **fields)
    trained = train_steps(how, spec, assignment=Assignment((3, 1)))
    rows = [row.ids.tolist() for row in PackedDataset(spec.tokens).batch(1, 8, seed=0)]
    by_replica = [[rows[0:3], rows[3:6]], [rows[6:7], rows[7:8]]]
    assert trained.inputs == by_replica * how.pp
    trained.assert_matches(reference)
