"""With --no-skips, a test or a module that is skipped fails, unless its reason is expected.

CI installs all that the tests need, so a skip there would hide tests that no longer run.
"""

import pytest

EXPECTED = ("needs IPv6 loopback",)
"""A container may lack these, and CI cannot install them."""


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail on an unexpected skip")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _checked((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _checked((yield), collector.config)


def _checked(report, config):
    if report.skipped and config.getoption("no_skips"):
        reason = str(report.longrepr)
        if not any(expected in reason for expected in EXPECTED):
            report.outcome, report.longrepr = "failed", f"This skip was not expected: {reason}"
    return report
