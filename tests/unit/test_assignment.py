"""These tests check the arithmetic that divides a global batch among replicas."""

from itertools import product

import pytest

from strategies.assignment import Assignment
from strategies.layout import Layout, split_range


@pytest.mark.parametrize("shares", [(1,), (1, 1, 1), (3, 1), (1, 7, 2)], ids=str)
def test_every_example_is_taken_once_in_equal_numbers_of_micro_batches(shares):
    for total, limit in product(range(1, 20), range(1, 6)):
        split = [Assignment(shares).micro_batches_of(n, total, limit) for n in range(len(shares))]
        batches = [batch for of_replica in split for batch in of_replica]
        assert [index for batch in batches for index in batch] == list(range(total))
        assert len(set(map(len, split))) == 1 and max(map(len, batches)) <= limit


def test_equal_shares_fill_each_micro_batch_before_the_next():
    equal = Assignment((1, 1, 1))
    assert all(equal.micro_batches_of(n, 13, 5) == [split_range(13, 3, n)] for n in range(3))
    sizes = [[len(batch) for batch in equal.micro_batches_of(n, 13, 4)] for n in range(3)]
    assert sizes == [[4, 0], [4, 0], [4, 1]]


@pytest.mark.parametrize(
    "wrong", [Assignment((1,)), Assignment((1, 0)), Assignment((1, 1), (("a", "h100"),))]
)
def test_an_assignment_must_fit_its_layout(wrong):
    with pytest.raises(ValueError, match="DP 2 needs 2"):
        wrong.check(Layout(dp=2, stages=(1,)))
