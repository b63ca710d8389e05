"""These tests run the storage retry policy on a fake clock."""

import errno
from types import SimpleNamespace

import pytest

from orchestrator.common import storage
from orchestrator.common.storage import RetryPolicy, storage_errors
from strategies import UserError

OUTAGE = OSError(errno.EREMOTEIO, "internal error")


@pytest.fixture
def sleeps(monkeypatch):
    """Returns a list to use as `sleep=sleeps.append`. The clock reads the sum of that list."""
    sleeps = []
    monkeypatch.setattr(storage, "time", SimpleNamespace(monotonic=lambda: sum(sleeps)))
    return sleeps


def fails(times, error=OUTAGE):
    errors = [error] * times

    def operation():
        if errors:
            raise errors.pop()
        return "done"

    return operation


@pytest.mark.parametrize("error", [OUTAGE, type("E", (Exception,), {"__module__": "botocore.x"})()])
def test_an_outage_is_retried_with_a_capped_exponential_backoff(sleeps, error):
    seen, policy = [], RetryPolicy(is_remote=True, timeout_s=None)
    assert policy.call(fails(6, error), sleeps.append, seen.append) == "done"
    assert sleeps == [1, 2, 4, 8, 10, 10] and seen == [error] * 6


@pytest.mark.parametrize(("timeout_s", "expected"), [(5, [1, 2, 4]), (8, [1, 2, 4, 8])])
def test_retrying_ends_after_the_timeout(sleeps, timeout_s, expected):
    with pytest.raises(OSError, match=r"cannot be used .*internal error"):
        RetryPolicy(is_remote=True, timeout_s=timeout_s).call(fails(99), sleeps.append)
    assert sleeps == expected


def test_the_caller_can_cancel_the_wait():
    with pytest.raises(OSError, match="cannot be used"):
        RetryPolicy(is_remote=True, timeout_s=None).call(fails(1), sleep=lambda _: True)


@pytest.mark.parametrize(
    ("is_remote", "error"), [(False, OUTAGE), (True, FileNotFoundError()), (True, ValueError())]
)
def test_local_and_permanent_errors_are_raised_unchanged(sleeps, is_remote, error):
    with pytest.raises(type(error)) as caught:
        RetryPolicy(is_remote, timeout_s=None).call(fails(1, error), sleeps.append)
    assert caught.value is error and not sleeps


def test_only_a_remote_failure_at_the_start_becomes_a_user_error():
    with pytest.raises(UserError, match="Cannot use s3://b/run"), storage_errors("s3://b/run"):
        raise OUTAGE
    with pytest.raises(OSError, match="internal error"), storage_errors("runs/first"):
        raise OUTAGE
